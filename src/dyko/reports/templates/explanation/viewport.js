// Pan, zoom and the scale bar. The map's coordinates are in the slide's unit.
const map = getElement("map");
const [extentX, extentY, extentWidth, extentHeight] = slide.extent;
const view = { x: 0, y: 0, zoom: 1 }; // the center, and screen pixels per unit
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const getFitZoom = () => Math.min(map.clientWidth / extentWidth, map.clientHeight / extentHeight);
const clampZoom = (zoom) => clamp(zoom, getFitZoom() / 2, Math.max(2 * getFitZoom(), 1024 / slide.tileSide));

function setView(x, y, zoom) {
  view.x = clamp(x, extentX, extentX + extentWidth);
  view.y = clamp(y, extentY, extentY + extentHeight);
  view.zoom = clampZoom(zoom);
  const width = map.clientWidth / view.zoom, height = map.clientHeight / view.zoom;
  map.setAttribute("viewBox", [view.x - width / 2, view.y - height / 2, width, height].join(" "));
  drawScaleBar();
}

function drawScaleBar() {
  const lengthPerPixel = (slide.umPerUnit ?? 1) / view.zoom, maxLength = 160 * lengthPerPixel;
  const magnitude = 10 ** Math.floor(Math.log10(maxLength));
  const length = Number((magnitude * ([5, 2].find((step) => step * magnitude <= maxLength) ?? 1)).toPrecision(1));
  const [label, bar] = getElement("scale-bar").children;
  label.textContent = !slide.umPerUnit ? `${length} px` : length < 1000 ? `${length} µm` : `${length / 1000} mm`;
  bar.style.width = `${length / lengthPerPixel}px`;
}

function getPointerPosition(event) {
  return new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse());
}

function zoomAroundPoint({ x, y }, factor) {
  const zoom = clampZoom(view.zoom * factor), ratio = view.zoom / zoom;
  setView(x + (view.x - x) * ratio, y + (view.y - y) * ratio, zoom);
}

const resetView = () => setView(extentX + extentWidth / 2, extentY + extentHeight / 2, getFitZoom());
let dragAnchor = null;
map.onpointerdown = (event) => {
  dragAnchor = getPointerPosition(event);
  map.setPointerCapture(event.pointerId);
};
map.onlostpointercapture = () => (dragAnchor = null);
map.addEventListener("pointermove", (event) => {
  const { x, y } = getPointerPosition(event);
  if (dragAnchor) setView(view.x + dragAnchor.x - x, view.y + dragAnchor.y - y, view.zoom);
});
map.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomAroundPoint(getPointerPosition(event), 1.003 ** -clamp(event.deltaY, -200, 200));
}, { passive: false });
map.ondblclick = (event) => zoomAroundPoint(getPointerPosition(event), 2);
getElement("zoom-in").onclick = () => zoomAroundPoint(view, 2);
getElement("zoom-out").onclick = () => zoomAroundPoint(view, 1 / 2);
getElement("fit").onclick = resetView;
const panByFraction = (dx, dy) =>
  setView(view.x + (dx * map.clientWidth) / view.zoom, view.y + (dy * map.clientHeight) / view.zoom, view.zoom);
const PAN_STEP = 0.2; // as a fraction of the viewport
bindKeys(getElement("viewport"), {
  ArrowLeft: () => panByFraction(-PAN_STEP, 0),
  ArrowRight: () => panByFraction(PAN_STEP, 0),
  ArrowUp: () => panByFraction(0, -PAN_STEP),
  ArrowDown: () => panByFraction(0, PAN_STEP),
  "+": getElement("zoom-in").onclick,
  "=": getElement("zoom-in").onclick,
  "-": getElement("zoom-out").onclick,
  0: resetView,
});
getElement("viewport").focus({ preventScroll: true, focusVisible: false });
addEventListener("resize", () => setView(view.x, view.y, view.zoom));
resetView();
