"""Fits the lesion attention, and infers from the training bags whether a few tiles determine each class."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.methods.base import LabeledBags
from dyko.methods.dyko.lesion_attention import LesionAttention
from dyko.methods.dyko.lesion_queries import CandidateBag, QueryFit, fit_queries
from dyko.methods.dyko.priors import ClassPriors
from dyko.methods.dyko.ridge import create_holdout_masks
from dyko.methods.dyko.settings import DefaultSettings

# These keep the cost linear in the number of classes and of bags.
MAX_POSITIVE_BAGS = 16
MAX_NEGATIVE_BAGS = 32
RETRIEVED_TILE_COUNT = 16  # per query, from a bag that is larger than its summary


@dataclass(frozen=True)
class _Separation:
    """How scores differ between each class's bags and the others. All fields have shape (C,)."""

    negative_mean: Tensor
    gap: Tensor
    variance: Tensor
    positive_count: Tensor  # 0 unless both sides have scores


def fit_lesion_attention(
    attention: LesionAttention, training: LabeledBags, priors: ClassPriors, readout_logits: Tensor
) -> Tensor:
    """Fit `attention`, and return its held-out logits (n, C). `readout_logits` (n, C) are held out too."""
    bags = [_collect_candidates(training, index, attention.settings) for index in range(len(training.bags))]
    if priors.has_text.any() or priors.has_tissue.any():
        center = torch.stack([bag.mean for bag in bags]).mean(0)
        tissue = (priors.tissue_means - center)[priors.has_tissue]
        bags = _retrieve_tiles(bags, training, torch.cat([priors.text_directions[priors.has_text], tissue]))
    holdout_logits = _fit_candidates(attention, bags, training, priors, readout_logits)
    # A summary can miss a bag's best tiles, which matters only for a query that is in use.
    extended = _retrieve_tiles(bags, training, attention.queries[attention.gates > 0])
    if any(new is not old for new, old in zip(extended, bags, strict=True)):
        holdout_logits = _fit_candidates(attention, extended, training, priors, readout_logits)
    return holdout_logits


def _collect_candidates(training: LabeledBags, index: int, settings: DefaultSettings) -> CandidateBag:
    tiles, marks = training.bags[index], training.marks[index] if training.marks else {}
    summary = tiles.get_summary(settings.prototypes)
    marks = {class_index: indices for class_index, indices in marks.items() if len(indices)}
    rows, means = [summary.sample, summary.outliers], {}
    if marks:
        features = tiles.features
        means = {class_index: features[indices].mean(0) for class_index, indices in marks.items()}
    return CandidateBag(torch.cat(rows), len(summary.sample), summary.partition.mean, means)


def _retrieve_tiles(
    bags: Sequence[CandidateBag], training: LabeledBags, queries: Tensor
) -> list[CandidateBag]:
    """Add each bag's highest-scoring tiles under `queries` (Q, d), unless it has all its tiles already."""
    extended = list(bags)
    for index, (bag, tiles) in enumerate(zip(bags, training.bags, strict=True)):
        if len(queries) and len(bag.rows) < tiles.tile_count:
            features = tiles.features
            indices = (features @ queries.T).topk(RETRIEVED_TILE_COUNT, 0).indices.flatten()
            extended[index] = replace(bag, rows=torch.cat([bag.rows, features[indices]]))
    return extended


def _fit_candidates(
    attention: LesionAttention,
    bags: Sequence[CandidateBag],
    training: LabeledBags,
    priors: ClassPriors,
    readout_logits: Tensor,
) -> Tensor:
    settings, device = attention.settings, readout_logits.device
    means = torch.stack([bag.mean for bag in bags])
    within = torch.stack([(bag.rows[: bag.sample_count] - bag.mean).square().mean() for bag in bags]).mean()
    between_ratio = float((means.var(0).mean() + 1e-30) / (within + 1e-30))
    # What remains of a bag's offset after centering varies no more than its tiles do.
    centering = max(settings.min_centering, 1 - between_ratio**-0.5) if within else 0.0
    holdout_masks = create_holdout_masks(training, settings.folds).to(device)
    masks = F.pad(~holdout_masks, (0, 0, 0, 1), value=True)
    fits = []
    for class_index in range(len(attention.gates)):
        positive, negative = _select_bags(bags, training.labels, class_index)
        positive_bags, negative_bags = [bags[i] for i in positive], [bags[i] for i in negative]
        subset = masks[:, positive + negative]
        fits.append(
            fit_queries(positive_bags, negative_bags, subset, class_index, priors, centering, settings)
        )

    queries, offsets = torch.stack([fit.queries for fit in fits]), torch.stack([fit.offsets for fit in fits])
    scores = torch.stack([_summarize_scores(bag, queries, centering, settings) - offsets for bag in bags])
    folds = F.pad(holdout_masks, (0, 0, 0, 1), value=True).int().argmax(0)
    holdout = F.pad(scores[..., :-1], (0, 1), value=torch.nan)[torch.arange(len(bags)), ..., folds]
    members = F.one_hot(torch.tensor(training.labels, device=device)).bool()
    peaks, fitted = (
        _measure_separation(holdout[:, 0], members),
        _measure_separation(scores[:, 0, :, -1], members),
    )
    marked_classes = [label in bag.marks for bag, label in zip(bags, training.labels, strict=True)]
    is_marked = members[torch.tensor(marked_classes, device=device)].any(0)
    tile_count = statistics.mean(len(bag.rows) for bag in bags)
    gates = _compute_gates(
        holdout, readout_logits, members, fitted.gap, fits, is_marked, between_ratio, tile_count, settings
    )

    # A bag's own tiles inflate its score, so the gap in the fit is discounted, and counts as one bag.
    count = peaks.positive_count
    gap = ((count * peaks.gap + settings.fitted_gap_discount * fitted.gap) / (count + 1)).clamp_min(1.5)
    variance = (count * peaks.variance + 2 * (gap / 3) ** 2) / (count + 2) + 0.25
    attention.queries, attention.gates, attention.slopes = (
        queries[:, -1].contiguous(),
        gates,
        gap / variance / settings.max_lesion_logit,
    )
    attention.centering.fill_(centering)
    bag_offsets = _measure_separation(means @ attention.queries.T, members)
    # The queries suppress the offsets of the training bags, so the margin also covers their other directions.
    attention.max_offsets = centering * (bag_offsets.negative_mean + 2 * max(1, between_ratio) ** 0.5)
    attention.limits = settings.max_lesion_logit * gates
    attention.negative_means = offsets[:, -1] + peaks.negative_mean.where(count > 0, fitted.negative_mean + 1)
    attention.thresholds = attention.negative_means + gap / 2
    return attention.compute_logits(holdout[:, 0] + offsets[:, -1])


def _select_bags(
    bags: Sequence[CandidateBag], labels: Sequence[int], class_index: int
) -> tuple[list[int], list[int]]:
    """Return the indices of positive bags, and of negative bags from each class in turn. Marked ones lead."""
    by_class: dict[int, list[int]] = {label: [] for label in sorted(set(labels))}
    for index in sorted(range(len(bags)), key=lambda index: not bags[index].marks):
        by_class[labels[index]].append(index)
    positive = by_class.pop(class_index)
    negative = [
        index for turn in itertools.zip_longest(*by_class.values()) for index in turn if index is not None
    ]
    return positive[:MAX_POSITIVE_BAGS], negative[:MAX_NEGATIVE_BAGS]


def _summarize_scores(
    bag: CandidateBag, queries: Tensor, centering: float, settings: DefaultSettings
) -> Tensor:
    """Return the attended mean and the lowest decile (2, C, F) of the scores under `queries` (C, F, d)."""
    scores = queries @ (bag.rows - centering * bag.mean).T
    pooled = ((settings.attention_sharpness * scores).softmax(2) * scores).sum(2)
    return torch.stack([pooled, scores[..., : bag.sample_count].kthvalue(1 + bag.sample_count // 10).values])


def _measure_separation(scores: Tensor, members: Tensor) -> _Separation:
    """Compare the columns of `scores` (n, C), which may be NaN, between `members` (n, C) and the rest."""
    sides = torch.stack([scores.where(members, torch.nan), scores.where(~members, torch.nan)])
    means, counts = sides.nanmean(1), (~sides.isnan()).sum(1)
    variance = (sides - means[:, None]).square().nansum((0, 1)) / (counts.sum(0) - 2).clamp_min(1)
    gap = (means[0] - means[1]).nan_to_num(0)
    return _Separation(means[1].nan_to_num(0), gap, variance, counts[0] * (counts[1] > 0))


def _compute_gates(
    holdout: Tensor,
    readout_logits: Tensor,
    members: Tensor,
    fitted_gap: Tensor,
    fits: Sequence[QueryFit],
    is_marked: Tensor,
    between_ratio: float,
    tile_count: float,
    settings: DefaultSettings,
) -> Tensor:
    """Return each class's probability (C,) of being focal, from a logistic model of the evidence for that."""
    peak, bulk = (_measure_separation(holdout[:, index], members) for index in range(2))
    readout = _measure_separation(readout_logits, members)
    readout_effect = readout.gap / (readout.variance + 0.05).sqrt()
    reliability = peak.positive_count / (peak.positive_count + 2)
    peak_novelty = torch.stack([fit.peak_novelty for fit in fits])
    excess_novelty = peak_novelty - torch.stack([fit.bulk_novelty for fit in fits])
    asymmetry = (_subtract_others(excess_novelty) / peak_novelty.mean().clamp_min(1e-30)).clamp(-0.4, 0.4)
    # Every large bag has some unusual tiles, so the concentration that all classes share is no evidence.
    concentration = (excess_novelty / peak_novelty.clamp_min(1e-30) - 0.5).clamp(-0.25, 0.25)
    concentration -= concentration.min().relu()
    extremity = (torch.stack([fit.peak_distance for fit in fits]) + 1e-30).log() * 3 + fitted_gap.clamp_min(
        1
    ).log()
    trust = torch.stack([fit.prior_trust for fit in fits])
    log_odds = (
        settings.gate_bias
        # In held-out bags, the best tiles stand out while the bulk does not, and the readout fails.
        + settings.gate_peak_weight * reliability * (peak.gap - bulk.gap).clamp(-10, 10)
        - settings.gate_bulk_weight * reliability * bulk.gap.clamp(-2, 2)
        - settings.gate_readout_weight * reliability * readout_effect.clamp(-2, 2)
        # Only this class has tiles that the others lack, and they are few.
        + settings.gate_asymmetry_weight * asymmetry * members.sum(0).clamp_max(4).sqrt()
        + settings.gate_concentration_weight * concentration * (reliability > 0)
        # Bag means hardly differ, so the class with the most unusual tiles must be focal.
        + min(max(-math.log(between_ratio) - 1, 0), 6) * (_subtract_others(extremity) > 0)
        # A small bag cannot dilute a lesion, so pooling suffices.
        - 4 * max(math.log(settings.gate_min_tiles / tile_count), 0)
        # Marks or priors single out this class.
        + settings.gate_knowledge_weight * _subtract_others(is_marked + trust).relu()
    )
    # Stretched so that a clear case gives exactly 0 or 1, which spares the work of the other path.
    return (1.3 * log_odds.sigmoid() - 0.15).clamp(0, 1)


def _subtract_others(values: Tensor) -> Tensor:
    """Subtract from each of `values` (C,) the mean of the others."""
    return values - (values.sum() - values) / (len(values) - 1)
