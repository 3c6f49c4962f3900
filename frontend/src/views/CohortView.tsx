import { FilterX, Pencil, Plus } from "lucide-preact";
import { useRef, useState } from "preact/hooks";
import { ClassDialog } from "../components/ClassDialog";
import { IconButton, Placeholder, Swatch } from "../components/primitives";
import { SlideCard } from "../components/SlideCard";
import { VirtualGrid } from "../components/VirtualGrid";
import { formatCount } from "../format";
import { useKeys } from "../hooks";
import {
  classFilter,
  FILTERS,
  type FilterName,
  filterName,
  filterText,
  listedSlides,
  ORDERS,
  type OrderName,
  openSuggestedSlide,
  orderName,
  route,
} from "../navigation";
import { classes, overview, slides } from "../project";
import type { ClassInfo } from "../types";
import { SimilarityMap } from "./SimilarityMap";

const PERMANENT_FILTERS = ["All slides", "Suggested", "Unlabeled", "Labeled"];
let lastSlideId: string | null = null; // the grid scrolls back to it
route.subscribe(({ slideId }) => {
  lastSlideId = slideId ?? lastSlideId;
});

function FilterList() {
  return (
    <section>
      <h3>Slides</h3>
      {(Object.keys(FILTERS) as FilterName[]).map((name) => {
        const count = slides.value.filter(FILTERS[name]).length;
        const isActive = name === filterName.value;
        return (
          (count > 0 || isActive || PERMANENT_FILTERS.includes(name)) && (
            <button
              key={name}
              type="button"
              class="option"
              aria-pressed={isActive}
              onClick={() => {
                filterName.value = name;
              }}
            >
              <span class="spacer">{name}</span>
              <span class="muted number">{count.toLocaleString("en")}</span>
            </button>
          )
        );
      })}
    </section>
  );
}

function ClassList({ onEdit }: { onEdit: (entry?: ClassInfo) => void }) {
  return (
    <section>
      <h3 class="line">
        <span class="spacer">Classes</span>
        <IconButton icon={Plus} title="Add a class" onClick={() => onEdit()} />
      </h3>
      {classes.value.length === 0 && <p class="muted inset">No classes yet.</p>}
      {classes.value.map((entry) => {
        const isActive = classFilter.value === entry.name;
        return (
          <div key={entry.name} class="line tight">
            <button
              type="button"
              class="option"
              title={`Show the slides labeled or predicted as ${entry.name}`}
              aria-pressed={isActive}
              onClick={() => {
                classFilter.value = isActive ? null : entry.name;
              }}
            >
              <Swatch name={entry.name} />
              <span class="spacer truncated">{entry.name}</span>
              <span class="muted number" title="Labeled slides">
                {slides.value.filter(({ label }) => label === entry.name).length}
              </span>
            </button>
            <IconButton icon={Pencil} title={`Edit ${entry.name}`} onClick={() => onEdit(entry)} />
          </div>
        );
      })}
    </section>
  );
}

/** The next step toward a first model. */
function FirstSteps({ onAddClass }: { onAddClass: () => void }) {
  if (overview.value?.model || overview.value?.activity) return null;
  const needsClasses = classes.value.length < 2;
  return (
    <div class="callout">
      <div class="spacer">
        <strong>
          {needsClasses
            ? "Start with the classes that you want to tell apart"
            : "Label a slide of each class"}
        </strong>
        <p class="muted">
          {needsClasses
            ? "Add at least two, or import a label table. Then label a few slides."
            : "A model is fitted once two classes have a label, and again after every change."}
        </p>
      </div>
      <button type="button" class="primary" onClick={needsClasses ? onAddClass : openSuggestedSlide}>
        {needsClasses ? "Add a class" : "Open a suggested slide"}
      </button>
    </div>
  );
}

function SlideGrid() {
  const [activeIndex] = useState(() => listedSlides.peek().findIndex(({ id }) => id === lastSlideId));
  return (
    <VirtualGrid
      items={listedSlides.value}
      minColumnWidth={200}
      rowHeight={226}
      activeIndex={activeIndex}
      renderItem={(slide) => <SlideCard key={slide.id} slide={slide} />}
    />
  );
}

export function CohortView({ showsMap }: { showsMap: boolean }) {
  const [editor, setEditor] = useState<{ entry?: ClassInfo } | null>(null);
  const filterInput = useRef<HTMLInputElement>(null);
  useKeys({ "/": () => filterInput.current?.focus() });
  const count = listedSlides.value.length;
  return (
    <main class="cohort">
      <aside class="sidebar">
        <FilterList />
        <ClassList onEdit={(entry) => setEditor({ entry })} />
        <p class="muted inset disclaimer">For research, not for diagnosis.</p>
      </aside>
      <div class="content">
        <div class="toolbar">
          <h2>{filterName.value}</h2>
          <span class="muted spacer truncated">
            {formatCount(count, "slide")}
            {classFilter.value && ` labeled or predicted as ${classFilter.value}`}
          </span>
          <input
            ref={filterInput}
            type="search"
            aria-label="Filter by slide or patient"
            placeholder="Filter by slide or patient"
            value={filterText.value}
            onInput={(event) => {
              filterText.value = event.currentTarget.value;
            }}
          />
          <label class="line">
            <span class="muted">Sort</span>
            <select
              value={orderName.value}
              onChange={(event) => {
                orderName.value = event.currentTarget.value as OrderName;
              }}
            >
              {Object.keys(ORDERS).map((name) => (
                <option key={name}>{name}</option>
              ))}
            </select>
          </label>
        </div>
        <FirstSteps onAddClass={() => setEditor({})} />
        {showsMap ? (
          <SimilarityMap />
        ) : count > 0 ? (
          <SlideGrid />
        ) : (
          <Placeholder icon={FilterX} title="No slide matches">
            Choose another filter, or clear the text.
          </Placeholder>
        )}
      </div>
      {editor && <ClassDialog entry={editor.entry} onClose={() => setEditor(null)} />}
    </main>
  );
}
