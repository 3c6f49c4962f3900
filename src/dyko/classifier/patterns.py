"""Turn a pattern that a model discovered into marks."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from dyko.classifier.labels import validate_length
from dyko.core.errors import InputError
from dyko.knowledge.marks import Marks, validate_marks


def mark_pattern(
    patterns: Sequence[NDArray[np.int64] | None],
    number: int,
    name: str,
    annotations: Iterable[Marks | None] | None,
) -> list[Marks | None]:
    """Add a mark `name` to `annotations` on the tiles whose value in each bag's `patterns` is `number`."""
    count = len(patterns)
    earlier = validate_length([None] * count if annotations is None else annotations, count, "annotations")
    results: list[Marks | None] = []
    tile_count = 0
    for index, (numbers, marks) in enumerate(zip(patterns, earlier, strict=True)):
        if numbers is None:
            raise InputError("This model has no patterns, since its method retrieves no concepts.")
        updated = validate_marks(marks, len(numbers), f"bag {index}")
        mask = (numbers == number) & (numbers > 0)
        tile_count += int(mask.sum())
        mask[updated.get(name, [])] = True
        results.append(updated | validate_marks({name: mask}, len(numbers), f"bag {index}") or None)
    if not tile_count:
        raise InputError(
            f"No tile of these slides shows pattern {number}. Take the number from an explanation."
        )
    return results
