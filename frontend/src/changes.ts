// Saving, undo and redo. The page displays only what the server has stored.
import { signal } from "@preact/signals";
import { getSlidePath, requestJson } from "./api";
import { showError, showMessage } from "./notices";
import { revision } from "./project";
import type { Change, Geometry } from "./types";

const CLIENT_ID = crypto.randomUUID();

export const pendingCount = signal(0);
export const hasFailedSave = signal(false);
export const undoStack = signal<Change[]>([]);
export const redoStack = signal<Change[]>([]);

let queue: Promise<unknown> = Promise.resolve();

addEventListener("beforeunload", (event) => pendingCount.value > 0 && event.preventDefault());

/** Runs `task` after all earlier ones, so that changes reach the server in the user's order. */
function enqueueTask<T>(task: () => Promise<T>): Promise<T> {
  pendingCount.value++;
  const result = queue.then(task).finally(() => pendingCount.value--);
  queue = result.catch(() => undefined);
  return result;
}

/** The server refuses to overwrite what another tab has changed since `baseRevision`. */
function sendChange(path: string, body: unknown, baseRevision: number): Promise<Change | null> {
  return requestJson(path, body, { headers: { "X-Client": CLIENT_ID, "X-Revision": `${baseRevision}` } });
}

/** Saves a change, and throws if it fails. The result is null if there was nothing to change. */
export function saveChange(path: string, body: unknown, baseRevision = revision.peek()) {
  return enqueueTask(async () => {
    const change = await sendChange(path, body, baseRevision);
    if (change?.is_revertible) {
      undoStack.value = [...undoStack.value, change];
      redoStack.value = [];
    }
    hasFailedSave.value = false;
    return change;
  });
}

/** Saves a change, and offers to retry if it fails. Returns whether it was saved. */
export async function trySaveChange(subject: string, path: string, body: unknown): Promise<boolean> {
  try {
    await saveChange(path, body);
    return true;
  } catch (error) {
    hasFailedSave.value = true;
    showError(`${subject} was not saved.`, error, () => trySaveChange(subject, path, body));
    return false;
  }
}

export function saveLabel(slideId: string, name: string | null) {
  return trySaveChange(`The label of ${slideId}`, getSlidePath(slideId, "label"), { name });
}

export function addMark(slideId: string, name: string, geometry: Geometry, isPattern = false) {
  const body = { name, geometry, is_pattern: isPattern };
  return trySaveChange(`The mark on ${slideId}`, getSlidePath(slideId, "marks"), body);
}

export function reshapeMark(markId: string, geometry: Geometry) {
  return trySaveChange("The mark's new shape", `marks/${markId}/geometry`, { geometry });
}

export function deleteMark(markId: string) {
  return trySaveChange("The deletion", `marks/${markId}/delete`, {});
}

function revertLastChange(source: typeof undoStack, target: typeof undoStack) {
  return enqueueTask(async () => {
    const change = source.value.at(-1);
    if (!change) return;
    source.value = source.value.slice(0, -1);
    try {
      const inverse = await sendChange(`changes/${change.revision}/revert`, {}, revision.peek());
      if (inverse) target.value = [...target.value, inverse];
      showMessage(inverse?.description ?? "");
    } catch (error) {
      showError(`“${change.description}” was not undone.`, error);
    }
  });
}

export const undoChange = () => revertLastChange(undoStack, redoStack);
export const redoChange = () => revertLastChange(redoStack, undoStack);
