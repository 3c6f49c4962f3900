import { ImageOff } from "lucide-preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { getSlidePath } from "../api";
import { addMark, deleteMark, reshapeMark } from "../changes";
import { Placeholder } from "../components/primitives";
import { type Resource, useKeys, useResource } from "../hooks";
import { startSearch, tileTarget } from "../navigation";
import { classes, IGNORE_NAME } from "../project";
import type { Explanation, Mark, Position, SlideImage, SlideRow, TileGrid } from "../types";
import { OverlayControl, ScaleBar, ToolBar, ZoomButtons } from "./Controls";
import { getPaletteColors, getTileCorner, TileLayer } from "./drawing";
import { SlideViewer } from "./SlideViewer";
import {
  getActiveOverlay,
  highlightedPattern,
  isOverlayVisible,
  isPolygonTool,
  markName,
  overlayOpacity,
  overlayTitle,
  selectedMarkId,
  type Tool,
  tool,
} from "./state";

const TISSUE_COLOR = "#d5d2dc";
const DIMMED_COLOR = "rgb(20 20 30 / 0.9)";
const TOOL_HINTS = {
  pan: "",
  point: "Click a tile to mark it. Unmarked tiles count as unknown.",
  polygon: "Click each corner, then the first one again. Esc cancels.",
  region: "Outline a region to find similar tiles in other slides. It is not saved.",
  search: "Click a tile to find similar ones in other slides.",
};

interface Props {
  slide: SlideRow;
  grid: Resource<TileGrid | null>;
  explanation?: Explanation;
  marks?: Mark[];
}

function useOverlayLayer(
  grid: TileGrid | null | undefined,
  explanation?: Explanation,
): TileLayer | undefined {
  const overlay = isOverlayVisible.value ? getActiveOverlay(explanation) : undefined;
  const pattern = highlightedPattern.value;
  return useMemo(() => {
    if (grid && pattern !== null && explanation?.members) {
      return new TileLayer(
        grid,
        explanation.members.map((number) => (number === pattern ? undefined : DIMMED_COLOR)),
      );
    }
    if (!grid || !overlay) return undefined;
    const colors = getPaletteColors(overlay);
    return new TileLayer(
      grid,
      overlay.indices.map((index) => colors[index]),
    );
  }, [grid, overlay, pattern, explanation]);
}

function useViewerKeys(viewer: SlideViewer | undefined, acceptsMarks: boolean, explanation?: Explanation) {
  const selectTool = (name: Tool) => () => {
    if (name === "pan" || (acceptsMarks && (!isPolygonTool(name) || viewer?.supportsPolygons.value)))
      tool.value = name;
  };
  useKeys({
    v: selectTool("pan"),
    m: selectTool("point"),
    g: selectTool("polygon"),
    q: selectTool("search"),
    r: selectTool("region"),
    x: () => {
      markName.value = IGNORE_NAME;
      if (tool.value !== "polygon") selectTool("point")();
    },
    Escape: () => {
      tool.value = "pan";
      selectedMarkId.value = null;
    },
    Delete: () => selectedMarkId.value && deleteMark(selectedMarkId.value),
    Backspace: () => selectedMarkId.value && deleteMark(selectedMarkId.value),
    o: () => {
      const overlays = explanation?.overlays ?? [];
      const index = overlays.findIndex(({ title }) => title === getActiveOverlay(explanation)?.title);
      overlayTitle.value = overlays[(index + 1) % overlays.length]?.title ?? null;
      isOverlayVisible.value = true;
    },
    h: () => {
      isOverlayVisible.value = !isOverlayVisible.value;
    },
    f: () => viewer?.fitSlide(),
    "+": () => viewer?.zoom(2),
    "=": () => viewer?.zoom(2),
    "-": () => viewer?.zoom(0.5),
    ArrowLeft: () => viewer?.pan(-1, 0),
    ArrowRight: () => viewer?.pan(1, 0),
    ArrowUp: () => viewer?.pan(0, -1),
    ArrowDown: () => viewer?.pan(0, 1),
  });
}

/** The slide, with its overlay, marks and floating controls. One viewer serves all slides. */
export function Stage({ slide, grid: gridResource, explanation, marks }: Props) {
  const element = useRef<HTMLDivElement>(null);
  const [viewer, setViewer] = useState<SlideViewer>();
  const [openSlideId, setOpenSlideId] = useState<string>();
  const grid = gridResource.data;
  const imageResource = useResource<SlideImage>(slide.has_pixels ? getSlidePath(slide.id, "image") : null);
  const image = grid?.pixel_error ? undefined : imageResource.data;
  const blankGrid = image || imageResource.isLoading ? undefined : grid;
  const acceptsMarks = grid ? grid.accepts_marks : Boolean(image);
  const name =
    markName.value ?? slide.label ?? slide.prediction?.name ?? classes.value[0]?.name ?? IGNORE_NAME;

  const latest = useRef({ slideId: slide.id, name });
  latest.current = { slideId: slide.id, name };
  useLayoutEffect(() => {
    if (!element.current) return;
    const handleClick = (position: Position) => {
      const { slideId, name } = latest.current;
      const geometry = { type: "MultiPoint" as const, coordinates: [position] };
      if (tool.value === "point") addMark(slideId, name, geometry);
      else if (tool.value === "pan")
        selectedMarkId.value = created.findPointMark(position)?.id ?? selectedMarkId.value;
      else if (tool.value === "search") startSearch({ slide_id: slideId, geometry });
    };
    const created = new SlideViewer(element.current, {
      onClick: handleClick,
      onCreate: async (geometry) => {
        const { slideId, name } = latest.current;
        if (tool.value === "polygon") return addMark(slideId, name, geometry);
        startSearch({ slide_id: slideId, geometry });
        return true;
      },
      onReshape: reshapeMark,
      onSelect: (markId) => {
        selectedMarkId.value = markId;
      },
    });
    setViewer(created);
    return () => {
      tool.value = "pan";
      // After the other effects' cleanups, which still use the viewer.
      queueMicrotask(() => created.destroy());
    };
  }, []);

  useLayoutEffect(() => {
    const onOpen = () => setOpenSlideId(slide.id);
    if (image) viewer?.openImage(slide.id, image, onOpen);
    else if (blankGrid) viewer?.openBlank(blankGrid.extent, onOpen);
    return () => {
      setOpenSlideId(undefined);
      viewer?.close();
    };
  }, [viewer, slide.id, image, blankGrid]);

  const isOpen = openSlideId === slide.id;
  const overlayLayer = useOverlayLayer(grid, explanation);
  useLayoutEffect(() => viewer?.setLayer("overlay", overlayLayer), [viewer, overlayLayer]);
  useLayoutEffect(() => {
    const colors = blankGrid && Array<string>(blankGrid.corners.length / 2).fill(TISSUE_COLOR);
    viewer?.setLayer("tissue", blankGrid && colors ? new TileLayer(blankGrid, colors) : undefined);
  }, [viewer, blankGrid]);
  useLayoutEffect(() => viewer?.setMarks((isOpen && marks) || []), [viewer, marks, isOpen]);
  useLayoutEffect(() => viewer?.selectMark(selectedMarkId.value), [viewer, selectedMarkId.value]);
  useLayoutEffect(() => viewer?.setPolygonDrawing(isPolygonTool(tool.value)), [viewer, tool.value, slide.id]);
  useLayoutEffect(() => {
    const target = tileTarget.value;
    if (!isOpen || !grid || target?.slideId !== slide.id) return;
    viewer?.focusTile(getTileCorner(grid, target.tileIndex), grid.side);
    tileTarget.value = null;
  }, [viewer, isOpen, grid, tileTarget.value]);
  useViewerKeys(viewer, acceptsMarks, explanation);

  const error = grid?.pixel_error || imageResource.error || gridResource.error;
  const isLoading = imageResource.isLoading || gridResource.isLoading || slide.status === "pending";
  const hint =
    (isPolygonTool(tool.value) && !viewer?.supportsPolygons.value && "Polygons need a browser with WebGL.") ||
    TOOL_HINTS[tool.value] ||
    error ||
    (viewer?.hasFailedTiles.value && "Parts of this slide could not be loaded.") ||
    (blankGrid && "There is no slide file, so only the tiles' positions are shown.");
  return (
    <div
      class="stage"
      data-tool={tool.value}
      data-open={isOpen}
      data-blank={Boolean(blankGrid)}
      style={{ "--overlay-opacity": overlayOpacity.value }}
    >
      <div ref={element} class="viewer" />
      {viewer && isOpen ? (
        <>
          <ToolBar viewer={viewer} name={name} acceptsMarks={acceptsMarks} />
          <ZoomButtons viewer={viewer} />
          <ScaleBar viewer={viewer} umPerUnit={grid?.um_per_unit ?? image?.mpp ?? null} />
          {explanation && grid && <OverlayControl explanation={explanation} />}
          {hint && <div class="hint">{hint}</div>}
        </>
      ) : isLoading || image || blankGrid ? (
        <Placeholder isLoading title="Opening the slide" />
      ) : (
        <Placeholder icon={ImageOff} title="This slide cannot be displayed">
          {error || slide.reason || "It has no slide file, and its features have no tile coordinates."}
        </Placeholder>
      )}
    </div>
  );
}
