import { X } from "lucide-preact";
import { requestJson } from "../api";
import { dismissNotice, notices, showError } from "../notices";
import { connection, overview, slides } from "../project";
import { IconButton } from "./primitives";

const CONNECTION_TEXTS = {
  open: "",
  retrying: "The server cannot be reached, so nothing can be saved. Reconnecting…",
  refused: "The server has restarted. Open the new URL that dyko review printed.",
};

function EmbeddingProgress({ message }: { message: string }) {
  const doneCount = slides.value.filter((slide) => slide.status !== "pending").length;
  return (
    <div class="banner">
      <strong>
        Embedding: {doneCount} of {slides.value.length} slides
      </strong>
      <progress value={doneCount} max={slides.value.length} />
      <span class="muted truncated">{message} You can view, label and mark slides meanwhile.</span>
    </div>
  );
}

function ModelChoice({ isImported }: { isImported: boolean }) {
  const switchModel = () =>
    requestJson("model", { is_imported: !isImported }).catch((error) =>
      showError("The model was not switched.", error),
    );
  return (
    <div class="banner">
      {isImported
        ? "Predictions come from the imported model, which your labels do not change."
        : "Predictions come from a model of this project's labels."}
      <button type="button" class="link" onClick={switchModel}>
        {isImported ? "Train on this project's labels" : "Use the imported model"}
      </button>
    </div>
  );
}

export function Banners() {
  const { embedding, model_error, has_imported_model, model } = overview.value ?? {};
  const errors = [
    CONNECTION_TEXTS[connection.value],
    embedding?.error && `Embedding stopped. ${embedding.error}`,
    model_error && `The model could not be updated. ${model_error}`,
  ];
  return (
    <div>
      {errors.filter(Boolean).map((text) => (
        <div key={text} class="banner danger" role="alert">
          {text}
        </div>
      ))}
      {embedding?.is_running && <EmbeddingProgress message={embedding.message} />}
      {has_imported_model && <ModelChoice isImported={Boolean(model?.is_imported)} />}
    </div>
  );
}

export function Notices() {
  return (
    <div class="notices">
      {notices.value.map((notice) => (
        <div
          key={notice}
          class={notice.isError ? "notice danger" : "notice"}
          role={notice.isError ? "alert" : "status"}
        >
          <span>{notice.text}</span>
          {notice.retry && (
            <button
              type="button"
              onClick={() => {
                dismissNotice(notice);
                notice.retry?.();
              }}
            >
              Retry
            </button>
          )}
          {notice.isError && <IconButton icon={X} title="Dismiss" onClick={() => dismissNotice(notice)} />}
        </div>
      ))}
    </div>
  );
}
