"""`dyko encoders`: fetch all that an encoder needs on a machine without network access."""

import torch

from dyko.encoders.loading import load_image_encoder, load_text_tower
from dyko.encoders.registry import resolve_encoder


def download_encoder(encoder: str, *, text: bool = True) -> str:
    """Download an encoder's files to the Hugging Face cache, and load them once to verify them.

    Args:
        encoder: A registered name or a hub id.
        text: Whether to include the text tower, if the encoder has one.

    Returns:
        The revision of the image encoder, as feature files record it.

    Raises:
        InputError: If a file cannot be downloaded or loaded.
    """
    spec, device = resolve_encoder(encoder), torch.device("cpu")
    revision = load_image_encoder(spec, device).revision
    if text and spec.text_space:
        load_text_tower(spec, device)
    return revision
