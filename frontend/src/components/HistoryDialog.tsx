import { useState } from "preact/hooks";
import { saveChange } from "../changes";
import { useResource } from "../hooks";
import { revision } from "../project";
import type { Change } from "../types";
import { Dialog, ErrorText } from "./primitives";

const PAGE_SIZE = 100;
const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export function HistoryDialog({ onClose }: { onClose: () => void }) {
  const [count, setCount] = useState(PAGE_SIZE);
  const [failure, setFailure] = useState<string>();
  const { data: changes, error } = useResource<Change[]>(`changes?count=${count}`, revision.value);
  const revertChange = (change: Change) =>
    saveChange(`changes/${change.revision}/revert`, {}).then(
      () => setFailure(undefined),
      (reason: Error) => setFailure(reason.message),
    );
  return (
    <Dialog title="History" onClose={onClose}>
      <ErrorText>{failure ?? error}</ErrorText>
      {changes?.length === 0 && <p class="muted">Nothing has been changed yet.</p>}
      <ul class="rows scrolling">
        {changes?.map((change) => (
          <li key={change.revision}>
            <span class="spacer">
              {change.description}
              <small>{timeFormat.format(new Date(change.created_at))}</small>
            </span>
            {change.is_revertible && (
              <button type="button" onClick={() => revertChange(change)}>
                Revert
              </button>
            )}
          </li>
        ))}
      </ul>
      {changes?.length === count && (
        <button type="button" class="link" onClick={() => setCount(4 * count)}>
          Show earlier changes
        </button>
      )}
    </Dialog>
  );
}
