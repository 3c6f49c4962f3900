import {
  createOSDAnnotator,
  type DrawingStyle,
  type ImageAnnotation,
  type Polygon,
  ShapeType,
} from "@annotorious/openseadragon";
import "@annotorious/openseadragon/annotorious-openseadragon.css";
import type OpenSeadragon from "openseadragon";
import type { Geometry, Mark, Position } from "../types";
import { getMarkColor } from "./drawing";

const MAX_EDITABLE_VERTEX_COUNT = 500;

export interface PolygonHandlers {
  /** Each saves a polygon, and returns whether that succeeded. */
  onCreate(geometry: Geometry): Promise<boolean>;
  onReshape(markId: string, geometry: Geometry): Promise<boolean>;
  onSelect(markId: string | null): void;
}

function getEditableRing({ geometry }: Mark): Position[] | undefined {
  const [ring, ...holes] = geometry.type === "Polygon" ? geometry.coordinates : [];
  return ring && holes.length === 0 && ring.length <= MAX_EDITABLE_VERTEX_COUNT ? ring : undefined;
}

function createAnnotation(id: string, ring: Position[]): ImageAnnotation {
  const [xs, ys] = [ring.map(([x]) => x), ring.map(([, y]) => y)];
  const bounds = {
    minX: Math.min(...xs),
    minY: Math.min(...ys),
    maxX: Math.max(...xs),
    maxY: Math.max(...ys),
  };
  const selector: Polygon = { type: ShapeType.POLYGON, geometry: { points: ring.slice(0, -1), bounds } };
  return { id, bodies: [], target: { annotation: id, selector } };
}

function getGeometry(annotation: ImageAnnotation): Geometry {
  const points = (annotation.target.selector as Polygon).geometry.points as Position[];
  return { type: "Polygon", coordinates: [[...points, ...points.slice(0, 1)]] };
}

/** Draws and reshapes polygons with Annotorious. The constructor throws in a browser without WebGL. */
export class PolygonEditor {
  #annotator;
  #marks = new Map<string, Mark>();
  #selectedId: string | null = null;

  constructor(viewer: OpenSeadragon.Viewer, handlers: PolygonHandlers) {
    const annotator = createOSDAnnotator(viewer, { drawingMode: "click" });
    this.#annotator = annotator;
    annotator.setDrawingTool("polygon");
    annotator.setStyle(({ id }) => {
      const mark = this.#marks.get(id);
      const color = mark ? getMarkColor(mark) : "#3d3a8c";
      return { fill: color, fillOpacity: 0.18, stroke: color, strokeWidth: 2 } as DrawingStyle;
    });
    annotator.on("createAnnotation", async (annotation) => {
      annotator.cancelSelected();
      if (!(await handlers.onCreate(getGeometry(annotation)))) this.#showStoredMarks();
    });
    annotator.on("selectionChanged", ([annotation]) => {
      if (annotation && this.#marks.has(annotation.id)) handlers.onSelect(annotation.id);
      else if (annotator.getSelected().length === 0 && this.#marks.has(this.#selectedId ?? ""))
        handlers.onSelect(null);
    });
    // Annotorious reports an edit only on deselection, which may never come.
    const saveShape = async () => {
      const mark = this.#marks.get(this.#selectedId ?? "");
      const annotation = mark && annotator.getAnnotationById(mark.id);
      if (!annotation || `${getGeometry(annotation).coordinates}` === `${mark.geometry.coordinates}`) return;
      if (!(await handlers.onReshape(mark.id, getGeometry(annotation)))) this.#showStoredMarks();
    };
    viewer.element.addEventListener("pointerup", () => setTimeout(saveShape), { capture: true });
  }

  /** Displays those of `marks` that can be reshaped, and returns the others. */
  setMarks(marks: Mark[]): Mark[] {
    this.#marks = new Map(marks.filter(getEditableRing).map((mark) => [mark.id, mark]));
    this.#showStoredMarks();
    return marks.filter((mark) => !this.#marks.has(mark.id));
  }

  selectMark(markId: string | null): void {
    this.#selectedId = markId;
    const editableId = markId !== null && this.#marks.has(markId) ? markId : undefined;
    if (this.#annotator.getSelected()[0]?.id !== editableId) this.#annotator.setSelected(editableId);
  }

  setDrawingEnabled(isEnabled: boolean): void {
    this.#annotator.cancelDrawing();
    this.#annotator.setDrawingEnabled(isEnabled);
  }

  destroy(): void {
    this.#annotator.destroy();
  }

  #showStoredMarks(): void {
    const annotations = [...this.#marks.values()].map((mark) =>
      createAnnotation(mark.id, getEditableRing(mark) ?? []),
    );
    this.#annotator.setAnnotations(annotations, true);
    this.selectMark(this.#selectedId);
  }
}
