"""A metric that weights morphology, which varies within a slide, over stain, which varies between slides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dyko.knowledge.bank import ConceptBank
from dyko.methods.dyko.settings import DefaultSettings
from dyko.methods.tile_features import BagSummary

MAX_COVARIANCE_ROWS = 4096
MIN_ROWS_PER_BAG = 16


def compute_within_slide_covariance(summaries: Sequence[BagSummary]) -> Tensor:
    """Return the mean over `summaries` of the covariance (d, d) of each bag's tiles."""
    row_count = max(MIN_ROWS_PER_BAG, MAX_COVARIANCE_ROWS // len(summaries))
    blocks = [summary.sample[:row_count] - summary.partition.mean for summary in summaries]
    rows = torch.cat([block / len(block) ** 0.5 for block in blocks])
    return rows.T @ rows / len(blocks)


def fit_tissue_metric(
    summaries: Sequence[BagSummary], bank: ConceptBank | None, settings: DefaultSettings
) -> Tensor:
    """Return W (d, d), such that features are compared as x·W.

    Without a `bank`, W is a root of the within-slide covariance of `summaries`. A bank of examples adds its
    own covariance and whitens the directions that vary between its slides, more so the larger it is.
    """
    within = compute_within_slide_covariance(summaries)
    means = torch.stack([summary.partition.mean for summary in summaries])
    offsets = (means - means.mean(0)) / (within.diagonal().mean().sqrt() + 1e-15)
    covariance, identity = normalize_covariance(within), torch.eye(len(within)).to(within)
    variances, basis = _decompose_covariance(covariance)
    exponent = min(_estimate_exponent(variances, offsets @ basis, settings), settings.max_metric_exponent)
    if bank is not None and bank.within_covariance is not None and bank.between_covariance is not None:
        bank_weight = bank.slide_count / (bank.slide_count + settings.half_weight_slides)
        stain = (
            bank_weight * normalize_covariance(bank.between_covariance.to(within)) / settings.stain_penalty
        )
        whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(stain + identity).T, identity, upper=True
        )
        covariance = covariance.lerp(normalize_covariance(bank.within_covariance.to(within)), bank_weight)
        variances, basis = _decompose_covariance(whitening.T @ covariance @ whitening)
        basis, exponent = whitening @ basis, exponent + bank_weight / 2
    variances = variances + settings.variance_floor
    # Along directions of high tile variance, a bag mean is dominated by the sampling noise of the section.
    noise = variances / settings.effective_samples + offsets.square().mean().clamp_max(1e30)
    metric: Tensor = basis * variances**exponent * (noise[0] / noise).sqrt()
    return metric.contiguous()  # as in a loaded model, so that both round alike


def normalize_covariance(covariance: Tensor) -> Tensor:
    """Scale `covariance` to a mean variance of 1."""
    return covariance / covariance.diagonal().mean().clamp_min(1e-30)


def _decompose_covariance(covariance: Tensor) -> tuple[Tensor, Tensor]:
    # The shift keeps a rank-deficient matrix from stalling the solver on denormal eigenvalues.
    variances, basis = torch.linalg.eigh(covariance + torch.eye(len(covariance)).to(covariance))
    return (variances - 1).clamp_min(0), basis


def _estimate_exponent(variances: Tensor, offsets: Tensor, settings: DefaultSettings) -> float:
    """Return 1 − γ, where the variance of the bag `offsets` (n, d) grows as the tile `variances` to the γ.

    At γ = 1, slides differ along the same directions as tiles do, so no direction deserves more weight.
    """
    observed = variances > settings.variance_floor
    x, y = (
        variances[observed].log(),
        (offsets[:, observed].double().square().mean(0) + 1e-30).log().to(variances),
    )
    weights = variances[observed].sqrt()
    x = x - weights @ x / weights.sum()
    slope = (weights * x) @ y / ((weights * x) @ x)
    return float((1 - slope.nan_to_num(1.0)).clamp_min(0))
