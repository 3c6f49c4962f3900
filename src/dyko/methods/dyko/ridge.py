"""Weighted kernel ridge regression, calibrated by cross-validation over patients."""

import math
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.methods.base import LabeledBags
from dyko.methods.dyko.settings import DEFAULT_SETTINGS, DefaultSettings


def compute_sample_weights(training: LabeledBags) -> Tensor:
    """Return weights (n,) that sum to 1 and balance the classes of `training`, and each class's patients."""
    keys = list(zip(training.labels, training.patients or range(len(training.labels)), strict=True))
    bag_counts = Counter(keys)
    patient_counts = Counter(label for label, _ in bag_counts)
    return torch.tensor([1 / bag_counts[key] / patient_counts[key[0]] / len(patient_counts) for key in keys])


def create_holdout_masks(training: LabeledBags, fold_count: int) -> Tensor:
    """Return masks (≤ fold_count, n) of stratified patient folds whose complements contain every class."""
    patients = training.patients or range(len(training.labels))
    patient_folds: dict[object, int] = {}
    patient_counts: Counter[int] = Counter()
    for patient, label in zip(patients, training.labels, strict=True):
        if patient not in patient_folds:
            patient_folds[patient] = patient_counts[label] % fold_count
            patient_counts[label] += 1
    masks = (
        torch.tensor([patient_folds[patient] for patient in patients]) == torch.arange(fold_count)[:, None]
    )
    classes = F.one_hot(torch.tensor(training.labels)).bool()
    return masks[masks.any(1) & (~masks[..., None] & classes).any(1).all(1)]


def fit_calibrated_ridge(
    kernel: Tensor, prior_scores: Tensor, training: LabeledBags, settings: DefaultSettings = DEFAULT_SETTINGS
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fit logits = scale·(kernel·dual + bias + prior_scores) to the labels of `training`.

    Returns:
        dual (n, C), bias (C,), the scalar scale, and each bag's held-out logits (n, C) or NaN.
    """
    labels = torch.tensor(training.labels, device=kernel.device)
    weights = len(labels) * compute_sample_weights(training).to(kernel)
    targets = F.one_hot(labels) - 1 / prior_scores.shape[1] - prior_scores
    holdout_scores = torch.full_like(targets, torch.nan)
    for mask in create_holdout_masks(training, settings.folds).to(kernel.device):
        dual, bias = solve_kernel_ridge(kernel, targets, weights * ~mask, settings.ridge)
        holdout_scores[mask] = (kernel @ dual + bias + prior_scores)[mask]
    scale, shift = _fit_calibration(holdout_scores, labels, weights, settings)
    dual, bias = solve_kernel_ridge(kernel, targets, weights, settings.ridge)
    return dual, bias - shift, scale, scale * (holdout_scores - shift)


def solve_kernel_ridge(
    kernel: Tensor, targets: Tensor, weights: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Return the dual coefficients (n, C) and the unpenalized bias. A zero in `weights` excludes that bag."""
    kernel, weights = kernel.double(), weights.double()
    fractions = weights / weights.sum()
    system = weights[:, None] * (kernel - fractions @ kernel) + penalty * torch.eye(len(kernel)).to(kernel)
    dual = torch.linalg.solve_ex(system, weights[:, None] * (targets - fractions @ targets.double())).result
    return dual.to(targets), (fractions @ (targets - kernel @ dual)).to(targets)


def _fit_calibration(
    holdout_scores: Tensor, labels: Tensor, weights: Tensor, settings: DefaultSettings
) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift (C,) of logits = scale·(scores − shift).

    `holdout_scores` (n, C) are NaN for bags that could not be held out. The scale is a posterior mean.
    """
    class_count, is_known = holdout_scores.shape[1], ~holdout_scores[:, 0].isnan()
    prior_scale = holdout_scores.new_tensor(settings.prior_logit_scale * math.log(class_count))
    if not is_known.any():
        return prior_scale, holdout_scores.new_zeros(class_count)
    scores, labels, weights = holdout_scores[is_known], labels[is_known], weights[is_known]
    targets = torch.eye(class_count).to(scores) - 1 / class_count
    members = F.one_hot(labels, class_count) * weights[:, None]
    is_present = members.any(0)
    class_means = F.normalize(members, 1, 0).T @ scores
    if not is_present.all():
        # The fit follows the noise of a class's only patient, so new bags of that class score much like
        # the others. Assume that they differ by a typical effect size.
        deviation = (F.normalize(weights, 1, 0) @ (scores - class_means[labels]).square()).mean().sqrt()
        steps = targets - targets[is_present].mean(0)
        imputed = class_means[is_present].mean(0) + settings.prior_effect_size * deviation * steps
        class_means = class_means.where(is_present[:, None], imputed)
    # A rare class's fit is dominated by its few bags' noise, which biases new bags toward the common classes.
    shift = class_means.mean(0)
    if not is_present.all():
        return settings.single_patient_discount * prior_scale, shift
    z_scores = torch.linspace(-4, 4, 81).to(scores)
    scales = prior_scale * (settings.prior_log_scale_std * z_scores).exp()
    log_probabilities = (scales[:, None, None] * (scores - shift)).log_softmax(2)
    log_likelihoods = log_probabilities[:, torch.arange(len(labels)), labels] @ weights
    return (log_likelihoods - z_scores**2 / 2).softmax(0) @ scales, shift
