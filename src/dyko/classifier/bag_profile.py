"""What a fit and a prediction need to know about a bag, besides its tiles."""

import hashlib
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dyko.classifier.feature_scale import FeatureScale, measure_scale
from dyko.classifier.summary_cache import Tensors
from dyko.cohort.bag import Bag


@dataclass(frozen=True, eq=False)
class BagProfile:
    fingerprints: frozenset[str]
    feature_fingerprint: str  # of the features alone, so it is the same for a file and for its array
    signature: NDArray[np.float32]  # identifies near-duplicates
    scale: FeatureScale

    @classmethod
    def from_bag(cls, bag: Bag) -> BagProfile:
        feature_fingerprint = min(bag.fingerprints - {bag.slide_fingerprint})
        return cls(bag.fingerprints, feature_fingerprint, bag.signature, measure_scale(bag.features))

    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        """Return the JSON fields and the tensors of a cache entry."""
        fields = {
            "fingerprints": sorted(self.fingerprints),
            "feature_fingerprint": self.feature_fingerprint,
            "scale": astuple(self.scale),
        }
        return fields, {"signature": torch.from_numpy(self.signature)}

    @classmethod
    def deserialize(cls, fields: dict[str, Any], tensors: Tensors) -> BagProfile:
        """Invert `serialize`."""
        return cls(
            frozenset(fields["fingerprints"]),
            fields["feature_fingerprint"],
            tensors["signature"].numpy().copy(),
            FeatureScale(*fields["scale"]),
        )


def compute_content_digest(array: NDArray[Any]) -> str:
    """Return a digest of the shape and of every value of `array`, in their order."""
    return f"{array.shape} {hashlib.sha256(np.ascontiguousarray(array)).hexdigest()}"
