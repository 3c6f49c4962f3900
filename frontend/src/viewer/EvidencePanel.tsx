import { Ban, Download, ScanSearch, Tag } from "lucide-preact";
import { useState } from "preact/hooks";
import { downloadFile, getSlidePath } from "../api";
import { addMark, saveChange } from "../changes";
import { FormDialog, IconButton, Picture, Swatch } from "../components/primitives";
import { formatProbability } from "../format";
import { startSearch, tileTarget } from "../navigation";
import { showError, showMessage } from "../notices";
import { getClassColor, IGNORE_NAME, modelTitle, overview } from "../project";
import type { Explanation, Geometry, Pattern, SlideRow, TileGrid } from "../types";
import { getTileCenter } from "./drawing";
import { highlightedPattern } from "./state";

interface Props {
  slide: SlideRow;
  explanation: Explanation;
  grid?: TileGrid | null;
}

function TileStrip({ slide, grid, indices }: Omit<Props, "explanation"> & { indices: number[] }) {
  if (!slide.has_pixels || !grid || grid.pixel_error) return null;
  return (
    <div class="tile-strip">
      {indices.slice(0, 4).map((tileIndex) => (
        <button
          key={tileIndex}
          type="button"
          title="Zoom to this tile"
          onClick={() => {
            tileTarget.value = { slideId: slide.id, tileIndex };
          }}
        >
          <Picture path={getSlidePath(slide.id, `crops/${tileIndex}`)} />
        </button>
      ))}
    </div>
  );
}

function NameDialog({
  slideId,
  geometry,
  onClose,
}: {
  slideId: string;
  geometry: Geometry;
  onClose: () => void;
}) {
  return (
    <FormDialog
      title="Name this pattern"
      submitLabel="Save"
      onClose={onClose}
      onSubmit={({ name }) =>
        saveChange(getSlidePath(slideId, "marks"), { name, geometry, is_pattern: true })
      }
    >
      <label>
        Name
        <input
          name="name"
          list="concepts"
          required
          maxLength={200}
          autocomplete="off"
          placeholder="necrosis"
        />
      </label>
      <datalist id="concepts">
        {overview.value?.concepts.map((name) => (
          <option key={name} value={name} />
        ))}
      </datalist>
      <p class="muted">
        Its tiles become examples of a concept, which the model then names in every slide. A class's name
        marks them as evidence for that class.
      </p>
    </FormDialog>
  );
}

function PatternList({ slide, explanation, grid }: Props) {
  const [namedGeometry, setNamedGeometry] = useState<Geometry>();
  const maxEvidence = Math.max(1e-9, ...explanation.patterns.map(({ evidence }) => Math.abs(evidence)));
  const getGeometry = ({ number }: Pattern): Geometry => ({
    type: "MultiPoint",
    coordinates:
      explanation.members?.flatMap((member, index) =>
        grid && member === number ? [getTileCenter(grid, index)] : [],
      ) ?? [],
  });
  const ignorePattern = async (pattern: Pattern) => {
    highlightedPattern.value = null;
    if (await addMark(slide.id, IGNORE_NAME, getGeometry(pattern), true))
      showMessage("The model now ignores this kind of tile in every slide.");
  };
  return (
    <section>
      <h3>Patterns, by evidence for {explanation.prediction}</h3>
      {explanation.patterns.map((pattern) => (
        <div
          key={pattern.number}
          class="pattern"
          onPointerEnter={() => {
            highlightedPattern.value = pattern.number;
          }}
          onPointerLeave={() => {
            highlightedPattern.value = null;
          }}
        >
          <div class="line">
            <Swatch color={pattern.color} />
            <strong class="spacer truncated" title={pattern.title}>
              {pattern.title}
            </strong>
            {grid?.accepts_marks && (
              <span class="line tight">
                <IconButton
                  icon={Tag}
                  title="Name this pattern"
                  onClick={() => setNamedGeometry(getGeometry(pattern))}
                />
                <IconButton
                  icon={Ban}
                  title="Ignore this pattern in every slide"
                  onClick={() => ignorePattern(pattern)}
                />
                <IconButton
                  icon={ScanSearch}
                  title="Find this pattern in other slides"
                  onClick={() => startSearch({ slide_id: slide.id, geometry: getGeometry(pattern) })}
                />
              </span>
            )}
          </div>
          <TileStrip slide={slide} grid={grid} indices={pattern.tile_indices} />
          <div class="line muted">
            <span class="spacer">{formatProbability(pattern.tile_fraction)} of the tiles</span>
            <span class="evidence-bar">
              <span
                style={{
                  [pattern.evidence < 0 ? "right" : "left"]: "50%",
                  width: `${(50 * Math.abs(pattern.evidence)) / maxEvidence}%`,
                }}
              />
            </span>
            <span class="number" title="Its contribution to the logit">
              {pattern.evidence < 0 ? "−" : "+"}
              {Math.abs(pattern.evidence).toFixed(2)}
            </span>
          </div>
        </div>
      ))}
      {namedGeometry && (
        <NameDialog slideId={slide.id} geometry={namedGeometry} onClose={() => setNamedGeometry(undefined)} />
      )}
    </section>
  );
}

export function PredictionPanel({ slide, explanation, grid }: Props) {
  const saveFigure = () =>
    downloadFile(getSlidePath(slide.id, "figure")).catch((error) =>
      showError("The figure was not saved.", error),
    );
  return (
    <section class={explanation.model === modelTitle.value ? "" : "stale"} aria-label="Prediction">
      <h3 class="line">
        Prediction <span class="flag accent">{explanation.model}</span>
        <span class="spacer" />
        {grid && <IconButton icon={Download} title="Save the evidence figure as PNG" onClick={saveFigure} />}
      </h3>
      {explanation.probabilities.map(([name, probability]) => (
        <div key={name} class="probability">
          <span class={name === explanation.prediction ? "truncated strong" : "truncated"}>{name}</span>
          <span class="number">{formatProbability(probability)}</span>
          <span class="bar">
            <span style={{ width: `${100 * probability}%`, background: getClassColor(name) }} />
          </span>
        </div>
      ))}
      {explanation.notes.map((note) => (
        <p key={note} class="note">
          {note}
        </p>
      ))}
    </section>
  );
}

export function EvidencePanel({ slide, explanation, grid }: Props) {
  const topTiles = slide.has_pixels && grid && !grid.pixel_error ? Object.entries(explanation.top_tiles) : [];
  return (
    <>
      {topTiles
        .filter(([, indices]) => indices.length > 0)
        .map(([title, indices]) => (
          <section key={title}>
            <h3>{title}</h3>
            <TileStrip slide={slide} grid={grid} indices={indices} />
          </section>
        ))}
      {explanation.patterns.length > 0 && <PatternList slide={slide} explanation={explanation} grid={grid} />}
    </>
  );
}
