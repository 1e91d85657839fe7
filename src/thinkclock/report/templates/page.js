// Every figure was computed in Python. This only chooses which of them to show.
const { charts, views, episodes } = await unpack(byId("data").textContent);
// By id, the latest specification of every chart, to draw it again at another width.
const shown = { ...charts };

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function show(element, contents) {
  Object.assign(shown, contents.charts);
  replaceContents(element, contents);
  markWideTables();
}

// Say under each table that does not fit that it scrolls.
function markWideTables() {
  const boxes = [...document.querySelectorAll(".scroll")];
  const areWide = boxes.map((box) => box.scrollWidth > box.clientWidth + 1);
  boxes.forEach((box, index) => box.classList.toggle("wide", areWide[index]));
}

// Show the view at which the sliders stand, and have them and the map say which that is.
function followSliders() {
  const restorePlace = notePlace();
  const row = byId("latency").valueAsNumber;
  const column = byId("deadline").valueAsNumber;
  const view = views[row][column];
  for (const name of ["deadline", "latency"]) {
    byId(`${name}-name`).textContent = view[name];
    byId(name).setAttribute("aria-valuetext", view[name]);
  }
  // With no deadline, every latency gives the same view.
  byId("latency").disabled = views.every((each) => each[column].latency === view.latency);
  for (const cell of document.querySelectorAll("#map td")) {
    cell.classList.toggle("here", cell.dataset.positions.split(" ").includes(`${row},${column}`));
  }
  show(byId("view"), view);
  restorePlace();
}

function announceHeadline() {
  byId("announcement").textContent = byId("view").querySelector(".headline").textContent;
}

// Fill the picker with the episodes of the chosen cause, and show the first.
function followCause() {
  const cause = byId("cause").value;
  const options = episodes.map((episode, index) => new Option(episode.label, index));
  byId("pick").replaceChildren(...options.filter((_, index) => !cause || episodes[index].cause === cause));
  followPick();
}

function followPick() {
  show(byId("episode"), episodes[byId("pick").value]);
}

drawCharts(charts);
markWideTables();
if (views.length) {
  followSliders();
  byId("controls").addEventListener("input", followSliders);
  byId("controls").addEventListener("change", announceHeadline);
  // The sliders move back only after the reset event has been handled.
  byId("controls").addEventListener("reset", () => setTimeout(() => { followSliders(); announceHeadline(); }));
  // On Back, a browser may put the sliders where they were.
  addEventListener("pageshow", followSliders);
}
if (episodes.length) {
  followCause();
  byId("cause").addEventListener("change", followCause);
  byId("pick").addEventListener("change", followPick);
}
addEventListener("resize", () => { drawCharts(shown); markWideTables(); });
