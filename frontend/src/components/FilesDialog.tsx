import { useState } from "preact/hooks";
import { downloadFile } from "../api";
import { saveChange } from "../changes";
import { modelTitle } from "../project";
import { Dialog, ErrorText, Spinner } from "./primitives";

const IMPORTS = [
  {
    kind: "labels",
    title: "Label table",
    accept: ".csv,.tsv,.txt,.xlsx",
    text: "CSV, TSV or Excel. A patient column is read too.",
  },
  {
    kind: "patients",
    title: "Patient table",
    accept: ".csv,.tsv,.txt,.xlsx",
    text: "The patient of each slide, labeled or not.",
  },
  {
    kind: "annotations",
    title: "QuPath annotations",
    accept: ".geojson,.json",
    text: "One <slide id>.geojson for each slide.",
  },
];
const EXPORTS = [
  {
    kind: "labels",
    title: "Labels",
    text: "A CSV table of all labels, including the test set's.",
    needsModel: false,
  },
  {
    kind: "annotations",
    title: "Marks",
    text: "A GeoJSON file for each marked slide, for QuPath.",
    needsModel: false,
  },
  {
    kind: "predictions",
    title: "Predictions",
    text: "The table that dyko predict writes.",
    needsModel: true,
  },
  { kind: "model", title: "Model", text: "The file for dyko predict and dyko explain.", needsModel: true },
  {
    kind: "project",
    title: "Training inputs",
    text: "All that dyko train needs to fit the same model.",
    needsModel: false,
  },
];

export function FilesDialog({ onClose }: { onClose: () => void }) {
  const [results, setResults] = useState<{ text: string; isError: boolean }[]>([]);
  const [isBusy, setBusy] = useState(false);

  /** Runs `tasks` in order. A task's result is the message to show. */
  const runTasks = async (tasks: [prefix: string, task: () => Promise<unknown>][]) => {
    setBusy(true);
    setResults([]);
    for (const [prefix, task] of tasks) {
      const result = await task().then(
        (text) => ({ text: text ? `${prefix}${text}` : "", isError: false }),
        (error: Error) => ({ text: prefix + error.message, isError: true }),
      );
      setResults((earlier) => [...earlier, result]);
    }
    setBusy(false);
  };
  const importFile = async (kind: string, file: File) => {
    const change = await saveChange(`imports/${kind}?${new URLSearchParams({ name: file.name })}`, file);
    return change ? `saved (${change.description}).` : "the project already has all of it.";
  };
  const importFiles = (kind: string, input: HTMLInputElement) => {
    runTasks([...(input.files ?? [])].map((file) => [`${file.name}: `, () => importFile(kind, file)]));
    input.value = "";
  };

  return (
    <Dialog title="Import and export" onClose={onClose}>
      <h3>Import</h3>
      <ul class="rows">
        {IMPORTS.map(({ kind, title, accept, text }) => (
          <li key={kind}>
            <span class="spacer">
              {title}
              <small>{text}</small>
            </span>
            <label class="button">
              Choose…
              <input
                type="file"
                name={kind}
                accept={accept}
                multiple
                disabled={isBusy}
                onChange={(event) => importFiles(kind, event.currentTarget)}
              />
            </label>
          </li>
        ))}
      </ul>
      <h3>Export</h3>
      <ul class="rows">
        {EXPORTS.map(({ kind, title, text, needsModel }) => (
          <li key={kind}>
            <span class="spacer">
              {title} {needsModel && modelTitle.value && <span class="flag">{modelTitle.value}</span>}
              <small>{text}</small>
            </span>
            <button
              type="button"
              aria-label={`Download ${kind}`}
              disabled={isBusy || (needsModel && !modelTitle.value)}
              onClick={() => runTasks([["", () => downloadFile(`exports/${kind}`)]])}
            >
              Download
            </button>
          </li>
        ))}
      </ul>
      <p class="muted">Figures are saved from the slide viewer and from the map.</p>
      {isBusy && (
        <p class="line">
          <Spinner /> Working…
        </p>
      )}
      {results.map(({ text, isError }) =>
        isError ? (
          <ErrorText key={text}>{text}</ErrorText>
        ) : (
          text && (
            <p key={text} role="status">
              {text}
            </p>
          )
        ),
      )}
    </Dialog>
  );
}
