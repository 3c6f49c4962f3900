import { ArrowDownUp, Check, History, Keyboard, Redo2, TriangleAlert, Undo2 } from "lucide-preact";
import { hasFailedSave, pendingCount, redoChange, redoStack, undoChange, undoStack } from "../changes";
import { getViewLink, openDialog, route, showFilter } from "../navigation";
import { hasChanged, overview, slides } from "../project";
import { IconButton, Spinner } from "./primitives";

const TABS = { cohort: "Cohort", map: "Map", search: "Search", accuracy: "Accuracy" };

function ModelStatus() {
  if (!overview.value) return null;
  const { model, activity } = overview.value;
  const changedCount = slides.value.filter(hasChanged).length;
  return (
    <div class="model-status" role="status" aria-busy={Boolean(activity)}>
      {activity ? <Spinner /> : <span class={model ? "dot active" : "dot"} />}
      <strong data-field="model">{model?.title ?? "No model yet"}</strong>
      <span class="muted truncated">{activity || model?.summary}</span>
      {changedCount > 0 && (
        <button
          type="button"
          class="flag warning"
          title="Show the slides whose predicted class changed"
          onClick={() => showFilter("Prediction changed")}
        >
          {changedCount.toLocaleString("en")} changed
        </button>
      )}
    </div>
  );
}

function SaveStatus() {
  if (pendingCount.value > 0)
    return (
      <span class="save-status">
        <Spinner /> Saving
      </span>
    );
  if (hasFailedSave.value)
    return (
      <span class="save-status error">
        <TriangleAlert size={14} /> Not saved
      </span>
    );
  return (
    <span class="save-status">
      <Check size={14} /> Saved
    </span>
  );
}

export function Header() {
  const showDialog = (name: typeof openDialog.value) => () => {
    openDialog.value = name;
  };
  const activeTab = route.value.view === "slide" ? "cohort" : route.value.view;
  return (
    <header class="app-header">
      <img src="/icon.svg" alt="dyko" width={24} height={24} />
      <h1 class="truncated">{overview.value?.name}</h1>
      <nav>
        {Object.entries(TABS).map(([view, title]) => (
          <a key={view} href={getViewLink(view)} aria-current={view === activeTab ? "page" : undefined}>
            {title}
          </a>
        ))}
      </nav>
      <span class="spacer" />
      <ModelStatus />
      <SaveStatus />
      <div class="line tight">
        <IconButton
          icon={Undo2}
          title="Undo (Ctrl+Z)"
          onClick={undoChange}
          disabled={!undoStack.value.length}
        />
        <IconButton
          icon={Redo2}
          title="Redo (Ctrl+Shift+Z)"
          onClick={redoChange}
          disabled={!redoStack.value.length}
        />
        <IconButton icon={History} title="History" onClick={showDialog("history")} />
        <IconButton icon={ArrowDownUp} title="Import and export" onClick={showDialog("files")} />
        <IconButton icon={Keyboard} title="Keyboard shortcuts (?)" onClick={showDialog("keys")} />
      </div>
    </header>
  );
}
