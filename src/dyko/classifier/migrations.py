"""Upgrades of the model file, one function for each format version. They refer to stored keys only."""

import torch

from dyko.core.container import Migration, RawHeader, Tensors

VERSION_1_DEFAULT_METHODS = (
    "dyko",
    "dyko-no-sc",
    "dyko-no-dsca",
    "dyko-no-waki",
    "dyko-no-contrast",
    "dyko-linear",
)


def migrate_version_1(header: RawHeader, tensors: Tensors) -> tuple[RawHeader, Tensors]:
    """Express the default method of version 1 in the settings and tensors of version 2, with equal logits."""
    if header["method"] not in VERSION_1_DEFAULT_METHODS:
        return header, tensors
    settings = {"tile_attention": True, "contrast_offset": 0, "attention_sharpness": 2, "key_gain": 10}
    tensors = dict(tensors)
    prior, directions = tensors.pop("method.likeness"), tensors["method.readout.directions"].clone()
    if header["sizes"]["aligned"]:
        texts = tensors["method.prompts.vectors"]
        centered = texts - texts.mean(0)
        prior = prior + centered / (centered.norm() + 1e-6 * texts.norm() + 1e-30)
    directions[0] += tensors.pop("method.readout.prior_weight") * prior
    slopes, max_logit = tensors["method.focus.slopes"], 3.0
    tensors |= {
        "method.readout.directions": directions,
        "method.readout.mean_reference": torch.zeros(directions.shape[2]),
        "method.focus.centering": torch.ones(()),
        "method.focus.max_offsets": torch.full_like(slopes, torch.finfo(slopes.dtype).max),
        "method.focus.uses_cosines": torch.tensor(False),
        "method.focus.limits": torch.full_like(slopes, max_logit),
        "method.focus.slopes": slopes / max_logit,
    }
    return {**header, "settings": header["settings"] | settings}, tensors


MODEL_MIGRATIONS: tuple[Migration, ...] = (migrate_version_1,)
