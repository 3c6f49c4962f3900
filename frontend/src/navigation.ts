// The current view, and the filter and order of the slide list.
import { computed, effect, signal, untracked } from "@preact/signals";
import { showMessage } from "./notices";
import { hasChanged, overview, slides } from "./project";
import type { SearchQuery, SlideRow } from "./types";

const collator = new Intl.Collator(undefined, { numeric: true });

function compareOptional(first: string | null | undefined, second: string | null | undefined): number {
  return first && second ? collator.compare(first, second) : Number(!first) - Number(!second);
}

export const FILTERS = {
  "All slides": () => true,
  Suggested: (slide) => slide.suggestion !== null,
  Unlabeled: (slide) => slide.label === null,
  Labeled: (slide) => slide.label !== null,
  "Prediction changed": hasChanged,
  "Disagrees with label": ({ label, prediction }) =>
    Boolean(label && prediction && label !== prediction.name),
  Unfamiliar: (slide) => Boolean(slide.prediction?.unfamiliar),
  Marked: (slide) => slide.mark_count > 0,
  "Test set": (slide) => slide.is_test,
  Failed: (slide) => slide.status === "failed",
} satisfies Record<string, (slide: SlideRow) => boolean>;

export const ORDERS = {
  Name: () => 0,
  "Suggested first": (a, b) => (a.suggestion?.rank ?? 1e9) - (b.suggestion?.rank ?? 1e9),
  "Least certain": (a, b) => (a.prediction?.probability ?? 2) - (b.prediction?.probability ?? 2),
  "Most certain": (a, b) => (b.prediction?.probability ?? 0) - (a.prediction?.probability ?? 0),
  Label: (a, b) => compareOptional(a.label, b.label),
  Prediction: (a, b) => compareOptional(a.prediction?.name, b.prediction?.name),
  Patient: (a, b) => collator.compare(a.patient, b.patient),
} satisfies Record<string, (a: SlideRow, b: SlideRow) => number>;

export type FilterName = keyof typeof FILTERS;
export type OrderName = keyof typeof ORDERS;

export const filterName = signal<FilterName>("All slides");
export const orderName = signal<OrderName>("Name");
export const classFilter = signal<string | null>(null);
export const filterText = signal("");
export const searchQuery = signal<SearchQuery | null>(null);
export const openDialog = signal<"files" | "history" | "keys" | null>(null);
/** The tile that the viewer zooms to when it next opens this slide. */
export const tileTarget = signal<{ slideId: string; tileIndex: number } | null>(null);

export const listedSlides = computed(() => {
  const text = filterText.value.trim().toLowerCase();
  const order =
    filterName.value === "Suggested" && orderName.value === "Name" ? "Suggested first" : orderName.value;
  return slides.value
    .filter(FILTERS[filterName.value])
    .filter((slide) => !classFilter.value || (slide.label ?? slide.prediction?.name) === classFilter.value)
    .filter((slide) => `${slide.id}\n${slide.patient}`.toLowerCase().includes(text))
    .sort((a, b) => ORDERS[order](a, b) || collator.compare(a.id, b.id));
});

function parseRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const slideId = parameters.get("slide");
  return { view: slideId === null ? (parameters.get("view") ?? "cohort") : "slide", slideId };
}

export const route = signal(parseRoute());
addEventListener("hashchange", () => {
  route.value = parseRoute();
});

export const getViewLink = (view: string) => `#${new URLSearchParams({ view })}`;
export const getSlideLink = (slide: string) => `#${new URLSearchParams({ slide })}`;

export function navigateTo(link: string): void {
  location.hash = link;
  route.value = parseRoute(); // at once, since the next key press may precede the event
}

/** The list as it was when the viewer opened. Labeling a slide must not reorder it under the user. */
export const slideSequence = signal<string[]>([]);
const isViewerOpen = computed(() => route.value.view === "slide" && overview.value !== null);
effect(() => {
  if (isViewerOpen.value) slideSequence.value = untracked(() => listedSlides.value.map((slide) => slide.id));
});

export function getAdjacentSlide(step: 1 | -1): string | undefined {
  return slideSequence.value[slideSequence.value.indexOf(route.value.slideId ?? "") + step];
}

export function openAdjacentSlide(step: 1 | -1): void {
  const slideId = getAdjacentSlide(step);
  if (slideId !== undefined) navigateTo(getSlideLink(slideId));
}

export function openSuggestedSlide(): void {
  const [slide] = slides.value
    .filter(({ id, suggestion }) => suggestion && id !== route.value.slideId)
    .sort(ORDERS["Suggested first"]);
  if (slide) navigateTo(getSlideLink(slide.id));
  else showMessage("There is no suggestion now.");
}

export function showFilter(name: FilterName): void {
  filterName.value = name;
  classFilter.value = null;
  filterText.value = "";
  navigateTo(getViewLink("cohort"));
}

export function startSearch(query: SearchQuery): void {
  searchQuery.value = query;
  navigateTo(getViewLink("search"));
}
