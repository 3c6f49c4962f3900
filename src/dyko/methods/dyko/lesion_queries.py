"""Solves for a class's attention query: the discriminant of the tiles that only its bags contain."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dyko.methods.dyko.priors import ClassPriors
from dyko.methods.dyko.settings import DefaultSettings

ROW_BUDGET = 2048  # for the tiles of all negative bags, and for those of all positive bags
MIN_NOVELTY_ROWS = 96  # per positive bag


@dataclass(frozen=True)
class CandidateBag:
    """The tiles of a training bag that can matter to a query."""

    rows: Tensor  # (R, d): a random sample, and then unusual tiles
    sample_count: int
    mean: Tensor  # (d,) of all tiles
    marks: dict[int, Tensor]  # by class, the mean (d,) of the tiles that are marked as evidence for it


@dataclass(frozen=True)
class QueryFit:
    """A class's query for each of F subsets of the training bags, and statistics of the full set."""

    queries: Tensor  # (F, d) scaled so that the scores of negative tiles have a deviation of at most 1
    offsets: Tensor  # (F,) the mean score of negative tiles
    peak_novelty: Tensor  # of a positive bag's most novel tile
    peak_distance: Tensor  # of a positive bag's longest row
    bulk_novelty: Tensor  # its lowest decile
    prior_trust: Tensor  # in [0, 1)


def fit_queries(
    positive_bags: Sequence[CandidateBag],
    negative_bags: Sequence[CandidateBag],
    masks: Tensor,
    class_index: int,
    priors: ClassPriors,
    centering: float,
    settings: DefaultSettings,
) -> QueryFit:
    """Fit the query of `class_index` to each subset in `masks` (F, n), whose last row selects all bags.

    The columns of `masks` are `positive_bags` and then `negative_bags`. Each positive bag selects lesion
    tiles: the marked ones, or else those that marks and `priors` point to, or else those least like any
    negative tile. The query is their linear discriminant against the negative tiles, and selects again.
    """
    bags, count = [*positive_bags, *negative_bags], len(positive_bags)
    center = torch.stack([bag.mean for bag in negative_bags]).mean(0)
    origins = [center.lerp(bag.mean, centering) for bag in bags]
    rows = [bag.rows - origin for bag, origin in zip(bags, origins, strict=True)]
    tiles = pad_sequence(rows[:count], batch_first=True)
    is_tile = pad_sequence([block.new_ones(len(block)) for block in rows[:count]], batch_first=True).bool()
    samples = [block[: bag.sample_count] for block, bag in zip(rows[count:], negative_bags, strict=True)]
    discriminant = _Discriminant(samples, masks[:, count:], settings.lesion_ridge)

    def score_tiles(queries: Tensor) -> Tensor:
        return _standardize((tiles @ queries.T).permute(2, 0, 1), is_tile)

    novelty = _compute_novelty(tiles, rows[count:], masks[:, count:])
    # With few bags, novelty is uncertain: selection is softer, and leans on the distance from the negatives.
    bag_counts = masks[:, :count].sum(1, keepdim=True).to(center)
    sharpness = settings.selection_sharpness * (bag_counts[..., None] / 3).clamp_max(1)
    norms = tiles.norm(dim=2)
    distances = _standardize(norms[None], is_tile)
    scores = _standardize(_standardize(novelty, is_tile) + distances / bag_counts[..., None] ** 2, is_tile)
    prior_queries, trust = center.new_zeros(len(masks), len(center)), torch.zeros_like(bag_counts)
    if priors.has_tissue[class_index] or priors.has_text[class_index]:
        prior_queries = priors.text_directions[class_index].expand_as(prior_queries)
        if priors.has_tissue[class_index]:
            prior_queries = discriminant.solve(
                (priors.tissue_means[class_index] - center).expand_as(prior_queries)
            )
        prior_queries = discriminant.normalize(prior_queries)
        trust = _estimate_trust(
            torch.stack([(block @ prior_queries.T).amax(0) for block in rows], 1), masks, count
        )
        scores = _standardize(scores + 2 * trust[..., None] * score_tiles(prior_queries), is_tile)

    # A tile that is marked for another class is a hard negative.
    marks, weights = center.new_zeros(len(bags), len(center)), masks.to(center)
    for row, bag, origin in zip(marks, bags, origins, strict=True):
        for marked_class, mean in bag.marks.items():
            row += (mean - origin) * (1 if marked_class == class_index else -settings.negative_mark_weight)
    is_marked = center.new_tensor([class_index in bag.marks for bag in bags])
    if is_marked.any():
        has_marks = (weights @ is_marked > 0)[:, None, None]
        scores = score_tiles(discriminant.solve(weights @ marks)).where(has_marks, scores)

    selection_weights = (weights * (1 - is_marked))[:, :count, None]
    for _ in range(settings.lesion_iterations + 1):
        selection = (sharpness * scores).where(is_tile, -torch.inf).softmax(2)
        lesions = (selection_weights * selection).flatten(1) @ tiles.flatten(0, 1) + weights @ marks
        queries = bag_counts * discriminant.normalize(discriminant.solve(lesions))
        queries = discriminant.normalize(queries + settings.lesion_prior_bags * trust * prior_queries)
        scores = score_tiles(queries).where(bag_counts[..., None] > 1, scores)  # one bag would confirm itself
    bulk = novelty[-1].where(is_tile & (novelty[-1] > 0), torch.nan).nanquantile(0.1, 1).nan_to_num(0)
    offsets = (1 - centering) * queries @ center
    return QueryFit(
        queries, offsets, novelty[-1].amax(1).mean(), norms.amax(1).mean(), bulk.mean(), trust[-1, 0]
    )


class _Discriminant:
    """The regularized covariance of the negative bags' `samples`, for each subset in `masks` (F, n)."""

    def __init__(self, samples: Sequence[Tensor], masks: Tensor, ridge: float) -> None:
        blocks = [sample[: ROW_BUDGET // len(samples)] for sample in samples]
        blocks = [block / len(block) ** 0.5 for block in blocks]

        def compute_scatter(mask: Tensor) -> Tensor:
            rows = torch.cat([blocks[0][:0], *(blocks[index] for index in mask.nonzero()[:, 0].tolist())])
            return rows.T @ rows

        # The held-out sets are disjoint, so subtracting them costs one pass over the rows for all masks.
        covariances = compute_scatter(masks[-1]) - torch.stack([compute_scatter(~mask) for mask in masks])
        variances = covariances.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-30)
        covariances /= variances[:, None, None]
        covariances.diagonal(dim1=1, dim2=2).add_(ridge)
        self.factors = torch.linalg.cholesky_ex(covariances).L
        self.deviations = (variances / masks.sum(1)).sqrt()[:, None]

    def solve(self, vectors: Tensor) -> Tensor:
        """Multiply the unit vector of each of `vectors` (F, d) by the inverse covariance of its subset."""
        columns = F.normalize(vectors, eps=1e-30)[..., None]
        columns = torch.linalg.solve_triangular(self.factors, columns, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(self.factors.mT, columns, upper=True)
        return solved[..., 0]

    def normalize(self, queries: Tensor) -> Tensor:
        """Scale each of `queries` (F, d) to unit variance under the covariance of its subset."""
        queries = F.normalize(queries, eps=1e-30)
        norms: Tensor = (queries[:, None] @ self.factors).norm(dim=2)
        return queries / (norms.clamp_min(1e-6) * self.deviations)


def _compute_novelty(tiles: Tensor, negative_rows: Sequence[Tensor], masks: Tensor) -> Tensor:
    """Return norm·(1 − the largest cosine to a negative tile) (F, n, R) for the longest `tiles`, else 0."""
    norms, indices = tiles.norm(dim=2).topk(
        min(max(MIN_NOVELTY_ROWS, ROW_BUDGET // len(tiles)), tiles.shape[1])
    )
    units = F.normalize(tiles.take_along_dim(indices[..., None], 1), dim=2, eps=1e-30)
    cosines = []
    for rows in negative_rows:
        # A negative bag's longest rows are what a false lesion would resemble.
        longest = rows.norm(dim=1).topk(min(len(rows), ROW_BUDGET // len(negative_rows))).indices
        cosines.append((units @ F.normalize(rows[longest], eps=1e-30).T).amax(2))
    nearest = torch.stack(cosines, 2).where(masks[:, None, None], -1).amax(3)
    novelty = tiles.new_zeros(len(masks), *tiles.shape[:2])
    return novelty.scatter_(2, indices.expand_as(nearest), norms * (1 - nearest))


def _standardize(scores: Tensor, mask: Tensor) -> Tensor:
    """Give each bag's `scores` (F, n, R) zero mean and unit variance over the tiles in `mask` (n, R)."""
    counts = mask.sum(1, keepdim=True)
    centered = (scores - (scores * mask).sum(2, keepdim=True) / counts) * mask
    return F.normalize(centered, dim=2, eps=1e-30) * counts.sqrt()


def _estimate_trust(peaks: Tensor, masks: Tensor, positive_count: int) -> Tensor:
    """Return how consistently (F, 1) a prior's `peaks` (F, n) are higher in the positive bags."""
    pairs = masks[:, :positive_count, None] & masks[:, None, positive_count:]
    gaps = (peaks[:, :positive_count, None] - peaks[:, None, positive_count:]).clamp(-1, 1)
    return ((gaps * pairs).sum((1, 2)) / (pairs.sum((1, 2)) + 1)).clamp_min(0)[:, None]
