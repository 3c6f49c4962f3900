// The sort order and the viewer's settings are stored in the URL's fragment, which links pass on.
// Unlike web storage, that works between file: URLs in every browser.
const getElement = (id) => document.getElementById(id);
const readState = () => new URLSearchParams(location.hash.slice(1));

function updateLinks() {
  for (const link of document.querySelectorAll("a[data-keep-state][href]")) link.hash = location.hash;
}

function updateState(changes) {
  const state = new URLSearchParams({ ...Object.fromEntries(readState()), ...changes });
  history.replaceState(null, "", `#${state}`);
  updateLinks();
}

function renderOnStateChange(render) {
  for (const type of ["pageshow", "hashchange"]) addEventListener(type, () => render());
  render();
}

function getSortOrder() {
  const state = readState();
  return { column: state.get("sort") ?? "slide", order: state.get("order") ?? "ascending" };
}

// Return the slides in the index's order, with missing values last. A page that was copied alone has none.
function getSortedSlides() {
  const { column, order } = getSortOrder(), sign = order === "descending" ? -1 : 1;
  const { compare: compareText } = new Intl.Collator(undefined, { numeric: true });
  const compareKeys = (a, b) =>
    a == null || b == null ? (a == null) - (b == null) : sign * (typeof a === "string" ? compareText(a, b) : a - b);
  const slides = typeof cohort === "undefined" ? [] : cohort;
  return slides.toSorted((a, b) => compareKeys(a[column], b[column]) || compareText(a.slide, b.slide));
}
