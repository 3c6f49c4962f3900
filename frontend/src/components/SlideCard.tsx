import { getSlidePath } from "../api";
import { formatCount, formatProbability } from "../format";
import { getSlideLink } from "../navigation";
import { hasChanged, modelTitle } from "../project";
import type { SlideRow } from "../types";
import { Picture, Swatch } from "./primitives";

export function Thumbnail({ slide }: { slide: SlideRow }) {
  return (
    <Picture
      path={slide.has_pixels || slide.status === "ready" ? getSlidePath(slide.id, "thumbnail") : null}
    />
  );
}

export function SlideFlags({ slide }: { slide: SlideRow }) {
  const { prediction, suggestion } = slide;
  const previous = prediction?.previous;
  return (
    <span class="flags">
      {suggestion && (
        <span class="flag accent" title={suggestion.reason}>
          Suggested {suggestion.rank}
        </span>
      )}
      {hasChanged(slide) && (
        <span class="flag warning" title={`${previous?.model} predicted ${previous?.name}.`}>
          Was {previous?.name}
        </span>
      )}
      {prediction?.unfamiliar && (
        <span class="flag warning" title="It is unlike the training slides.">
          Unfamiliar
        </span>
      )}
      {prediction?.confident && (
        <span class="flag success" title="It meets the model's confidence rule.">
          Confident
        </span>
      )}
      {slide.is_test && (
        <span class="flag" title="Its prediction is hidden, and it is never trained on.">
          Test set
        </span>
      )}
      {slide.mark_count > 0 && <span class="flag">{formatCount(slide.mark_count, "mark")}</span>}
      {slide.status === "failed" && (
        <span class="flag danger" title={slide.reason}>
          Failed
        </span>
      )}
    </span>
  );
}

function PredictionLine({ slide }: { slide: SlideRow }) {
  const { prediction } = slide;
  if (!prediction) {
    const texts = {
      ready: slide.is_test ? "Hidden" : "None yet",
      pending: "Waiting for features",
      failed: slide.reason,
    };
    return <span class="muted truncated">{texts[slide.status]}</span>;
  }
  const isStale = prediction.model !== modelTitle.value;
  const title = `${prediction.model}${prediction.seen ? ", which was trained on this slide" : ""}`;
  return (
    <span class={isStale ? "line stale" : "line"} title={title}>
      <Swatch name={prediction.name} />
      <span class="truncated">{prediction.name}</span>
      <span class="muted number">
        {prediction.seen ? "trained" : formatProbability(prediction.probability)}
      </span>
    </span>
  );
}

export function SlideCard({ slide }: { slide: SlideRow }) {
  return (
    <a class="card slide-card" href={getSlideLink(slide.id)} data-slide={slide.id}>
      <Thumbnail slide={slide} />
      <SlideFlags slide={slide} />
      <strong class="truncated" title={slide.id}>
        {slide.id}
      </strong>
      <dl>
        <dt>Label</dt>
        <dd class="line" data-field="label">
          {slide.label && <Swatch name={slide.label} />}
          <span class={slide.label ? "truncated" : "muted"}>{slide.label ?? "None"}</span>
        </dd>
        <dt>Model</dt>
        <dd class="line" data-field="prediction">
          <PredictionLine slide={slide} />
        </dd>
      </dl>
    </a>
  );
}
