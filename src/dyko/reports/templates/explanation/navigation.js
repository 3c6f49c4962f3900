// The links and keys for the previous and the next slide in the index's order.
function bindKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    const isReserved = event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select");
    if (isReserved || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

function renderNeighbors() {
  const slides = getSortedSlides().filter(({ page }) => page);
  const index = slides.findIndex(({ slide }) => slide === slideId);
  getElement("neighbors").hidden = index < 0;
  getElement("position").textContent = `${index + 1} of ${slides.length}`;
  for (const [id, neighbor] of [["previous", slides[index - 1]], ["next", slides[index + 1]]]) {
    const link = getElement(id);
    if (index >= 0 && neighbor) Object.assign(link, { href: `./${neighbor.page}`, title: neighbor.slide });
    else link.removeAttribute("href");
  }
  updateLinks();
}
renderOnStateChange(renderNeighbors);
bindKeys(document.documentElement, { p: () => getElement("previous").click(), n: () => getElement("next").click() });
// A link to the section would replace the state in the fragment.
getElement("show-unfamiliar")?.addEventListener("click", () => getElement("unfamiliar").scrollIntoView());
