"""Out-of-distribution (OOD) detection, which gives a slide the status `unfamiliar`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor

RIDGE_PENALTY = 0.1  # relative to the mean squared norm of the centered bag means
COVERAGE = 0.93  # the expected fraction of in-distribution slides below the threshold
MAX_FOLD_COUNT = 16
MIN_PATIENT_COUNT = 4
EPSILON = 1e-60


@dataclass(frozen=True, eq=False)
class OODDetector:
    """Flags a bag whose mean is far from the span of the training bags' means. Tensors are on the CPU."""

    center: Tensor  # (d,)
    basis: Tensor  # (n, d)
    threshold: Tensor  # (); infinite with fewer than MIN_PATIENT_COUNT patients

    def compute_scores(self, bag_means: Tensor) -> Tensor:
        """Return the scores (n,) of `bag_means` (n, d). An outlier's score exceeds `threshold`."""
        return compute_ood_scores(bag_means.to(self.center), self.center, self.basis)


def fit_ood_detector(bag_means: Tensor, patients: Sequence[str]) -> OODDetector:
    """Fit on `bag_means` (n, d). The threshold is a prediction bound on the scores of held-out `patients`."""
    bag_means = bag_means.double().cpu()
    patient_indices = {patient: index for index, patient in enumerate(dict.fromkeys(patients))}
    patient_count, threshold = len(patient_indices), torch.tensor(torch.inf)
    if patient_count >= MIN_PATIENT_COUNT:
        folds = torch.tensor([patient_indices[patient] % MAX_FOLD_COUNT for patient in patients])
        scores = torch.cat(
            [
                compute_ood_scores(bag_means[folds == fold], *_fit_subspace(bag_means[folds != fold]))
                for fold in folds.unique()
            ]
        )
        t_quantile = float(stdtrit(patient_count - 1, COVERAGE))
        threshold = scores.mean() + t_quantile * scores.std() * (1 + 1 / patient_count) ** 0.5
    return OODDetector(*_fit_subspace(bag_means), threshold)


def compute_ood_scores(bag_means: Tensor, center: Tensor, basis: Tensor) -> Tensor:
    """Return the log squared residual of `bag_means` (n, d) after projection onto `basis` (k, d)."""
    offsets = bag_means - center
    return (offsets.square().sum(-1) - (offsets @ basis.T).square().sum(-1)).clamp_min(EPSILON).log()


def _fit_subspace(bag_means: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center (d,) of `bag_means` (n, d), and a ridge-regularized basis (n, d) of their span."""
    center = bag_means.mean(0).nan_to_num()  # a zero-shot model may have no bags
    offsets = bag_means - center
    gram = offsets @ offsets.T
    penalty = (RIDGE_PENALTY * gram.diagonal().mean() + EPSILON) * torch.eye(len(gram), dtype=gram.dtype)
    return center, torch.linalg.solve_triangular(torch.linalg.cholesky(gram + penalty), offsets, upper=False)
