"""One slide's part of the search index, and its cache.

A shard is stored under the digest of its content. A small file, named after the feature file's path and
stamp, holds that digest, so an unchanged file is not read again.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dyko.classifier.summary_cache import read_file_stamp
from dyko.cohort.features import read_bag
from dyko.cohort.metadata import Origin
from dyko.core.files import atomic_write, get_cache_directory
from dyko.embedding.cache import compute_digest
from dyko.encoders.text import project_to_text_space

SHARD_VERSION = 1
BLOCK_ROW_COUNT = 4096


@dataclass(frozen=True, eq=False)
class TileShard:
    codes: Tensor  # (N, d) int8
    squares: Tensor  # (N, 3) x, y and side in level-0 pixels, or (0, 3) if they are unknown
    origin: Origin

    def get_square(self, index: int) -> tuple[float | None, float | None, float | None]:
        """Return x, y and the side of tile `index`."""
        x, y, side = self.squares[index].tolist() if len(self.squares) else (None, None, None)
        return x, y, side


def quantize_rows(rows: Tensor) -> Tensor:
    """Scale each of `rows` (n, d) to the range of int8, which leaves its cosines unchanged, and round it."""
    return (rows / rows.abs().amax(1, keepdim=True).clamp_min(1e-30) * 127).round().to(torch.int8)


def load_shard(path: Path, projection: Tensor | None) -> TileShard:
    """Return the shard of the feature file `path`, mapped by `projection`. Build and cache it if needed."""
    directory = get_cache_directory() / "search" / f"v{SHARD_VERSION}"
    stamp = read_file_stamp(path)
    file_key = f"{str(path.resolve())!a} {stamp}".encode()
    projection_key = b"" if projection is None else projection.cpu().numpy().tobytes()
    link_path = directory / "files" / compute_digest(file_key + projection_key)
    with suppress(OSError, SafetensorError, ValueError):
        return _read_shard(directory / link_path.read_text())

    shard = _build_shard(path, projection)
    content = save(
        {"codes": shard.codes, "squares": shard.squares}, {"origin": shard.origin.model_dump_json()}
    )
    name = f"{compute_digest(content)}.safetensors"
    try:
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
        if stamp:
            with atomic_write(link_path) as temporary_path:
                temporary_path.write_text(name)
    except OSError:  # a read-only or full cache only costs memory
        return shard
    return _read_shard(directory / name)


def _build_shard(path: Path, projection: Tensor | None) -> TileShard:
    bag = read_bag(path)
    blocks = torch.from_numpy(bag.features).split(BLOCK_ROW_COUNT)
    codes = [
        quantize_rows(block if projection is None else project_to_text_space(block, projection))
        for block in blocks
    ]
    squares = torch.zeros(0, 3, dtype=torch.float64)
    if geometry := bag.get_pixel_geometry():
        corners, side = geometry
        squares = torch.nn.functional.pad(torch.tensor(corners), (0, 1), value=side)
    return TileShard(torch.cat(codes), squares.contiguous(), bag.origin)


def _read_shard(path: Path) -> TileShard:
    with safe_open(path, "pt") as file:  # the tensors are memory-mapped, and hold no file descriptor
        origin = Origin.model_validate_json(file.metadata()["origin"])
        return TileShard(file.get_tensor("codes"), file.get_tensor("squares"), origin)
