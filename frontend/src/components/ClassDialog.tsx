import { useRef } from "preact/hooks";
import { saveChange, trySaveChange } from "../changes";
import { showMessage } from "../notices";
import { overview, revision } from "../project";
import type { ClassInfo } from "../types";
import { FormDialog } from "./primitives";

/** Adds a class, or edits `entry`. */
export function ClassDialog({ entry, onClose }: { entry?: ClassInfo; onClose: () => void }) {
  // The form shows the class as it was when it opened, so a later change by another tab is a conflict.
  const baseRevision = useRef(revision.peek()).current;
  const deleteClass = async () => {
    onClose();
    if (await trySaveChange("The deletion", "classes/delete", { name: entry?.name })) {
      showMessage(`Deleted ${entry?.name}, with its labels and marks. Undo restores them.`);
    }
  };
  return (
    <FormDialog
      title={entry ? "Edit class" : "Add a class"}
      submitLabel={entry ? "Save" : "Add"}
      onSubmit={(fields) => saveChange("classes", { ...fields, old_name: entry?.name }, baseRevision)}
      onClose={onClose}
      extraButton={
        entry && (
          <button type="button" class="danger" onClick={deleteClass}>
            Delete class
          </button>
        )
      }
    >
      <label>
        Name
        <input name="name" required maxLength={200} autocomplete="off" defaultValue={entry?.name} />
      </label>
      <label>
        Description
        <textarea
          name="description"
          rows={4}
          maxLength={2000}
          placeholder="The morphology that defines this class"
          defaultValue={entry?.description}
        />
      </label>
      <p class="muted">
        {overview.value?.supports_text
          ? "The model reads the description, so name what is visible in the tissue."
          : "This encoder has no text tower, so the description is stored and exported, but does not change the model."}
      </p>
    </FormDialog>
  );
}
