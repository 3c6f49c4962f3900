"""Which files of a built-in encoder are already on this machine. Nothing here uses the network."""

from collections.abc import Sequence
from typing import Literal

from huggingface_hub import try_to_load_from_cache

from dyko.core.files import get_cache_directory
from dyko.encoders.checkpoint import CONCH_TOKENIZER_FILE, CONCH_V1_5_WEIGHT_FILES, WEIGHT_FILES
from dyko.encoders.spec import EncoderSpec

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")


def get_download_state(spec: EncoderSpec) -> Literal["yes", "partly", "no"]:
    """Return whether the weights and the tokenizer of `spec` are all cached."""
    source, text_source = str(spec.source), spec.text_source or str(spec.source)
    image_files = CONCH_V1_5_WEIGHT_FILES if spec.family == "titan" else WEIGHT_FILES
    states = [_is_cached(source, image_files) or _is_cached(text_source, image_files)]
    if spec.text_space:
        states.append(_is_cached(text_source, WEIGHT_FILES))
    if spec.family == "conch":
        states.append((get_cache_directory() / CONCH_TOKENIZER_FILE).is_file())
    elif spec.text_space and spec.family != "open_clip":  # open_clip includes its tokenizer
        states.append(_is_cached(text_source, TOKENIZER_FILES))
    return "yes" if all(states) else "partly" if any(states) else "no"


def _is_cached(repo_id: str, names: Sequence[str]) -> bool:
    return any(isinstance(try_to_load_from_cache(repo_id, name), str) for name in names)
