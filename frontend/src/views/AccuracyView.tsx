import { TriangleAlert } from "lucide-preact";
import { useState } from "preact/hooks";
import { saveChange } from "../changes";
import { FormDialog, Placeholder } from "../components/primitives";
import { formatCount } from "../format";
import { useResource } from "../hooks";
import { showFilter } from "../navigation";
import { modelTitle, overview, revision, slides } from "../project";
import type { Accuracy, Estimate } from "../types";

const DEFAULT_PATIENT_COUNT = 30;

function ScoreTable({ estimate, model }: { estimate: Estimate; model: string | null }) {
  const scores = estimate.scores.filter((score) => score.value !== null);
  return (
    <>
      {scores.length > 0 && (
        <table class="scores">
          <caption>
            <span class="flag accent">{model}</span> on {formatCount(estimate.slide_count, "slide")} of{" "}
            {formatCount(estimate.patient_count, "patient")}, with 95% intervals
          </caption>
          <tbody>
            {scores.map(({ metric, value, low, high }) => (
              <tr key={metric}>
                <th>{metric}</th>
                <td class="value">{value?.toFixed(2)}</td>
                <td class="muted number">
                  {low?.toFixed(2)} to {high?.toFixed(2)}
                </td>
                <td class="interval">
                  <div>
                    <span style={{ left: `${100 * (low ?? 0)}%`, right: `${100 - 100 * (high ?? 1)}%` }} />
                    <i style={{ left: `${100 * (value ?? 0)}%` }} />
                  </div>
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {estimate.notes.map((note) => (
        <p key={note} class="note">
          {note}
        </p>
      ))}
    </>
  );
}

function DrawDialog({ candidateCount, onClose }: { candidateCount: number; onClose: () => void }) {
  return (
    <FormDialog
      title="Draw test patients"
      submitLabel="Draw at random"
      onClose={onClose}
      onSubmit={({ count }) => saveChange("test-set", { patient_count: Number(count) })}
    >
      <label>
        Number of patients
        <input
          name="count"
          type="number"
          required
          min={1}
          max={candidateCount}
          defaultValue={`${Math.min(DEFAULT_PATIENT_COUNT, Math.ceil(candidateCount / 3))}`}
        />
      </label>
      <p class="muted">
        They are drawn from the {formatCount(candidateCount, "patient")} whose slides you have not labeled,
        marked or inspected here. Their predictions are hidden, and they are never trained on. A draw cannot
        be undone.
      </p>
    </FormDialog>
  );
}

export function AccuracyView() {
  const [isDrawing, setDrawing] = useState(false);
  const { data, error } = useResource<Accuracy>(
    "accuracy",
    `${revision.value} ${modelTitle.value} ${!overview.value?.activity}`,
  );
  if (error)
    return (
      <Placeholder icon={TriangleAlert} title="Accuracy could not be estimated">
        {error}
      </Placeholder>
    );
  if (!data) return <Placeholder isLoading title="Estimating accuracy" />;
  const testSlides = slides.value.filter((slide) => slide.is_test);
  const unlabeledCount = testSlides.filter((slide) => slide.label === null).length;
  const modelNotes = overview.value?.model?.notes ?? [];
  return (
    <main class="accuracy">
      <section class="card" aria-label="Blinded test set">
        <h2>Blinded test set</h2>
        <p class="muted">
          Random patients that you label without seeing a prediction, and that the model never trains on. This
          is the estimate to report.
        </p>
        <ScoreTable estimate={data.test} model={data.model} />
        <footer class="line">
          {unlabeledCount > 0 && (
            <button type="button" class="primary" onClick={() => showFilter("Test set")}>
              Label {formatCount(unlabeledCount, "test slide")}
            </button>
          )}
          <button
            type="button"
            class={testSlides.length ? "" : "primary"}
            disabled={data.candidate_count === 0}
            onClick={() => setDrawing(true)}
          >
            {testSlides.length ? "Draw more patients" : "Draw a test set"}
          </button>
          {data.candidate_count === 0 && <span class="muted">No unused patient is left to draw.</span>}
        </footer>
      </section>
      <section class="card" aria-label="Cross-validation">
        <h2>
          Cross-validation <span class="flag warning">Can be biased</span>
        </h2>
        <p class="muted">
          Each training slide is predicted with its patient held out. These slides are not a random sample of
          the cohort, so use this only to follow your progress.
        </p>
        <ScoreTable estimate={data.cross_validation} model={data.model} />
      </section>
      {modelNotes.length > 0 && (
        <section class="card">
          <h2>About the predictions of {modelTitle.value}</h2>
          {modelNotes.map((note) => (
            <p key={note} class="muted">
              {note}
            </p>
          ))}
        </section>
      )}
      {isDrawing && <DrawDialog candidateCount={data.candidate_count} onClose={() => setDrawing(false)} />}
    </main>
  );
}
