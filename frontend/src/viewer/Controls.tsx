// The controls that float above the slide.
import {
  CircleDot,
  Eye,
  EyeOff,
  Hand,
  LassoSelect,
  Maximize,
  Minus,
  Pentagon,
  Plus,
  ScanSearch,
} from "lucide-preact";
import { useState } from "preact/hooks";
import { FormDialog, IconButton, Swatch } from "../components/primitives";
import { classes, IGNORE_NAME, overview } from "../project";
import type { Explanation } from "../types";
import { getMarkColor, getPaletteColors } from "./drawing";
import type { SlideViewer } from "./SlideViewer";
import {
  getActiveOverlay,
  isOverlayVisible,
  isPolygonTool,
  markName,
  overlayOpacity,
  overlayTitle,
  tool,
} from "./state";

const TOOLS = [
  { name: "pan", icon: Hand, LassoSelect, title: "Pan and select (V)" },
  { name: "point", icon: CircleDot, title: "Mark points (M)" },
  { name: "polygon", icon: Pentagon, title: "Draw a polygon (G)" },
  { name: "search", icon: ScanSearch, title: "Find tiles like the one you click (Q)" },
  { name: "region", icon: LassoSelect, title: "Find tiles like a region that you draw (R)" },
] as const;
const NEW_CONCEPT = " new"; // no name starts with a space
const MAX_SCALE_BAR_PX = 130;

function MarkNameSelect({ name }: { name: string }) {
  const [isNaming, setNaming] = useState(false);
  const classNames = classes.value.map((entry) => entry.name);
  const concepts = new Set([...(overview.value?.concepts ?? []), name]).difference(
    new Set([...classNames, IGNORE_NAME]),
  );
  const selectName = (select: HTMLSelectElement) => {
    if (select.value === NEW_CONCEPT) setNaming(true);
    else markName.value = select.value;
    select.value = markName.value ?? name;
    select.blur();
  };
  return (
    <>
      <Swatch color={getMarkColor({ name, is_ignored: name === IGNORE_NAME })} />
      <select aria-label="Mark as" value={name} onChange={(event) => selectName(event.currentTarget)}>
        <optgroup label="Evidence for a class">
          {classNames.map((option) => (
            <option key={option} value={option}>
              {option}
            </option>
          ))}
        </optgroup>
        <optgroup label="Concept">
          {[...concepts].map((option) => (
            <option key={option} value={option}>
              {option}
            </option>
          ))}
          <option value={NEW_CONCEPT}>New concept…</option>
        </optgroup>
        <optgroup label="Artifact">
          <option value={IGNORE_NAME}>Ignore everywhere</option>
        </optgroup>
      </select>
      {isNaming && (
        <FormDialog
          title="New concept"
          submitLabel="Start marking"
          onClose={() => setNaming(false)}
          onSubmit={(fields) => {
            markName.value = fields.name?.trim() || null;
          }}
        >
          <label>
            Name
            <input name="name" required maxLength={200} autocomplete="off" placeholder="necrosis" />
          </label>
          <p class="muted">Mark a few examples. The model then names this tissue in every slide.</p>
        </FormDialog>
      )}
    </>
  );
}

export function ToolBar({
  viewer,
  name,
  acceptsMarks,
}: {
  viewer: SlideViewer;
  name: string;
  acceptsMarks: boolean;
}) {
  return (
    <div class="floating tools">
      {TOOLS.map(({ name: toolName, icon, title }) => {
        const lacksWebGl = isPolygonTool(toolName) && !viewer.supportsPolygons.value;
        return (
          <IconButton
            key={toolName}
            icon={icon}
            title={lacksWebGl ? "Polygons need a browser with WebGL" : title}
            isPressed={tool.value === toolName}
            disabled={lacksWebGl || (toolName !== "pan" && !acceptsMarks)}
            onClick={() => {
              tool.value = toolName;
            }}
          />
        );
      })}
      {(tool.value === "point" || tool.value === "polygon") && (
        <>
          <hr />
          <MarkNameSelect name={name} />
        </>
      )}
    </div>
  );
}

export function ZoomButtons({ viewer }: { viewer: SlideViewer }) {
  return (
    <div class="floating zoom">
      <IconButton icon={Plus} title="Zoom in (+)" onClick={() => viewer.zoom(2)} />
      <IconButton icon={Minus} title="Zoom out (−)" onClick={() => viewer.zoom(0.5)} />
      <IconButton icon={Maximize} title="Fit the slide (F)" onClick={() => viewer.fitSlide()} />
    </div>
  );
}

export function ScaleBar({ viewer, umPerUnit }: { viewer: SlideViewer; umPerUnit: number | null }) {
  if (!viewer.scale.value) return null;
  const pxPerLength = viewer.scale.value / (umPerUnit ?? 1);
  const magnitude = 10 ** Math.floor(Math.log10(MAX_SCALE_BAR_PX / pxPerLength));
  const length = magnitude * ([5, 2].find((step) => step * magnitude * pxPerLength <= MAX_SCALE_BAR_PX) ?? 1);
  const text = !umPerUnit ? `${length} px` : length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  return (
    <div class="floating scale-bar">
      <div style={{ width: `${length * pxPerLength}px` }}>{text}</div>
    </div>
  );
}

export function OverlayControl({ explanation }: { explanation: Explanation }) {
  const overlay = getActiveOverlay(explanation);
  if (!overlay) return null;
  const selectOverlay = (select: HTMLSelectElement) => {
    overlayTitle.value = select.value;
    isOverlayVisible.value = true;
    select.blur();
  };
  return (
    <div class="floating overlay-control" title={overlay.caption}>
      <div class="line tight">
        <select
          aria-label="Overlay"
          title="Overlay (O)"
          value={overlay.title}
          onChange={(event) => selectOverlay(event.currentTarget)}
        >
          {explanation.overlays.map(({ title }) => (
            <option key={title} value={title}>
              {title}
            </option>
          ))}
        </select>
        <IconButton
          icon={isOverlayVisible.value ? Eye : EyeOff}
          title="Hide or show the overlay (H)"
          onClick={() => {
            isOverlayVisible.value = !isOverlayVisible.value;
          }}
        />
      </div>
      {isOverlayVisible.value && (
        <>
          {overlay.ticks.length > 0 && (
            <div class="legend">
              <div
                class="colorbar"
                style={{ background: `linear-gradient(to right, ${getPaletteColors(overlay)})` }}
              />
              <div class="ticks">
                {overlay.ticks.map(([position, label]) => (
                  <span key={position} style={{ left: `${100 * position}%` }}>
                    {label}
                  </span>
                ))}
              </div>
              <div class="ends">
                {overlay.end_labels.map((label) => (
                  <span key={label} class="truncated">
                    {label}
                  </span>
                ))}
              </div>
            </div>
          )}
          <div class="line">
            <span class="flag accent">{explanation.model}</span>
            <input
              type="range"
              aria-label="Opacity"
              title="Opacity"
              min={0.1}
              max={1}
              step={0.05}
              value={overlayOpacity.value}
              onInput={(event) => {
                overlayOpacity.value = event.currentTarget.valueAsNumber;
              }}
            />
          </div>
        </>
      )}
    </div>
  );
}
