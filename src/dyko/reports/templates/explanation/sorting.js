// Sort the index table by the clicked column.
const table = getElement("cohort"), headers = table.querySelectorAll("[data-sort]");
const rowsBySlide = new Map(cohort.map((slide, index) => [slide, table.tBodies[0].rows[index]]));

function renderTable() {
  const { column, order } = getSortOrder();
  for (const header of headers) header.ariaSort = header.dataset.sort === column ? order : null;
  table.tBodies[0].append(...getSortedSlides().map((slide) => rowsBySlide.get(slide)));
  updateLinks();
}

for (const header of headers) {
  header.querySelector("button").onclick = () => {
    updateState({ sort: header.dataset.sort, order: header.ariaSort === "ascending" ? "descending" : "ascending" });
    renderTable();
  };
}
renderOnStateChange(renderTable);
