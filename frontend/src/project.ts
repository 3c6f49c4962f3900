// The server's state, which an event stream keeps current.
import { batch, computed, signal } from "@preact/signals";
import type { Overview, SlideRow } from "./types";

export const IGNORE_NAME = "Ignore*";
// From Paul Tol's color-blind-safe palettes. The first ones avoid the evidence overlay's blue and orange.
const CLASS_COLORS = ["#44aa99", "#882255", "#ccbb44", "#332288", "#88ccee", "#ee6677", "#117733", "#aa4499"];
const NEUTRAL_COLOR = "#a4a7b0";

export const overview = signal<Overview | null>(null);
export const slidesById = signal<ReadonlyMap<string, SlideRow>>(new Map());
export const connection = signal<"open" | "retrying" | "refused">("open");

export const slides = computed(() => [...slidesById.value.values()]);
export const classes = computed(() => overview.value?.classes ?? []);
export const modelTitle = computed(() => overview.value?.model?.title ?? null);
export const revision = computed(() => overview.value?.revision ?? 0);

export function getClassColor(name: string | null | undefined): string {
  const index = classes.value.find((entry) => entry.name === name)?.index;
  return (index !== undefined && CLASS_COLORS[index % CLASS_COLORS.length]) || NEUTRAL_COLOR;
}

/** Returns whether the current model changed the predicted class of `slide`. */
export function hasChanged({ prediction }: SlideRow): boolean {
  return Boolean(prediction?.previous) && prediction?.model === modelTitle.value;
}

/** Follows the server while the tab is visible. Browsers allow only six connections to a host. */
export function subscribeToProject(): void {
  let source: EventSource | undefined;
  const updateSubscription = () => {
    source?.close();
    if (document.hidden && overview.value) return;
    source = new EventSource("/api/events");
    source.onerror = () => {
      connection.value = source?.readyState === EventSource.CLOSED ? "refused" : "retrying";
    };
    source.onmessage = (event) => {
      const update: { overview: Overview; slides: SlideRow[] } = JSON.parse(event.data);
      batch(() => {
        connection.value = "open";
        overview.value = update.overview;
        if (update.slides.length === 0) return;
        slidesById.value = new Map([
          ...slidesById.value,
          ...update.slides.map((row) => [row.id, row] as const),
        ]);
      });
    };
  };
  document.addEventListener("visibilitychange", updateSubscription);
  updateSubscription();
}
