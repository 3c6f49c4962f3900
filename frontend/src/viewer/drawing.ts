// Draws tiles and marks in slide coordinates, so that they are aligned at every zoom.
import { classes, getClassColor } from "../project";
import type { Mark, Overlay, Position, TileGrid } from "../types";

const MAX_VECTOR_TILE_COUNT = 8000; // with more in view, a raster is drawn
const MAX_RASTER_PX = 3072;
const RASTER_PX_PER_TILE = 6;
export const POINT_RADIUS_PX = 6;

/** Slide coordinates times `scale`, plus `x` and `y`, are canvas pixels. */
export interface Transform {
  scale: number;
  x: number;
  y: number;
}

/** A fill color for each tile; tiles without one are not drawn. */
export class TileLayer {
  #raster?: OffscreenCanvas;

  constructor(
    readonly grid: TileGrid,
    readonly colors: (string | undefined)[],
  ) {}

  draw(context: CanvasRenderingContext2D, transform: Transform): void {
    const indices = this.#findVisibleTiles(context.canvas, transform);
    if (indices.length <= MAX_VECTOR_TILE_COUNT) {
      this.#fillTiles(context, transform, indices);
      return;
    }
    const [left, top, width, height] = this.grid.extent;
    const rasterScale = Math.min(
      RASTER_PX_PER_TILE / this.grid.side,
      MAX_RASTER_PX / Math.max(width, height),
    );
    if (!this.#raster) {
      this.#raster = new OffscreenCanvas(Math.ceil(width * rasterScale), Math.ceil(height * rasterScale));
      const rasterContext = this.#raster.getContext("2d");
      const rasterTransform = { scale: rasterScale, x: -left * rasterScale, y: -top * rasterScale };
      if (rasterContext) this.#fillTiles(rasterContext, rasterTransform, this.colors.keys());
    }
    const { scale, x, y } = transform;
    const factor = scale / rasterScale;
    context.imageSmoothingEnabled = factor < 1;
    context.drawImage(
      this.#raster,
      left * scale + x,
      top * scale + y,
      this.#raster.width * factor,
      this.#raster.height * factor,
    );
  }

  #findVisibleTiles({ width, height }: HTMLCanvasElement, { scale, x, y }: Transform): number[] {
    const { corners, side } = this.grid;
    const indices = [];
    for (let index = 0; index < this.colors.length; index++) {
      const left = (corners[2 * index] ?? 0) * scale + x;
      const top = (corners[2 * index + 1] ?? 0) * scale + y;
      if (left < width && top < height && Math.min(left, top) > -side * scale) indices.push(index);
    }
    return indices;
  }

  #fillTiles(
    context: CanvasRect & CanvasFillStrokeStyles,
    { scale, x, y }: Transform,
    indices: Iterable<number>,
  ) {
    for (const index of indices) {
      const color = this.colors[index];
      if (!color) continue;
      const [tileX, tileY] = getTileCorner(this.grid, index);
      // Rounding both edges leaves no seam between adjacent tiles.
      const left = Math.round(tileX * scale + x);
      const top = Math.round(tileY * scale + y);
      const width = Math.round((tileX + this.grid.side) * scale + x) - left;
      const height = Math.round((tileY + this.grid.side) * scale + y) - top;
      context.fillStyle = color;
      context.fillRect(left, top, Math.max(1, width), Math.max(1, height));
    }
  }
}

export function getTileCorner({ corners }: TileGrid, index: number): Position {
  return [corners[2 * index] ?? 0, corners[2 * index + 1] ?? 0];
}

export function getTileCenter(grid: TileGrid, index: number): Position {
  const [x, y] = getTileCorner(grid, index);
  return [x + grid.side / 2, y + grid.side / 2];
}

export function getPaletteColors({ palette }: Overlay): string[] {
  return palette.map(([red, green, blue, alpha]) => `rgb(${red} ${green} ${blue} / ${alpha / 255})`);
}

export function getMarkColor({ name, is_ignored }: Pick<Mark, "name" | "is_ignored">): string {
  if (is_ignored) return "#3b3d47";
  return classes.peek().some((entry) => entry.name === name) ? getClassColor(name) : "#0091ff";
}

export function drawMark(
  context: CanvasRenderingContext2D,
  { scale, x, y }: Transform,
  mark: Mark,
  isSelected: boolean,
) {
  const { geometry } = mark;
  const color = getMarkColor(mark);
  context.beginPath();
  if (geometry.type === "Polygon") {
    for (const ring of geometry.coordinates) {
      context.moveTo((ring[0]?.[0] ?? 0) * scale + x, (ring[0]?.[1] ?? 0) * scale + y);
      for (const point of ring) context.lineTo(point[0] * scale + x, point[1] * scale + y);
    }
  } else {
    const radius = (mark.is_pattern ? 3 : POINT_RADIUS_PX + 2 * Number(isSelected)) * devicePixelRatio;
    for (const point of geometry.coordinates) {
      context.moveTo(point[0] * scale + x + radius, point[1] * scale + y);
      context.arc(point[0] * scale + x, point[1] * scale + y, radius, 0, 2 * Math.PI);
    }
  }
  const isArea = geometry.type === "Polygon";
  context.fillStyle = isArea ? `${color}30` : color;
  context.strokeStyle = isArea ? color : "white";
  context.lineWidth = (isSelected ? 3 : 2) * devicePixelRatio;
  context.fill(isArea ? "evenodd" : "nonzero");
  context.stroke();
}
