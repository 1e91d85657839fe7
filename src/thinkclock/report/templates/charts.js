// Drawing charts, and keeping them in step with what the page shows.
const NARROW_WIDTH_PX = 500;
const LEGEND_INDENT_PX = 85; // the axis on its left, and each entry's symbol
const CHARACTER_PX = 7;
const ERRORS_ONLY = 1; // Vega warns of each layer that has nothing to draw
const byId = (id) => document.getElementById(id);
// By the id of each chart: its element, its Vega view, and its layout apart from the data.
const drawn = new Map();
// By id, the specification that each chart has yet to be brought up to.
const wanted = new Map();
let isDrawing = false;

// Replace an element's contents. A chart that is drawn already keeps its place until it is updated.
function replaceContents(element, { html, charts }) {
  element.innerHTML = html;
  for (const id of Object.keys(charts)) {
    if (drawn.has(id)) byId(id).replaceWith(drawn.get(id).element);
  }
  drawCharts(charts);
}

// Draw charts one at a time, those in sight first, so that a control never waits for the rest.
async function drawCharts(charts) {
  for (const [id, spec] of Object.entries(charts)) wanted.set(id, spec);
  if (isDrawing) return;
  isDrawing = true;
  document.body.setAttribute("aria-busy", "true");
  while (wanted.size) {
    await new Promise((resolve) => setTimeout(resolve));
    const ids = [...wanted.keys()];
    const id = ids.find((each) => byId(each) && isInSight(byId(each))) ?? ids[0];
    const spec = wanted.get(id);
    wanted.delete(id);
    if (!byId(id)) continue;
    const restorePlace = notePlace();
    await draw(id, spec);
    restorePlace();
  }
  isDrawing = false;
  document.body.removeAttribute("aria-busy");
}

// Compiling a chart takes far longer than giving it new data, so that is done only for a new layout.
async function draw(id, { data, ...spec }) {
  const element = byId(id);
  const width = element.clientWidth;
  const layout = JSON.stringify([width, spec]);
  const values = structuredClone(data.values); // Vega writes on the rows that it is given
  const earlier = drawn.get(id);
  if (earlier?.layout === layout) {
    await earlier.view.data("rows", values).resize().runAsync();
    return;
  }
  const sized = width < NARROW_WIDTH_PX ? withNarrowLegends(spec, width) : spec;
  const fitted = { ...sized, data: { name: "rows", values }, width, background: null, autosize: "fit-x" };
  earlier?.view.finalize();
  element.style.minHeight = `${element.offsetHeight}px`; // it is empty while it is drawn anew
  const { view } = await vegaEmbed(element, fitted, { renderer: "svg", actions: false, logLevel: ERRORS_ONLY });
  element.style.minHeight = "";
  // The element is one named picture, and the tables hold its figures.
  element.querySelector("svg").setAttribute("aria-hidden", "true");
  drawn.set(id, { element, view, layout });
  // The contents may have been replaced meanwhile, with a new and empty element for this chart.
  if (byId(id) && byId(id) !== element) byId(id).replaceWith(element);
}

// A chart is only as wide as the page, so its legends go in one column on a phone, and wrap.
function withNarrowLegends(spec, width) {
  const characters = Math.floor((width - LEGEND_INDENT_PX) / CHARACTER_PX);
  const line = `regexp('(.{1,${characters}})(?: |$)', 'g')`;
  const labelExpr = `split(trim(replace(datum.label, ${line}, '$1\\n')), '\\n')`;
  const narrowed = (key, value) => (key === "legend" && value ? { ...value, columns: 1, labelExpr } : value);
  return JSON.parse(JSON.stringify(spec), narrowed);
}

// Note where the reader is. The function that this returns scrolls that back to the same place,
// after what is above it has changed in height. At the top of the page, the headline stays put.
function notePlace() {
  if (document.querySelector(".headline").getBoundingClientRect().top >= 0) return () => {};
  const landmarks = () => [".chart", "#map", "h2", "section"].flatMap((each) => [...document.querySelectorAll(each)]);
  const nameOf = (element) => element.id || element.tagName + (element.querySelector("h2") ?? element).textContent;
  const placeOf = (element) => element.getBoundingClientRect().top + scrollY;
  const noted = landmarks().filter(isInSight).map((each) => [nameOf(each), placeOf(each)]);
  return () => {
    const byName = new Map(landmarks().map((each) => [nameOf(each), each]));
    const [name, place] = noted.find(([each]) => byName.has(each)) ?? [];
    if (name) scrollBy(0, placeOf(byName.get(name)) - place);
  };
}

function isInSight(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom >= Math.max(0, byId("controls")?.getBoundingClientRect().bottom ?? 0) && top <= innerHeight;
}
