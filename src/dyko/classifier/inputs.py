"""The bags that the estimator receives: handles that read and summarize a bag as rarely as possible."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dyko.classifier.bag_profile import BagProfile, compute_content_digest
from dyko.classifier.feature_scale import FeatureScale
from dyko.classifier.summary_cache import StoredTileFeatures, SummaryCache, read_file_stamp
from dyko.cohort.bag import Bag
from dyko.cohort.features import as_bag, read_bag
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.progress import track_progress
from dyko.embedding.provenance import resolve_space
from dyko.encoders.text import project_to_text_space
from dyko.knowledge.detectors import TileDetectors
from dyko.methods.tile_features import TileFeatures

type BagLike = Bag | StrPath | Tensor | ArrayLike

MAX_RESIDENT_BYTES = 2 * 2**30
MAX_UNCACHED_TILE_COUNT = 512  # the summary of a smaller bag is nearly as large as the bag
DEFAULT_PROTOTYPE_COUNT = 10
CPU = torch.device("cpu")


class CachedBag:
    """A bag with its profile and summaries, which fits and predictions can share.

    The profile and the summaries of a large feature file are cached on disk, and tiles are read on demand.

    Args:
        source: A feature file, an array or tensor (tiles, feature_dim), or a `Bag`.
        device: The device of the tensors that `get_tiles` returns.
        max_resident_bytes: A file with more bytes of features is read again on each use of its tiles.
    """

    def __init__(
        self, source: BagLike, device: torch.device = CPU, max_resident_bytes: float = torch.inf
    ) -> None:
        self._device = device
        self._is_retaining = False
        self._bag: Bag | None = None
        self._path: Path | None = None
        self._cache: SummaryCache | None = None
        self._stamp: str | None = None
        self._digest: str | None = None
        self._views: dict[bool, tuple[str, TileFeatures]] = {}  # the plain view, and the last other one
        self._last_mask: tuple[TileDetectors, Tensor] | None = None
        if isinstance(source, str | os.PathLike):
            self.name, self._path = str(source), Path(source).expanduser().absolute()
            self._open_file(source, self._path)
        else:
            self.name = self._set_bag(as_bag(source)).slide_id
        byte_count = 4 * self.tile_count * self.feature_dim
        self.resident_bytes = byte_count if byte_count <= max_resident_bytes else 0
        if self._path and self._bag and not self.resident_bytes:
            self._digest = self._digest or compute_content_digest(self._bag.features)
            _ = self.profile
            self.get_tiles(None)  # summarizes the tiles, and releases them

    @cached_property
    def profile(self) -> BagProfile:
        return BagProfile.from_bag(self.read_bag())

    @property
    def fingerprints(self) -> frozenset[str]:
        return self.profile.fingerprints

    @property
    def signature(self) -> NDArray[np.float32]:
        return self.profile.signature

    @property
    def scale(self) -> FeatureScale:
        return self.profile.scale

    def read_bag(self) -> Bag:
        """Return the whole bag, and read its file unless it is in memory."""
        if (bag := self._bag) is not None:
            return bag
        assert self._path is not None
        bag = read_bag(self._path)
        is_unchanged = self._stamp is not None and read_file_stamp(self._path) == self._stamp
        if not is_unchanged and compute_content_digest(bag.features) != self._digest:
            raise InputError(f"{self.name} has changed since it was first read. Run this again.")
        if self.resident_bytes or self._is_retaining:
            self._bag = bag
        return bag

    def get_tiles(self, projection: Tensor | None, ignored: Tensor | None = None) -> TileFeatures:
        """Return the features on the device, mapped by any `projection`, without the `ignored` (N,) tiles."""
        if ignored is not None and not ignored.any():
            ignored = None
        key = "" if projection is None else _compute_projection_digest(projection)
        key += "" if ignored is None else compute_content_digest(ignored.numpy())
        view = self._views.get(bool(key))
        if view is None or view[0] != key:
            view = self._views[bool(key)] = key, self._create_view(key, projection, ignored)
        return view[1]

    def detect_tiles(self, detectors: TileDetectors) -> Tensor:
        """Return the mask (N,) of the tiles that any of `detectors` finds."""
        if (last := self._last_mask) and last[0] is detectors:
            return last[1]

        def compute_mask() -> dict[str, Tensor]:
            return {"mask": (detectors.compute_logits(torch.from_numpy(self.read_bag().features)) > 0).any(1)}

        if self._cache is None:
            mask = compute_mask()["mask"]
        else:
            key = f"{self._digest} {detectors.digest}"
            mask = self._cache.read_or_compute("mask", key, compute_mask)["mask"].clone()
        self._last_mask = detectors, mask
        return mask

    @contextmanager
    def retain_tiles(self) -> Iterator[None]:
        """Read the file at most once inside the context, even if the bag is not resident."""
        was_retaining, self._is_retaining = self._is_retaining, True
        try:
            yield
        finally:
            self._is_retaining = was_retaining
            if self._path and not self.resident_bytes and not was_retaining:
                self._bag = None

    def _set_bag(self, bag: Bag) -> Bag:
        self._bag, self.origin = bag, bag.origin
        self.tile_count: int = len(bag.features)
        self.feature_dim: int = bag.features.shape[1]
        return bag

    def _open_file(self, source: StrPath, path: Path) -> None:
        """Take the profile from the cache if the file's stamp matches, or else read the file."""
        summary_cache, self._stamp = SummaryCache(path), read_file_stamp(path)
        if self._stamp and (entry := summary_cache.read("profile", self._stamp)):
            fields = entry[0]
            self.origin = Origin.model_validate(fields["origin"])
            self.tile_count, self.feature_dim = fields["shape"]
            self._cache, self._digest = summary_cache, fields["digest"]
            self.profile = BagProfile.deserialize(*entry)
            return
        bag = self._set_bag(read_bag(source))
        if self.tile_count > MAX_UNCACHED_TILE_COUNT:
            self._cache, self._digest = summary_cache, compute_content_digest(bag.features)
            if self._stamp:
                fields, tensors = self.profile.serialize()
                origin = self.origin.model_dump(mode="json")
                fields |= {"origin": origin, "shape": bag.features.shape, "digest": self._digest}
                summary_cache.write("profile", self._stamp, tensors, fields)

    def _create_view(self, key: str, projection: Tensor | None, ignored: Tensor | None) -> TileFeatures:
        load: Callable[[], Tensor] = partial(self._load_features, projection, ignored)
        if self._cache is None and self.resident_bytes:
            return _TileView(load())
        source = cache(load) if self.resident_bytes else load
        tiles: TileFeatures
        if self._cache is None:
            tiles = _TileView(source)
        else:
            prefix = ("" if projection is None else "projected-") + ("" if ignored is None else "filtered-")
            tile_count = self.tile_count - (0 if ignored is None else int(ignored.sum()))
            tiles = StoredTileFeatures(
                source, tile_count, self._cache, prefix, f"{self._digest} {key}", self._device
            )
        if self._path and not self.resident_bytes:
            with self.retain_tiles():
                _ = tiles.mean, tiles.get_summary(DEFAULT_PROTOTYPE_COUNT)
        return tiles

    def _load_features(self, projection: Tensor | None, ignored: Tensor | None) -> Tensor:
        features = torch.from_numpy(self.read_bag().features)
        features = (features if ignored is None else features[~ignored]).to(self._device)
        return features if projection is None else project_to_text_space(features, projection)


class _TileView(TileFeatures):
    @cached_property
    def mean(self) -> Tensor:
        """The mean (d,) of the tiles. That of a partition would make results depend on earlier calls."""
        return self.features.mean(0)


@lru_cache(maxsize=4)  # tensors hash by identity
def _compute_projection_digest(projection: Tensor) -> str:
    return compute_content_digest(projection.numpy(force=True))


def require_many_bags(
    bags: Iterable[BagLike | CachedBag], parameter: str = "bags"
) -> Iterable[BagLike | CachedBag]:
    """Return `bags`, the argument named `parameter`, and refuse a single bag."""
    if isinstance(bags, str | os.PathLike | Bag | CachedBag) or getattr(bags, "ndim", None) == 2:
        raise InputError(f"`{parameter}` must be a list of bags. For a single bag, pass [bag].")
    return bags


def validate_bags(bags: Iterable[BagLike | CachedBag], parameter: str = "bags") -> list[BagLike | CachedBag]:
    """Return `bags`, the argument named `parameter`, as a list."""
    return list(require_many_bags(bags, parameter))


def cache_bags(sources: Sequence[BagLike | CachedBag], device: torch.device) -> list[CachedBag]:
    """Read `sources`, and keep the features of up to `MAX_RESIDENT_BYTES` of them on `device`."""
    bags, available_bytes = [], MAX_RESIDENT_BYTES
    for source in track_progress(sources, "Reading bags", len(sources)):
        bags.append(source if isinstance(source, CachedBag) else CachedBag(source, device, available_bytes))
        available_bytes -= bags[-1].resident_bytes
    return bags


def merge_bag_origins(bags: Iterable[CachedBag], encoder: StrPath | None) -> Origin:
    """Merge the origins of `bags`, and refuse a mismatch. `encoder` applies to the bags that name none."""
    encoder = None if encoder is None else os.fspath(encoder)
    first, *others = bags
    origin = resolve_space(first.origin, encoder)
    for bag in others:
        if bag.feature_dim != first.feature_dim:
            raise InputError(
                f"{bag.name} has feature dimension {bag.feature_dim}, but {first.name} has "
                f"feature dimension {first.feature_dim}. Use one encoder for all slides."
            )
        if bag.origin != first.origin:
            origin = origin.merge(resolve_space(bag.origin, encoder), "the rest of the cohort", bag.name)
    return origin
