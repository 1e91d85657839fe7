// Every figure was computed in Python. This only chooses which of them to show.
const byId = (id) => document.getElementById(id);
const { asked, views } = JSON.parse(byId("data").textContent);
const drawn = {};

async function draw(id, spec) {
  const element = byId(id);
  if (element.clientWidth < 500) spec.config.legend.columns = 2;
  const fitted = { ...spec, width: "container", background: null, autosize: "fit-x" };
  const chart = await vegaEmbed(element, fitted, { renderer: "svg", actions: false });
  drawn[id]?.finalize();
  drawn[id] = chart;
}

function show(view) {
  byId("headline").textContent = view.headline;
  byId("confidence").textContent = view.confidence;
  document.body.classList.toggle("moved", view !== asked);
  for (const [id, spec] of Object.entries(view.charts)) draw(id, spec);
}

function chosen() {
  const row = byId("latency").valueAsNumber, column = byId("deadline").valueAsNumber;
  byId("map").querySelector(".here")?.classList.remove("here");
  byId("map").rows[row + 1].cells[column + 1].classList.add("here");
  for (const name of ["deadline", "latency"]) {
    byId(`${name}-name`).textContent = views[row][column][name];
    byId(name).setAttribute("aria-valuetext", views[row][column][name]);
  }
  return views[row][column];
}

show(asked);
if (views.length) {
  chosen();
  byId("controls").addEventListener("input", () => show(chosen()));
  byId("controls").addEventListener("reset", () => setTimeout(() => { chosen(); show(asked); }));
}
