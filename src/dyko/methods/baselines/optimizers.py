"""The optimizer and the learning-rate schedule that several baselines were published with."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW

LOOKAHEAD_STEPS = 6


def compute_cosine_decay(progress: float, min_factor: float = 0.0) -> float:
    """Return a factor that decreases from 1 to `min_factor` as `progress` goes from 0 to 1."""
    return min_factor + (1 - min_factor) * (1 + math.cos(math.pi * progress)) / 2


class LookaheadRAdam(AdamW):
    """RAdam (Liu et al., 2020) inside Lookahead (Zhang et al., 2019) with k = 6 and α = 0.5.

    PyTorch's RAdam has no fused kernel. After its first steps, it equals Adam with a scaled learning rate.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, lr=lr, weight_decay=weight_decay, fused=True)
        self.slow_weights = [weight.detach().clone() for weight in self.param_groups[0]["params"]]
        self.step_count = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr, (beta1, beta2) = group["lr"], group["betas"]
        self.step_count += 1
        rectification = _compute_rectification(self.step_count, beta2)
        group["lr"] = lr * rectification
        loss = super().step(closure)
        group["lr"] = lr
        if not rectification:  # SGD with momentum, while the variance estimate is intractable
            for weight, state in self.state.items():
                weight.sub_(state["exp_avg"], alpha=lr / (1 - beta1**self.step_count))
        if self.step_count % LOOKAHEAD_STEPS == 0:
            for weight, slow_weight in zip(group["params"], self.slow_weights, strict=True):
                weight.copy_(slow_weight.lerp_(weight, 0.5))
        return loss


def _compute_rectification(step: int, beta2: float) -> float:
    rho_max = 2 / (1 - beta2) - 1
    rho = rho_max - 2 * step * beta2**step / (1 - beta2**step)
    if rho <= 5:
        return 0.0
    return math.sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
