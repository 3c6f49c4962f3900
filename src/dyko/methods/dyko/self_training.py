"""Extends a ridge regression with the unlabeled bags that it classifies most confidently."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.methods.base import LabeledBags
from dyko.methods.dyko.ridge import compute_sample_weights, solve_kernel_ridge
from dyko.methods.dyko.settings import DefaultSettings


def fit_self_training(
    kernel: Tensor,
    prior_scores: Tensor,
    training: LabeledBags,
    dual: Tensor,
    bias: Tensor,
    settings: DefaultSettings,
) -> tuple[Tensor, Tensor]:
    """Extend `dual` (n, C) and `bias` (C,) of the `training` bags, the first in `kernel` (m, m), to all m.

    On the unlabeled bags, the scores keep their mean and their spread. So the calibration still holds, and
    a pool of mostly one class cannot move the decision boundary.
    """
    (labeled_count, class_count), device = dual.shape, dual.device
    labels, weights = (
        torch.tensor(training.labels, device=device),
        labeled_count * compute_sample_weights(training).to(dual),
    )
    pool_kernel, pool_prior = kernel[labeled_count:], prior_scores[labeled_count:]
    dual = F.pad(dual, (0, 0, 0, len(pool_kernel)))
    scores = initial_scores = pool_kernel @ dual + bias + pool_prior
    for _ in range(settings.self_training_rounds):
        top_two, ranked_classes = scores.topk(2)
        margins, classes = top_two[:, 0] - top_two[:, 1], ranked_classes[:, 0]
        # Each class gets the rarest class's quota, lest a common class fill a rare one with its own bags.
        quota = int(settings.pseudo_label_fraction * classes.bincount(minlength=class_count).min())
        if not (quota := min(quota, settings.max_pseudo_labels)):
            break
        class_margins = margins[:, None].where(F.one_hot(classes, class_count).bool(), -torch.inf)
        selected = class_margins.topk(quota, 0).indices.flatten()
        indices = torch.cat([torch.arange(labeled_count, device=device), labeled_count + selected])
        targets = F.one_hot(torch.cat([labels, classes[selected]])) - 1 / class_count - prior_scores[indices]
        all_weights = F.pad(weights, (0, len(selected)), value=settings.pseudo_label_weight)
        coefficients, _ = solve_kernel_ridge(
            kernel[indices][:, indices], targets, all_weights, settings.ridge
        )
        dual = torch.zeros_like(dual).index_copy_(0, indices, coefficients)
        dual *= (initial_scores - pool_prior).std(0).norm() / (pool_kernel @ dual).std(0).norm().clamp_min(
            1e-30
        )
        scores = pool_kernel @ dual + pool_prior
        bias = initial_scores.mean(0) - scores.mean(0)
        scores = scores + bias
    return dual, bias
