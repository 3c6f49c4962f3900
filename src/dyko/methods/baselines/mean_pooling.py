"""Classifiers of the bag mean: a linear probe and SimpleShot."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.core.records import Record
from dyko.methods.base import FitContext, Method, ModelDims
from dyko.methods.tile_features import TileFeatures


class LinearProbe(Method[Record]):
    """Logistic regression (L2 penalty 1) on z = mean_i x_i, standardized over the training bags.

    logits = W (z − μ)/σ + b, with W (C, d).
    """

    stored_keys: ClassVar = {"mean": "mean", "scale": "scale", "weight": "weight", "bias": "bias"}

    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, dims: ModelDims, settings: Record) -> None:
        super().__init__(dims, settings)
        self.register_buffer("mean", torch.zeros(dims.feature_dim))
        self.register_buffer("scale", torch.ones(dims.feature_dim))
        self.register_buffer("weight", torch.zeros(dims.class_count, dims.feature_dim))
        self.register_buffer("bias", torch.zeros(dims.class_count))

    def fit(self, context: FitContext) -> None:
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        bag_means = _compute_bag_means(context.training.bags).cpu().double().numpy()
        scaler = StandardScaler().fit(bag_means)
        regression = LogisticRegression(alpha=1.0, max_iter=1000)
        regression.fit(scaler.transform(bag_means), context.training.labels)
        self.mean.copy_(torch.from_numpy(scaler.mean_))
        self.scale.copy_(torch.from_numpy(scaler.scale_))
        # Two classes give one row, the log-odds of the second; the first class's logit remains 0.
        row_count = len(regression.coef_)
        self.weight[-row_count:] = torch.from_numpy(regression.coef_)
        self.bias[-row_count:] = torch.from_numpy(regression.intercept_)

    def forward(self, tiles: TileFeatures) -> Tensor:
        return self.forward_batch([tiles])[0]

    def forward_batch(self, bags: Sequence[TileFeatures]) -> Tensor:
        return F.linear((_compute_bag_means(bags) - self.mean) / self.scale, self.weight, self.bias)


class SimpleShot(Method[Record]):
    """SimpleShot (Wang et al., 2019): the nearest class mean of centered, normalized bag means.

    u = (z − μ)/‖z − μ‖, with z = mean_i x_i and μ the mean z of the training bags.
    logit_c = −‖u − m_c‖², with m (C, d) each class's mean u.
    """

    stored_keys: ClassVar = {"mean": "mean", "prototypes": "class_means"}

    mean: Tensor
    class_means: Tensor

    def __init__(self, dims: ModelDims, settings: Record) -> None:
        super().__init__(dims, settings)
        self.register_buffer("mean", torch.zeros(dims.feature_dim))
        self.register_buffer("class_means", torch.zeros(dims.class_count, dims.feature_dim))

    def fit(self, context: FitContext) -> None:
        bag_means = _compute_bag_means(context.training.bags)
        labels = torch.tensor(context.training.labels, device=bag_means.device)
        class_masks = F.one_hot(labels, self.dims.class_count).T.to(bag_means)
        self.mean = bag_means.mean(0)
        self.class_means = F.normalize(class_masks, p=1) @ F.normalize(bag_means - self.mean)

    def forward(self, tiles: TileFeatures) -> Tensor:
        return self.forward_batch([tiles])[0]

    def forward_batch(self, bags: Sequence[TileFeatures]) -> Tensor:
        directions = F.normalize(_compute_bag_means(bags) - self.mean)
        return -(directions[:, None] - self.class_means).square().sum(2)


def _compute_bag_means(bags: Sequence[TileFeatures]) -> Tensor:
    return torch.stack([bag.mean for bag in bags])
