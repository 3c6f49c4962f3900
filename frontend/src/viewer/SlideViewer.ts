import { signal } from "@preact/signals";
import OpenSeadragon from "openseadragon";
import { getSlidePath } from "../api";
import type { Mark, Position, SlideImage, TileGrid } from "../types";
import { drawMark, POINT_RADIUS_PX, type TileLayer, type Transform } from "./drawing";
import { PolygonEditor, type PolygonHandlers } from "./PolygonEditor";

type Box = TileGrid["extent"];

export interface ViewerHandlers extends PolygonHandlers {
  onClick(position: Position): void;
}

const PAN_FRACTION = 0.2;
const MAX_MAGNIFICATION = 4; // screen pixels per level-0 pixel

/** OpenSeadragon with canvases above it for tile overlays and marks. */
export class SlideViewer {
  /** CSS pixels per slide unit. */
  readonly scale = signal(0);
  readonly hasFailedTiles = signal(false);
  readonly supportsPolygons = signal(true);
  #polygons?: PolygonEditor;
  #handlers: ViewerHandlers;
  #viewer: OpenSeadragon.Viewer;
  #canvases = {
    tissue: document.createElement("canvas"),
    overlay: document.createElement("canvas"),
    marks: document.createElement("canvas"),
  };
  #layers: { tissue?: TileLayer; overlay?: TileLayer } = {};
  #marks: Mark[] = [];
  #selectedId: string | null = null;
  #focusedTile?: Box;
  #drawnView = "";
  #home: Box = [0, 0, 1, 1];

  constructor(element: HTMLElement, handlers: ViewerHandlers) {
    const viewer = OpenSeadragon({
      element,
      drawer: "canvas",
      showNavigationControl: false,
      showNavigator: true,
      navigatorPosition: "BOTTOM_RIGHT",
      navigatorAutoFade: false,
      navigatorWidth: "156px",
      navigatorHeight: "112px",
      navigatorBackground: "#fff",
      navigatorBorderColor: "transparent",
      navigatorDisplayRegionColor: "#3d3a8c",
      animationTime: 0.35,
      zoomPerScroll: 1.4,
      maxZoomPixelRatio: MAX_MAGNIFICATION,
      minZoomImageRatio: 0.6,
      minPixelRatio: 0.7,
      maxTilesPerFrame: 4,
      imageLoaderLimit: 4, // leaves connections for saving
      gestureSettingsMouse: { clickToZoom: false },
    });
    this.#viewer = viewer;
    this.#handlers = handlers;
    for (const [name, canvas] of Object.entries(this.#canvases)) {
      canvas.className = `layer ${name}`;
      viewer.canvas.append(canvas);
    }
    viewer.addHandler("update-viewport", () => this.#draw(false));
    viewer.addHandler("canvas-key", (event) => {
      event.preventDefaultAction = true; // its flip and rotation keys would misalign the layers
    });
    viewer.addHandler("tile-load-failed", () => {
      this.hasFailedTiles.value = true;
    });
    viewer.addHandler("canvas-click", ({ quick, position }) => {
      const point = quick && this.#image?.viewerElementToImageCoordinates(position);
      if (point) handlers.onClick([point.x, point.y]);
    });
  }

  /** Creates the polygon editor on first use, since starting WebGL would delay the first view. */
  #startPolygonEditor(): void {
    if (this.#polygons || !this.supportsPolygons.peek()) return;
    try {
      this.#polygons = new PolygonEditor(this.#viewer, this.#handlers);
      this.#polygons.selectMark(this.#selectedId);
      this.#viewer.forceRedraw();
    } catch (error) {
      console.warn("Polygons cannot be drawn in this browser.", error);
      this.supportsPolygons.value = false;
    }
  }

  get #image(): OpenSeadragon.TiledImage | undefined {
    return this.#viewer.world.getItemAt(0);
  }

  openImage(slideId: string, { width, height, tile_px }: SlideImage, onOpen: () => void): void {
    const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / tile_px)));
    const getTileUrl = (level: number, column: number, row: number) =>
      `/api/${getSlidePath(slideId, `tiles/${maxLevel - level}/${column}/${row}`)}`;
    this.#open(
      { width, height, tileSize: tile_px, minLevel: 0, maxLevel, getTileUrl },
      [0, 0, width, height],
      onOpen,
    );
  }

  /** Opens an empty image that covers `extent`, for a slide without pixels. */
  openBlank(extent: Box, onOpen: () => void): void {
    const [width, height] = [Math.ceil(extent[0] + extent[2]), Math.ceil(extent[1] + extent[3])];
    const url = Object.assign(document.createElement("canvas"), { width: 1, height: 1 }).toDataURL();
    this.#open(
      { width, height, tileSize: Math.max(width, height), minLevel: 0, maxLevel: 0, getTileUrl: () => url },
      extent,
      onOpen,
    );
  }

  close(): void {
    this.#viewer.close();
    this.#focusedTile = undefined;
    this.hasFailedTiles.value = false;
    this.#draw();
  }

  destroy(): void {
    this.#polygons?.destroy();
    this.#viewer.destroy();
  }

  setLayer(name: "tissue" | "overlay", layer?: TileLayer): void {
    this.#layers[name] = layer;
    this.#draw();
  }

  setPolygonDrawing(isEnabled: boolean): void {
    if (isEnabled) this.#startPolygonEditor();
    this.#polygons?.setDrawingEnabled(isEnabled);
  }

  setMarks(marks: Mark[]): void {
    if (marks.some(({ geometry }) => geometry.type === "Polygon")) this.#startPolygonEditor();
    this.#marks = this.#polygons?.setMarks(marks) ?? marks;
    this.#draw();
  }

  selectMark(markId: string | null): void {
    this.#selectedId = markId;
    this.#polygons?.selectMark(markId);
    this.#draw();
  }

  /** Returns the point mark that is displayed at `position`. */
  findPointMark([x, y]: Position): Mark | undefined {
    const isNear = (point: Position) =>
      Math.hypot(point[0] - x, point[1] - y) * this.scale.peek() <= POINT_RADIUS_PX + 3;
    return this.#marks.find(
      ({ geometry, is_pattern }) =>
        !is_pattern && geometry.type === "MultiPoint" && geometry.coordinates.some(isNear),
    );
  }

  pan(columnStep: number, rowStep: number): void {
    const { viewport } = this.#viewer;
    const { width, height } = viewport.getBounds();
    viewport
      .panBy(new OpenSeadragon.Point(columnStep * width, rowStep * height).times(PAN_FRACTION))
      .applyConstraints();
  }

  zoom(factor: number): void {
    this.#viewer.viewport.zoomBy(factor).applyConstraints();
  }

  fitSlide(immediately = false): void {
    this.#focusedTile = undefined;
    this.fitBox(this.#home, 0.04 * Math.max(this.#home[2], this.#home[3]), immediately);
  }

  /** Zooms to the tile at `corner`, and outlines it. */
  focusTile(corner: Position, side: number): void {
    this.#focusedTile = [...corner, side, side];
    this.fitBox(this.#focusedTile, 0.7 * side);
    this.#draw();
  }

  fitBox([x, y, width, height]: Box, margin: number, immediately = false): void {
    const bounds = this.#image?.imageToViewportRectangle(
      x - margin,
      y - margin,
      width + 2 * margin,
      height + 2 * margin,
    );
    if (bounds) this.#viewer.viewport.fitBounds(bounds, immediately);
  }

  #open(tileSource: object, home: Box, onOpen: () => void): void {
    this.#home = home;
    this.#viewer.addTiledImage({
      tileSource,
      success: () => {
        this.fitSlide(true);
        onOpen();
      },
    });
  }

  #getTransform(): Transform | undefined {
    const image = this.#image;
    if (!image) return undefined;
    const { viewport } = this.#viewer;
    const origin = viewport.pixelFromPoint(image.imageToViewportCoordinates(0, 0, true), true);
    this.scale.value = image.viewportToImageZoom(viewport.getZoom(true));
    return {
      scale: this.scale.peek() * devicePixelRatio,
      x: origin.x * devicePixelRatio,
      y: origin.y * devicePixelRatio,
    };
  }

  /** Unless `hasNewContent`, draws only if the view has moved: each loaded image tile triggers a call. */
  #draw(hasNewContent = true): void {
    const transform = this.#getTransform();
    const size = this.#viewer.viewport.getContainerSize().times(devicePixelRatio).apply(Math.round);
    const view = JSON.stringify([transform, size]);
    if (!hasNewContent && view === this.#drawnView) return;
    this.#drawnView = view;
    for (const [name, canvas] of Object.entries(this.#canvases)) {
      if (canvas.width !== size.x || canvas.height !== size.y)
        Object.assign(canvas, { width: size.x, height: size.y });
      const context = canvas.getContext("2d");
      context?.clearRect(0, 0, size.x, size.y);
      if (!context || !transform) continue;
      if (name === "marks") this.#drawMarks(context, transform);
      else this.#layers[name as "tissue" | "overlay"]?.draw(context, transform);
    }
  }

  #drawMarks(context: CanvasRenderingContext2D, transform: Transform): void {
    for (const mark of this.#marks) {
      const isSelected = mark.id === this.#selectedId;
      if (isSelected || !mark.is_pattern) drawMark(context, transform, mark, isSelected);
    }
    if (!this.#focusedTile) return;
    const [left, top, side] = this.#focusedTile.map((length) => length * transform.scale) as Box;
    for (const [color, width] of [
      ["white", 4],
      ["#23242c", 2],
    ] as const) {
      Object.assign(context, { strokeStyle: color, lineWidth: width * devicePixelRatio });
      context.strokeRect(left + transform.x, top + transform.y, side, side);
    }
  }
}
