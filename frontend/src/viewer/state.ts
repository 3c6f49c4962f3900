// The viewer's settings, which persist from slide to slide.
import { computed, signal } from "@preact/signals";
import { classes } from "../project";
import type { Explanation, Overlay } from "../types";

export type Tool = "pan" | "point" | "polygon" | "search" | "region";

export const tool = signal<Tool>("pan");
/** The name of new marks. Null follows the slide's label, or else its prediction. */
export const markName = signal<string | null>(null);
// The old name of a renamed or deleted class would make a concept.
computed(() => classes.value.map(({ name }) => name).join("\n")).subscribe(() => {
  markName.value = null;
});
export const selectedMarkId = signal<string | null>(null);
export const highlightedPattern = signal<number | null>(null);
export const overlayTitle = signal<string | null>(null);
export const isOverlayVisible = signal(true);
export const overlayOpacity = signal(0.5);

export const isPolygonTool = (name: Tool) => name === "polygon" || name === "region";

export function getActiveOverlay(explanation?: Explanation): Overlay | undefined {
  return explanation?.overlays.find(({ title }) => title === overlayTitle.value) ?? explanation?.overlays[0];
}
