"""The class prevalence of a predicted cohort: given by the user, or estimated from the predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import softmax

from dyko.classifier.calibration import FloatArray
from dyko.core.errors import InputError, format_truncated_list

type PrevalenceOption = Mapping[object, float] | Literal["equal"] | None
type PrevalenceSource = Literal["estimated", "given", "equal"]

PRIOR_COUNT = 2.0  # of the symmetric Dirichlet prior
ITERATION_COUNT = 30
# A few-shot model's errors are systematic and do not average out over a large cohort. The cohort therefore
# counts as at most the number of slides in which this many errors are expected.
MAX_EXPECTED_ERROR_COUNT = 8.0
SUM_TOLERANCE = 0.02
SOURCE_DESCRIPTIONS = {"estimated": "estimated from this cohort", "given": "given", "equal": "assumed equal"}


@dataclass(frozen=True, eq=False)
class Prevalence:
    """The fraction of a cohort's slides in each class.

    Attributes:
        source: "estimated" from the cohort, "given" by the user, or "equal".
        values: The fractions (classes,).
        draws: Samples (draws, classes) of their posterior. Unless they are estimated, each equals `values`.
    """

    source: PrevalenceSource
    values: FloatArray
    draws: FloatArray

    def adjust_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Apply Bayes' rule to `probabilities` (n, classes), which assume equal classes."""
        products = probabilities * self.values
        return np.asarray(products / products.sum(1, keepdims=True))

    def describe(self, classes: Sequence[str]) -> str:
        """Return a sentence with the source, and the value for each of `classes`."""
        parts = [f"{label} {value:.1%}" for label, value in zip(classes, self.values, strict=True)]
        if self.source == "estimated":
            limits = np.quantile(self.draws, (0.025, 0.975), axis=0)
            parts = [
                f"{part} ({low:.0%} to {high:.0%})" for part, low, high in zip(parts, *limits, strict=True)
            ]
        return f"Prevalence, {SOURCE_DESCRIPTIONS[self.source]}: {', '.join(parts)}."


def parse_prevalence(prevalence: PrevalenceOption, classes: Sequence[str]) -> FloatArray | None:
    """Return the fractions (classes,) in `prevalence`, or None if it is None. One class may be omitted."""
    if prevalence is None:
        return None
    if isinstance(prevalence, str) and prevalence == "equal":
        return np.full(len(classes), 1 / len(classes))
    if not isinstance(prevalence, Mapping):
        raise InputError(f"`prevalence` must be 'equal' or map classes to fractions, not {prevalence!r}.")
    try:
        fractions = {str(label): float(value) for label, value in prevalence.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"`prevalence` must contain numbers, such as {classes[0]}=0.2: {error}.") from error
    missing = [label for label in classes if label not in fractions]
    if fractions.keys() - set(classes) or len(missing) > 1:
        raise InputError(
            f"`prevalence` names {format_truncated_list(fractions)}, but the model's classes are "
            f"{format_truncated_list(classes, 30)}. Give a fraction for all of them, or for all but one."
        )
    values = np.array([fractions.get(label, 1 - sum(fractions.values())) for label in classes])
    if not ((values > 0).all() and abs(values.sum() - 1) <= SUM_TOLERANCE):
        raise InputError(f"`prevalence` must be positive fractions that sum to 1, not {values.tolist()}.")
    return np.asarray(values / values.sum())


def estimate_prevalence(
    logits: FloatArray, recalibrations: FloatArray, rng: np.random.Generator
) -> Prevalence:
    """Estimate the prevalence from a cohort's `logits` (n, C), with one draw for each of `recalibrations`.

    This is the EM algorithm of Saerens et al. (2002), with its maximization replaced by a Dirichlet draw.
    """
    expected_error_count = (1 - softmax(logits, axis=1).max(1)).sum()
    slide_weight = MAX_EXPECTED_ERROR_COUNT / max(expected_error_count, MAX_EXPECTED_ERROR_COUNT)
    draws, means = [], []
    for scale, *biases in recalibrations:
        likelihoods = softmax(scale * logits + biases, axis=1)
        fractions = np.full(logits.shape[1], 1 / logits.shape[1])
        for _ in range(ITERATION_COUNT):
            counts = PRIOR_COUNT + slide_weight * fractions * (1 / (likelihoods @ fractions) @ likelihoods)
            fractions = rng.dirichlet(counts)
        draws.append(fractions)
        means.append(counts / counts.sum())
    return Prevalence("estimated", np.mean(means, axis=0), np.array(draws))
