import { ChevronLeft, ChevronRight, FileQuestion, Plus, ScanSearch, Trash2 } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { getSlidePath } from "../api";
import { deleteMark, saveLabel } from "../changes";
import { ClassDialog } from "../components/ClassDialog";
import { ErrorText, IconButton, Placeholder, Spinner, Swatch } from "../components/primitives";
import { SlideFlags, Thumbnail } from "../components/SlideCard";
import { VirtualGrid } from "../components/VirtualGrid";
import { formatCount } from "../format";
import { useKeys, useResource } from "../hooks";
import {
  getAdjacentSlide,
  getSlideLink,
  openAdjacentSlide,
  route,
  slideSequence,
  startSearch,
} from "../navigation";
import { classes, modelTitle, revision, slidesById } from "../project";
import type { Explanation, Mark, SlideRow, TileGrid } from "../types";
import { getMarkColor } from "./drawing";
import { EvidencePanel, PredictionPanel } from "./EvidencePanel";
import { Stage } from "./Stage";
import { highlightedPattern, selectedMarkId } from "./state";

function Filmstrip({ slideId }: { slideId: string }) {
  const renderSlide = (id: string) => {
    const slide = slidesById.value.get(id);
    return (
      slide && (
        <a key={id} href={getSlideLink(id)} title={id} aria-current={id === slideId}>
          <Thumbnail slide={slide} />
          <span class="line">
            {slide.label && <Swatch name={slide.label} />}
            <span class="truncated">{id}</span>
          </span>
        </a>
      )
    );
  };
  return (
    <nav class="filmstrip" aria-label="Slides">
      <VirtualGrid
        items={slideSequence.value}
        minColumnWidth={100}
        rowHeight={112}
        activeIndex={slideSequence.value.indexOf(slideId)}
        renderItem={renderSlide}
      />
    </nav>
  );
}

function SlideHeading({ slide }: { slide: SlideRow }) {
  const index = slideSequence.value.indexOf(slide.id);
  const details = [
    index >= 0 && `${index + 1} of ${slideSequence.value.length}`,
    slide.patient !== slide.id && slide.patient,
  ];
  return (
    <section class="slide-heading">
      <div class="line tight">
        <h2 class="spacer truncated" title={slide.id}>
          {slide.id}
        </h2>
        <IconButton
          icon={ChevronLeft}
          title="Previous slide (P)"
          disabled={getAdjacentSlide(-1) === undefined}
          onClick={() => openAdjacentSlide(-1)}
        />
        <IconButton
          icon={ChevronRight}
          title="Next slide (N)"
          disabled={getAdjacentSlide(1) === undefined}
          onClick={() => openAdjacentSlide(1)}
        />
      </div>
      <div class="line wrapping">
        <span class="muted">{details.filter(Boolean).join(" · ")}</span>
        <SlideFlags slide={slide} />
      </div>
    </section>
  );
}

function LabelPanel({ slide }: { slide: SlideRow }) {
  const [isAdding, setAdding] = useState(false);
  return (
    <section aria-label="Label">
      <h3 class="line">
        <span class="spacer">Label</span>
        <IconButton icon={Plus} title="Add a class" onClick={() => setAdding(true)} />
      </h3>
      {classes.value.length === 0 && <p class="muted">Add a class to label this slide.</p>}
      {classes.value.map(({ name, description }, index) => (
        <button
          key={name}
          type="button"
          class="option outlined"
          title={description}
          aria-pressed={slide.label === name}
          onClick={() => saveLabel(slide.id, slide.label === name ? null : name)}
        >
          <Swatch name={name} />
          <span class="spacer truncated">{name}</span>
          {index < 9 && <kbd>{index + 1}</kbd>}
        </button>
      ))}
      {slide.suggestion && <p class="note">Suggested: {slide.suggestion.reason}</p>}
      {isAdding && <ClassDialog onClose={() => setAdding(false)} />}
    </section>
  );
}

function MarkList({ slideId, marks }: { slideId: string; marks: Mark[] }) {
  return (
    <section aria-label="Marks">
      <h3>Marks</h3>
      <div class="mark-list">
        {marks.map((mark) => (
          <div key={mark.id} class="line tight">
            <button
              type="button"
              class="option"
              aria-pressed={mark.id === selectedMarkId.value}
              onClick={() => {
                selectedMarkId.value = mark.id === selectedMarkId.value ? null : mark.id;
              }}
            >
              <Swatch color={getMarkColor(mark)} />
              <span class="spacer truncated">{mark.name}</span>
              {mark.tile_count !== null && (
                <span class={mark.tile_count ? "muted number" : "flag warning"}>
                  {formatCount(mark.tile_count, "tile")}
                </span>
              )}
            </button>
            <IconButton
              icon={ScanSearch}
              title="Find similar tiles"
              disabled={!mark.tile_count}
              onClick={() => startSearch({ slide_id: slideId, geometry: mark.geometry })}
            />
            <IconButton icon={Trash2} title="Delete this mark" onClick={() => deleteMark(mark.id)} />
          </div>
        ))}
      </div>
    </section>
  );
}

function MissingPrediction({ slide, error }: { slide: SlideRow; error?: string }) {
  const reason =
    (slide.is_test &&
      "This slide is in the blinded test set. Its prediction is hidden, and its label and marks are never trained on.") ||
    (slide.status === "pending" &&
      "This slide has not been embedded yet. You can already label and mark it.") ||
    (slide.status === "failed" && slide.reason) ||
    (!modelTitle.value && "A model is fitted once two classes have a labeled slide.");
  return (
    <section aria-label="Prediction">
      <h3>Prediction</h3>
      <ErrorText>{error}</ErrorText>
      {reason ? <p class="muted">{reason}</p> : !error && <Spinner />}
    </section>
  );
}

function SlideWorkspace({ slide }: { slide: SlideRow }) {
  const isReady = slide.status === "ready";
  const hasExplanation = isReady && !slide.is_test && modelTitle.value !== null;
  const grid = useResource<TileGrid | null>(isReady ? getSlidePath(slide.id, "grid") : null);
  const marks = useResource<Mark[]>(getSlidePath(slide.id, "marks"), `${revision.value} ${isReady}`);
  const explanation = useResource<Explanation>(
    hasExplanation ? getSlidePath(slide.id, "explanation") : null,
    modelTitle.value,
  );
  useEffect(() => {
    selectedMarkId.value = null;
    highlightedPattern.value = null;
  }, [slide.id]);

  // The route names the slide even if this component has not been rendered since the last key press.
  const labelSlide = (name: string | null) => () => saveLabel(route.peek().slideId ?? slide.id, name);
  useKeys({
    n: () => openAdjacentSlide(1),
    p: () => openAdjacentSlide(-1),
    0: labelSlide(null),
    ...Object.fromEntries(classes.value.map(({ name }, index) => [index + 1, labelSlide(name)])),
  });
  return (
    <main class="slide-view">
      <Filmstrip slideId={slide.id} />
      <Stage slide={slide} grid={grid} explanation={explanation.data} marks={marks.data} />
      <aside class="panel">
        <SlideHeading slide={slide} />
        <LabelPanel slide={slide} />
        {explanation.data ? (
          <PredictionPanel slide={slide} explanation={explanation.data} grid={grid.data} />
        ) : (
          <MissingPrediction slide={slide} error={explanation.error} />
        )}
        {marks.error && (
          <section>
            <ErrorText>{marks.error}</ErrorText>
          </section>
        )}
        {marks.data && marks.data.length > 0 && <MarkList slideId={slide.id} marks={marks.data} />}
        {explanation.data && <EvidencePanel slide={slide} explanation={explanation.data} grid={grid.data} />}
      </aside>
    </main>
  );
}

export function SlideView({ slideId }: { slideId: string }) {
  const slide = slidesById.value.get(slideId);
  return slide ? (
    <SlideWorkspace slide={slide} />
  ) : (
    <Placeholder icon={FileQuestion} title="This project has no such slide">
      {slideId}
    </Placeholder>
  );
}
