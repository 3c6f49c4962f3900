"""Detection of a column that identifies patients under an unknown name."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from dyko.cohort.slide_table import is_site_column
from dyko.cohort.values import is_missing

# Whole words of a column's name.
_ATTRIBUTE_WORD = re.compile(
    r"age|sex|gender|race|grad(e|ing)|group|stage|[cp]?(t|n|m|tnm)|score|gleason|isup|fold|split|(sub)?type"
    r"|label|class|diagnosis|icd.*|snomed|morphology|histology|organ|tissue|stain|status|project"
    r"|width|height|size|area|count|mpp|magnification|level|date|year|(day|month|year)s|time"
)
_IDENTIFIER_WORD = re.compile(
    r"u?u?id|identifier|key|barcode|pseudonym|accession|specimen|biopsy|mrn|(patient|subject|donor).*|case"
)

MIN_FILLED_FRACTION = 0.8
MIN_GROUP_COUNT = 6  # fewer unnamed groups look like the levels of a category
MAX_NAMED_GROUP_SIZE = 5  # on average, for values without digits: larger groups are diagnoses or places
MIN_LABEL_KAPPA = 0.4
MAX_CHANCE_PROBABILITY = 0.005


def resembles_patient_column(name: str, values: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether the `values` of the column `name` group slides with `labels` as patients would.

    Some slides must share a value. The evidence is then an identifier's name, values such as 'P07', or many
    groups within which the labels agree more often than by chance.
    """
    labels_by_value = defaultdict(list)
    for value, label in zip(values, labels, strict=True):
        if not is_missing(value):
            labels_by_value[value].append(label)
    group_count, slide_count = len(labels_by_value), sum(map(len, labels_by_value.values()))
    if not 1 < group_count < slide_count or slide_count < MIN_FILLED_FRACTION * len(values):
        return False
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())
    if any(map(_ATTRIBUTE_WORD.fullmatch, words)):
        return False
    is_site = is_site_column(name)
    if any(map(_IDENTIFIER_WORD.fullmatch, words)):
        # 'hospital_id' names a hospital or a patient, and only a patient has so few slides.
        return not is_site or (
            group_count >= MIN_GROUP_COUNT and slide_count <= MAX_NAMED_GROUP_SIZE * group_count
        )
    if is_site or any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in labels_by_value):
        return False
    are_codes = all(re.search(r"\d", value) for value in labels_by_value)
    if are_codes and all(re.fullmatch(r"[^\W\d].*\d\d.*|[Pp]\D*\d+", value) for value in labels_by_value):
        return True
    return (
        group_count >= max(MIN_GROUP_COUNT, len(set(labels)) + 1)
        and (are_codes or slide_count <= MAX_NAMED_GROUP_SIZE * group_count)
        and _do_labels_agree(list(labels_by_value.values()), labels)
    )


def _do_labels_agree(groups: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    """Return whether `labels` agree within `groups` both clearly and significantly more than by chance."""
    from scipy.special import bdtrc  # slow to import, and rarely needed

    trial_count = sum(len(group) - 1 for group in groups)
    agreed_count = sum((len(group) - 1) * _compute_agreement(group) for group in groups if len(group) > 1)
    chance = _compute_agreement(labels)
    return bool(
        agreed_count / trial_count - chance >= MIN_LABEL_KAPPA * (1 - chance)
        and bdtrc(round(agreed_count) - 1, trial_count, chance) < MAX_CHANCE_PROBABILITY
    )


def _compute_agreement(labels: Sequence[str]) -> float:
    """Return the fraction of the pairs of `labels` that are equal."""
    return sum(math.comb(count, 2) for count in Counter(labels).values()) / math.comb(len(labels), 2)
