"""Synthetic textures, and a tiny CLIP that learns their names from captions."""

import numpy as np
import torch
import torch.nn.functional as F

from dyko.encoders.spec import CLIP_PREPROCESSING
from tests.encoders.tiny import make_clip, save_clip

TILE_PX = 16
PATTERNS = {
    "stripes": lambda x, y: np.sin(y),
    "columns": lambda x, y: np.sin(x),
    "checks": lambda x, y: np.sign(np.sin(x) * np.sin(y)),
    "dots": lambda x, y: 2.0 * (np.sin(x / 2) + np.sin(y / 2) > 1.2) - 1,
    "slants": lambda x, y: np.sin((x + y) / 2),
    "haze": lambda x, y: 0 * x,
}
TEXTURE_NAMES = list(PATTERNS)
FILLER_WORDS = "a an of with image tissue showing histopathology many some clear faint h & e ."


def draw_textures(names, rng):
    """Return a uint8 tile (TILE_PX, TILE_PX, 3) for each of `names`, with a random shift, tint and noise."""
    y, x = np.mgrid[:TILE_PX, :TILE_PX] * np.pi / 2
    shapes = np.stack(
        [PATTERNS[name](x + rng.uniform(-0.5, 0.5), y + rng.uniform(-0.5, 0.5)) for name in names]
    )
    tints = rng.uniform(100, 160, (len(names), 1, 1, 3))
    tiles = tints + 60 * shapes[..., None] + rng.normal(0, 12, (*shapes.shape, 3))
    return torch.from_numpy(tiles.clip(0, 255).astype(np.uint8))


def make_caption(name, rng):
    before, after = (rng.choice(FILLER_WORDS.split(), rng.integers(limit)) for limit in (8, 18))
    return " ".join([*before, name, *after])


def train_clip(directory, step_count=200):
    rng = np.random.default_rng(0)
    model, tokenizer = make_clip(" ".join([*TEXTURE_NAMES, FILLER_WORDS]), tile_px=TILE_PX, context_length=77)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    mean, std = torch.tensor([CLIP_PREPROCESSING.mean, CLIP_PREPROCESSING.std])
    for _ in range(step_count):
        names = TEXTURE_NAMES * 3
        pixels = ((draw_textures(names, rng) / 255 - mean) / std).permute(0, 3, 1, 2)
        text = tokenizer(
            [make_caption(name, rng) for name in TEXTURE_NAMES], padding=True, return_tensors="pt"
        )
        logits = model(pixel_values=pixels, **text).logits_per_image
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.arange(len(TEXTURE_NAMES)).repeat(3)).backward()
        optimizer.step()
    return save_clip(directory, model, tokenizer)
