"""Access to an encoder's files, in a directory or on the hub."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dyko.core.errors import InputError

OPEN_CLIP_CONFIG_FILE = "open_clip_config.json"
OPEN_CLIP_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    *OPEN_CLIP_WEIGHT_FILES,
)
# The names in the TITAN repository and in the conchv1_5 repository.
CONCH_V1_5_WEIGHT_FILES = ("conch_v1_5_pytorch_model.bin", "pytorch_model_vision.bin")
CONCH_TOKENIZER_FILE = "conch_byte_level_bpe_uncased.json"
BUILTIN_COPY_HINT = "For a copy of a built-in encoder, set `encoder` to NAME=DIRECTORY, as in uni=DIRECTORY."
# A transformers configuration can reference custom classes, or a kernel in a hub repository.
REMOTE_CODE_PATTERN = re.compile(r'"auto_map":|_implementation\w*": (\{|"[^"]*/)')


@dataclass(frozen=True)
class Checkpoint:
    source: str | Path  # a hub id, or a directory

    def find_file(self, *names: str) -> Path | None:
        """Return the path of the first of `names` that exists, or None."""
        if isinstance(self.source, Path):
            return next((self.source / name for name in names if (self.source / name).is_file()), None)
        from dyko.encoders.hub import fetch_first_file

        return fetch_first_file(self.source, names)

    def require_file(self, *names: str) -> Path:
        """Return the path of the first of `names` that exists, or raise `InputError`."""
        if path := self.find_file(*names):
            return path
        raise InputError(f"{self.source} has no {' or '.join(names)}. Use a complete copy of the encoder.")

    def read_json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.require_file(name).read_bytes()))

    def read_processor_config(self) -> dict[str, Any]:
        """Return the configuration of the transformers image processor, which is empty if there is none."""
        if self.find_file("preprocessor_config.json"):
            return self.read_json("preprocessor_config.json")
        name = "processor_config.json"
        return dict(self.read_json(name).get("image_processor", {})) if self.find_file(name) else {}

    def require_tokenizer_directory(self) -> Path:
        """Return the directory of the tokenizer files. Without them, transformers builds an empty one."""
        path = self.require_file(
            "tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model"
        )
        for name in ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "config.json"):
            self.find_file(name)  # downloads the optional file into the same directory
        return path.parent

    def list_weight_files(self, names: Sequence[str] = WEIGHT_FILES) -> list[Path]:
        """Return the first of `names` that exists, or its shards if it is an index."""
        path = self.require_file(*names)
        if path.suffix != ".json":
            return [path]
        shards = sorted(set(self.read_json(path.name)["weight_map"].values()))
        return [self.require_file(Path(shard).name) for shard in shards]

    def reject_remote_code(self, config: dict[str, Any]) -> None:
        """Raise `InputError` if `config` would make transformers run code from a repository."""
        if REMOTE_CODE_PATTERN.search(json.dumps(config)):
            raise InputError(
                f"{self.source} requires remote code, which dyko never runs. {BUILTIN_COPY_HINT}"
            )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert to `InputError` the arbitrary exceptions that libraries raise for an invalid model."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise InputError(
                f"{self.source} cannot be loaded as an encoder ({type(error).__name__}: {cause}). "
                "Check that it is a complete image model."
            ) from error
