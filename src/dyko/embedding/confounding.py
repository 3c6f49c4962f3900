"""A check that the way in which a cohort was embedded does not reveal its labels."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError

# Each describes one setting that changes which tiles a bag has, and that a cohort may otherwise mix.
SETTING_DESCRIBERS: tuple[Callable[[Origin], str], ...] = (
    lambda origin: "inside drawn regions" if origin.area == "regions" else "on all their tissue",
    lambda origin: f"as samples of {origin.max_tiles} tiles" if origin.max_tiles else "with all their tiles",
    lambda origin: f"with version {origin.tiling_version} of tissue detection",
)


def require_unconfounded_extraction(origins: Sequence[Origin], labels: Sequence[Hashable]) -> None:
    """Raise `InputError` if one setting in `origins` separates two classes of `labels` completely."""
    for describe_setting in SETTING_DESCRIBERS:
        settings_by_label: dict[Hashable, set[str]] = defaultdict(set)
        for origin, label in zip(origins, labels, strict=True):
            if origin.repeatable:
                settings_by_label[label].add(describe_setting(origin))
        for (label, settings), (other_label, other_settings) in combinations(settings_by_label.items(), 2):
            if settings.isdisjoint(other_settings):
                raise InputError(
                    f"The slides of {label!r} were embedded {' or '.join(sorted(settings))}, and those of "
                    f"{other_label!r} {' or '.join(sorted(other_settings))}. A model would learn that "
                    "difference. Embed all classes in the same way. To mark lesions, use `annotations`."
                )
