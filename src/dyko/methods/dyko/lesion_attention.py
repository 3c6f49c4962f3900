"""Class queries that attend to the few tiles of a lesion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dyko.methods.dyko.settings import DefaultSettings
from dyko.methods.dyko.streams import LogitTerm


class LesionAttention(nn.Module):
    """logit_c = limit_c·tanh(slope_c·(the attended mean of (x_i − centering·x̄)·query_c − threshold_c))."""

    queries: Tensor  # (C, d)
    centering: Tensor  # the fraction of the bag mean that is subtracted from each tile
    max_offsets: Tensor  # (C,) limits centering, which would cancel a lesion that fills the slide
    uses_cosines: Tensor  # whether tiles are scaled to unit norm, since no training bag gave their scale
    gates: Tensor  # (C,) in [0, 1]: the probability that a few tiles determine the class
    limits: Tensor  # (C,) a logit rests on a few tiles, so its size is bounded
    slopes: Tensor  # (C,)
    thresholds: Tensor  # (C,)
    negative_means: Tensor  # (C,) the mean score of the other classes' bags, at which the evidence is zero

    def __init__(self, feature_dim: int, class_count: int, settings: DefaultSettings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("queries", torch.zeros(class_count, feature_dim))
        self.register_buffer("centering", torch.zeros(()))
        self.register_buffer("uses_cosines", torch.tensor(False))
        for name in ("max_offsets", "gates", "limits", "slopes", "thresholds", "negative_means"):
            self.register_buffer(name, torch.zeros(class_count))

    def forward(self, features: Tensor, bag_mean: Tensor) -> LogitTerm:
        scores = self.queries @ features.T
        if self.uses_cosines:
            scores = scores / features.norm(dim=1).clamp_min(1e-30)
        bag_offsets = (self.centering * (self.queries @ bag_mean)).minimum(self.max_offsets)
        scores = scores - (bag_offsets + self.negative_means)[:, None]
        attention = (self.settings.attention_sharpness * scores).softmax(1)
        pooled = (attention * scores).sum(1)
        logits = self.compute_logits(self.negative_means + pooled) - self.compute_bias()

        def compute_evidence() -> Tensor:
            positive = _distribute_pooled_score(attention, scores.relu())
            negative = _distribute_pooled_score(attention, (-scores).relu())
            return (positive - negative).T * torch.where(pooled != 0, logits / pooled, 0)

        return LogitTerm(logits, compute_evidence, (self.gates / self.gates.sum() @ attention)[None])

    def compute_bias(self) -> Tensor:
        """Return the logits (C,) of a bag without evidence."""
        return self.compute_logits(self.negative_means)

    def compute_logits(self, pooled_scores: Tensor) -> Tensor:
        """Map `pooled_scores` (..., C) to logits."""
        return self.limits * torch.tanh(self.slopes * (pooled_scores - self.thresholds))

    def set_zero_shot_queries(self, directions: Tensor) -> None:
        """Attend along `directions` (C, d), whose products with unit tiles are differences of cosines."""
        self.queries = directions / self.settings.zero_shot_temperature
        self.uses_cosines.fill_(True)
        self.gates.fill_(1)
        self.limits.fill_(self.settings.max_lesion_logit)
        # The largest possible score reaches tanh(2), so that no two bags tie by saturation.
        self.slopes.copy_((2 / self.queries.norm(dim=1).max().clamp_min(1e-6)).clamp_max(1))


def _distribute_pooled_score(attention: Tensor, scores: Tensor) -> Tensor:
    """Split the pooled `scores` over the tiles in proportion, since `attention` marks few of a lesion."""
    return (attention * scores).sum(1, keepdim=True) * F.normalize(scores, p=1, eps=1e-30)
