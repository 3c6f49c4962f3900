"""Find the tiles that make a slide unfamiliar."""

import numpy as np
from numpy.typing import NDArray

from dyko.classifier.model_file import ModelState
from dyko.classifier.prediction import prepare_bag
from dyko.cohort.bag import Bag


def compute_ood_contributions(state: ModelState, bag: Bag) -> NDArray[np.float64]:
    """Return the terms (N,) of the tiles of `bag` that sum to the exponential of its OOD score.

    That is the product of the mean tile's offset from the training center with its residual outside the
    training span. For a fixed residual, it is linear in the tiles. An ignored tile's term is 0.
    """
    filtered, center, basis = prepare_bag(state, bag), state.ood.center, state.ood.basis
    features = filtered.tiles.features
    offset = filtered.tiles.mean.to(center) - center
    residual = offset - (basis @ offset) @ basis
    terms = ((features @ residual.to(features)).to(center) - center @ residual) / len(features)
    contributions = np.zeros(len(bag.features))
    contributions[slice(None) if filtered.ignored is None else ~filtered.ignored.numpy()] = terms.numpy()
    return contributions
