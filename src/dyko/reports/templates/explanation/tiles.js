// Overlay selection, and the tooltip with a tile's values.
function decodeFloat32(base64) {
  if (base64 === null) return null;
  const binary = atob(base64), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Float32Array(bytes.buffer);
}
const [corners, evidence, members] = [slide.corners, slide.evidence, slide.members].map(decodeFloat32);
const attention = slide.attention.map(([stream, weights]) => [stream, decodeFloat32(weights)]);
const ignoredBits = atob(slide.ignored);
const isIgnored = (tileIndex) => Boolean((ignoredBits.charCodeAt(tileIndex >> 3) >> (tileIndex & 7)) & 1);
const tileCount = corners.length / 2, tileSide = slide.tileSide;
const getTileCorner = (tileIndex) => [corners[2 * tileIndex], corners[2 * tileIndex + 1]];

function moveToTile(element, tileIndex) {
  const [x, y, size] = tileIndex === null ? [0, 0, 0] : [...getTileCorner(tileIndex), tileSide];
  for (const [name, value] of Object.entries({ x, y, width: size, height: size })) element.setAttribute(name, value);
}

// Of the tiles that contain the point, return the one with the nearest center, or null.
function findTileAt({ x, y }) {
  const halfSide = tileSide / 2;
  let nearestIndex = null, minDistance = Infinity;
  for (let index = 0; index < tileCount; index++) {
    const dx = Math.abs(corners[2 * index] + halfSide - x), dy = Math.abs(corners[2 * index + 1] + halfSide - y);
    if (Math.max(dx, dy) <= halfSide && Math.hypot(dx, dy) < minDistance) {
      [nearestIndex, minDistance] = [index, Math.hypot(dx, dy)];
    }
  }
  return nearestIndex;
}

function describeTile(tileIndex) {
  const lines = [`Tile ${tileIndex} at ${getTileCorner(tileIndex).map(Math.round).join(", ")} ${slide.unit}`];
  if (isIgnored(tileIndex)) return `${lines[0]}\nIgnored: it resembles a marked artifact.`;
  if (evidence) {
    const values = slide.classes.map((name, i) => [name, evidence[tileIndex * slide.classes.length + i]]);
    for (const [name, value] of values.sort((a, b) => b[1] - a[1]).slice(0, 6)) {
      const sign = value < 0 ? "−" : "+", strength = (slide.usedTileCount * Math.abs(value)) / slide.evidenceScale;
      lines.push(`${name}: strength ${sign}${strength.toFixed(2)}, evidence ${sign}${Math.abs(value).toPrecision(2)}`);
    }
  }
  for (const [stream, weights] of attention) {
    lines.push(`Attention, ${stream}: ${(slide.usedTileCount * weights[tileIndex]).toFixed(2)}×`);
  }
  if (members) {
    const number = members[tileIndex] + 1;
    lines.push([`Prototype ${number}`, slide.prototypes[number].title].filter(Boolean).join(": "));
  }
  return lines.join("\n");
}

function updateTooltip(tileIndex, event) {
  const tooltip = getElement("tooltip"), bounds = map.getBoundingClientRect();
  moveToTile(getElement("hovered-tile"), tileIndex);
  tooltip.hidden = tileIndex === null;
  if (tooltip.hidden) return;
  tooltip.textContent = describeTile(tileIndex);
  const computeOffset = (pointer, size, limit) =>
    `${Math.max(0, pointer + 16 + size < limit ? pointer + 16 : pointer - 16 - size)}px`;
  tooltip.style.left = computeOffset(event.clientX - bounds.left, tooltip.offsetWidth, bounds.width);
  tooltip.style.top = computeOffset(event.clientY - bounds.top, tooltip.offsetHeight, bounds.height);
}
map.addEventListener("pointermove", (event) => {
  updateTooltip(dragAnchor ? null : findTileAt(getPointerPosition(event)), event);
});
map.onpointerleave = () => updateTooltip(null);

// The URL's state decides what both the controls and the map show, so they always agree.
const [overlayMenu, opacitySlider, grayscaleBox] = ["overlay", "opacity", "grayscale"].map(getElement);
function renderControls(prototypeNumber) {
  const state = readState(), options = [...overlayMenu.options].filter((option) => !option.hidden);
  if (prototypeNumber) getElement("prototype-option").text = `Prototype ${prototypeNumber}`;
  const option = options.find(({ text }) => text === state.get("overlay")) ?? options[0];
  overlayMenu.value = prototypeNumber ? "prototype" : option.value;
  for (const element of document.querySelectorAll("[data-overlay]")) {
    element.toggleAttribute("hidden", element.dataset.overlay !== overlayMenu.value);
  }
  getElement("ignored-layer")?.toggleAttribute("hidden", overlayMenu.value === "");
  opacitySlider.value = state.get("opacity") ?? opacitySlider.defaultValue;
  renderOpacity();
  if (grayscaleBox) grayscaleBox.checked = state.get("grayscale") === "true";
  renderPrototype(prototypeNumber);
}
const renderOpacity = () => getElement("overlays").setAttribute("opacity", opacitySlider.value);

function renderPrototype(prototypeNumber) {
  for (const button of document.querySelectorAll("[data-prototype]")) {
    button.ariaPressed = button.dataset.prototype === prototypeNumber;
  }
  const squares = [];
  if (prototypeNumber) {
    members.forEach((member, tileIndex) => {
      if (member !== prototypeNumber - 1 || isIgnored(tileIndex)) return;
      squares.push(`M${getTileCorner(tileIndex)}h${tileSide}v${tileSide}h${-tileSide}z`);
    });
  }
  getElement("selected-prototype").setAttribute("d", squares.join(""));
  getElement("selected-prototype").setAttribute("fill", slide.prototypes[prototypeNumber]?.color ?? "none");
}

overlayMenu.onchange = () => {
  updateState({ overlay: overlayMenu.selectedOptions[0].text });
  renderControls();
};
opacitySlider.oninput = renderOpacity;
opacitySlider.onchange = () => updateState({ opacity: opacitySlider.value });
if (grayscaleBox) grayscaleBox.onchange = () => updateState({ grayscale: grayscaleBox.checked });
for (const button of document.querySelectorAll("[data-prototype]")) {
  button.onclick = () => renderControls(button.ariaPressed === "true" ? undefined : button.dataset.prototype);
}
renderOnStateChange(renderControls);

for (const button of document.querySelectorAll("[data-tile]")) {
  button.onclick = () => {
    const tileIndex = Number(button.dataset.tile), [x, y] = getTileCorner(tileIndex);
    moveToTile(getElement("selected-tile"), tileIndex);
    setView(x + tileSide / 2, y + tileSide / 2, Math.max(getFitZoom(), map.clientHeight / tileSide / 3));
    getElement("viewport").scrollIntoView({ block: "nearest" });
    getElement("viewport").focus({ preventScroll: true });
  };
}
