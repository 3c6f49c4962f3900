"""Resolve the task, text tower and concept bank for some features, and check that their spaces match."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches

import torch

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger
from dyko.embedding.provenance import find_origin_encoder, load_encoder_path, resolve_space
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import HUB_ID_PATTERN, resolve_encoder
from dyko.encoders.spec import EncoderSpec
from dyko.encoders.text import TextTower
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.names import normalize_name
from dyko.knowledge.tasks import Task, load_task
from dyko.knowledge.vocabulary import build_vocabulary_bank

MAX_SUGGESTION_COUNT = 20


@dataclass(frozen=True, eq=False)
class Knowledge:
    """All that a method may use besides its training bags.

    Attributes:
        descriptions: A description of each class, in class order.
        like: For each class, the names of the concepts in `bank` that it resembles.
        bank: The concept bank.
        tower: The text tower of the features' encoder.
        aligned: Whether tiles and text lie in one space, so that their cosine is meaningful.
        task: The task, if one was given.
        spellings: For each class, its label and then the task's other names for it.
    """

    descriptions: tuple[str, ...] = ()
    like: tuple[tuple[str, ...], ...] = ()
    bank: ConceptBank | None = None
    tower: TextTower | None = None
    aligned: bool = False
    task: Task | None = None
    spellings: tuple[tuple[str, ...], ...] = ()


def resolve_knowledge(
    classes: Sequence[str],
    origin: Origin,
    feature_dim: int,
    *,
    encoder: str | None,
    task: Task | StrPath | None,
    concepts: ConceptBank | StrPath | None,
    use_text: bool,
    use_bank: bool,
    device: torch.device,
    marked_names: Collection[str] = (),
    tower: TextTower | None = None,
) -> Knowledge:
    """Load the knowledge that a method can use with some features.

    Args:
        classes: The class labels.
        origin: The origin of the features.
        feature_dim: The width of the features.
        encoder: The encoder that the user declares for the features.
        task: A task, a task file or a preset's name.
        concepts: A bank or a bank file. The default is the built-in vocabulary, if there is a text tower.
        use_text: Whether to load the encoder's text tower.
        use_bank: Whether the method uses a bank.
        device: The device of the text tower.
        marked_names: The names of marks, which `like` may use although they are not yet in the bank.
        tower: The text tower of the features' encoder, if it is already loaded.

    Returns:
        The knowledge, with per-class entries in the order of `classes`.
    """
    task_name = "The task" if task is None or isinstance(task, Task) else task
    task = task if isinstance(task, Task) else Task() if task is None else load_task(task)
    entries = task.resolve_labels(classes, task_name)
    origin = resolve_space(origin, encoder)
    if spec := _find_feature_encoder(origin, encoder, use_text):
        _check_feature_dim(feature_dim, spec.feature_dim, spec)
    bank = _load_compatible_bank(concepts, origin, spec) if use_bank and concepts is not None else None
    has_tower = use_text and spec is not None and spec.text_alignment
    tower = (tower or _load_tower(spec, feature_dim, device)) if spec and has_tower else None
    if use_text and tower is None and any(entry.description for entry in entries):
        reason = f"{spec.name} has no text tower" if spec else "name the features' encoder with `encoder`"
        logger.warning("The task's descriptions are not used: %s.", reason)
    given_names = (bank.names if bank else None) or ()
    if bank:
        _check_bank_dim(bank, spec, tower, feature_dim)
    elif use_bank and tower is not None and spec:
        bank = build_vocabulary_bank(task, tower, spec)
    has_text_bank = bank is not None and bank.kind != "examples"
    is_bank_unaligned = has_text_bank and spec is not None and not spec.aligned
    if is_bank_unaligned and spec and any(entry.like for entry in entries):
        raise InputError(
            f"{task_name} sets `like`, but {spec.name}'s tiles and text lie in different spaces. "
            "Remove `like`, or use a bank of example tissue."
        )
    spellings = tuple(map(task.list_label_spellings, classes))
    known_names = [*marked_names, *((bank.names if bank else None) or ())]
    like = tuple(
        _resolve_like_names(entry.like, known_names, task_name)
        or _find_class_concepts(names, () if is_bank_unaligned else given_names)
        if use_bank
        else ()
        for entry, names in zip(entries, spellings, strict=True)
    )
    return Knowledge(
        tuple(
            entry.description or name.replace("_", " ") for name, entry in zip(classes, entries, strict=True)
        ),
        like,
        bank,
        tower,
        aligned=(tower is not None or has_text_bank) and (spec is None or spec.aligned),
        task=None if task == Task() else task,
        spellings=spellings,
    )


def infer_feature_space(encoder: str | None, concepts: ConceptBank | StrPath | None) -> tuple[Origin, int]:
    """Return the origin and the width of features from `encoder`, or else from the encoder of `concepts`."""
    bank = concepts if concepts is None or isinstance(concepts, ConceptBank) else ConceptBank.load(concepts)
    if bank and bank.kind == "examples":
        return resolve_space(bank.origin, encoder), bank.vectors.shape[1]
    origin = resolve_space(Origin(encoder=bank.origin.encoder if bank else None), encoder)
    spec = _find_feature_encoder(origin, encoder, use_text=False)
    if feature_dim := (spec and spec.feature_dim) or (bank and bank.vectors.shape[1]):
        return origin, feature_dim
    raise InputError("The width of the features is unknown. Pass at least one bag, which needs no label.")


def _find_feature_encoder(origin: Origin, declared_encoder: str | None, use_text: bool) -> EncoderSpec | None:
    """Return `declared_encoder` or else the encoder of `origin`, or None if it is unknown or unavailable."""
    if declared_encoder:
        return resolve_encoder(declared_encoder)
    if use_text and (encoder_path := load_encoder_path(origin)):
        with suppress(InputError):  # the directory's content may have changed
            if (local_spec := resolve_encoder(encoder_path)).space == origin.space:
                return local_spec
    name, spec = origin.encoder or "", find_origin_encoder(origin)
    if spec is None and use_text and origin.repeatable and HUB_ID_PATTERN.fullmatch(name):
        with _wrap_tower_errors(name):
            return resolve_encoder(name)
    return spec


def _load_tower(spec: EncoderSpec, feature_dim: int, device: torch.device) -> TextTower:
    with _wrap_tower_errors(spec.name):
        tower = load_text_tower(spec, device)
    if spec.aligned:
        expected_dim = tower.embedding_dim if tower.projection is None else len(tower.projection)
        _check_feature_dim(feature_dim, expected_dim, spec)
    return tower


@contextmanager
def _wrap_tower_errors(encoder_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The text tower of {encoder_name} cannot be loaded. {error} "
            "To train without text, set `text=False`."
        ) from error


def _check_feature_dim(feature_dim: int, expected_dim: int | None, spec: EncoderSpec) -> None:
    if expected_dim not in (None, feature_dim):
        raise InputError(
            f"The features have width {feature_dim}, but {spec.name} produces {expected_dim}. "
            "Check `encoder`."
        )


def _load_compatible_bank(
    concepts: ConceptBank | StrPath, origin: Origin, spec: EncoderSpec | None
) -> ConceptBank:
    """Load `concepts`, and check its space against the features' `origin`. Equal width proves nothing."""
    if isinstance(concepts, ConceptBank):
        bank, bank_name = concepts, "The bank"
    else:
        bank, bank_name = ConceptBank.load(concepts), str(concepts)
    if bank.kind == "examples":
        origin.merge(bank.origin, "the input", bank_name)
    if bank.origin.space is None:
        _check_unknown_space(bank, bank_name, origin, spec)
    elif origin.space is None:
        raise InputError(
            f"{bank_name} was built with {bank.origin.encoder}, but the features do not name their encoder. "
            "If it produced them too, declare it with `encoder`."
        )
    elif bank.kind != "examples" and bank.origin.space != (spec.text_space if spec else origin.space):
        raise InputError(
            f"{bank_name} holds text embedded by {bank.origin.encoder}, in another space than that of these "
            f"{origin.encoder} features. Build the bank with the features' encoder: from text if it has a "
            "text tower, or else from example tissue."
        )
    return bank


def _check_unknown_space(bank: ConceptBank, bank_name: str, origin: Origin, spec: EncoderSpec | None) -> None:
    """Check whether `bank`, which records no space, can be used with features of `origin`."""
    if bank.kind != "examples" and spec and spec.text_alignment == "unaligned":
        return  # a learned projection accepts concepts from any space
    if bank.kind == "imported":
        raise InputError(
            f"{bank_name} does not record its encoder. DyKo's authors used TITAN: for CONCH v1.5 features, "
            "set `encoder` to titan. To record another encoder, first convert the file with dyko concepts, "
            "setting `corpus` and `encoder`."
        )
    if origin.space:
        raise InputError(
            f"{bank_name} does not record its encoder, and the features are from {origin.encoder}. "
            "If its vectors are too, build the bank again with `encoder`."
        )
    logger.info("%s and the features name no encoder, so they are assumed to share one space.", bank_name)


def _check_bank_dim(
    bank: ConceptBank, spec: EncoderSpec | None, tower: TextTower | None, feature_dim: int
) -> None:
    """Check that tiles of `feature_dim` can be compared with `bank`, through `tower` if there is one."""
    expected_dim = feature_dim
    if bank.kind != "examples" and tower is not None:
        expected_dim = tower.embedding_dim
    elif bank.kind != "examples" and spec and spec.text_space != spec.space:
        if not spec.aligned:
            return
        raise InputError(
            f"{spec.name} features need the text tower's projection to be compared with a text bank. "
            "Remove `text=False`, or use a bank of example tissue."
        )
    if bank.vectors.shape[1] != expected_dim:
        raise InputError(
            f"The bank has width {bank.vectors.shape[1]}, but these features require {expected_dim}: "
            "it is from another encoder. Build it with the features' encoder."
        )


def _find_class_concepts(class_spellings: Sequence[str], concept_names: Sequence[str]) -> tuple[str, ...]:
    """Return the `concept_names` that equal one of a class's `class_spellings`."""
    keys = set(map(normalize_name, class_spellings))
    return tuple(name for name in dict.fromkeys(concept_names) if normalize_name(name) in keys)


def _resolve_like_names(
    names: Sequence[str], known_names: Sequence[str], task_name: object
) -> tuple[str, ...]:
    """Return `names` as `known_names` spells them."""
    if not names:
        return ()
    if not known_names:
        raise InputError(
            f"{task_name} says that a class is like {names[0]!r}. Set `concepts` to a bank that has names."
        )
    spellings = {normalize_name(name): name for name in known_names}
    for name in names:
        if normalize_name(name) not in spellings:
            nearest = get_close_matches(normalize_name(name), spellings, MAX_SUGGESTION_COUNT, cutoff=0)
            choices = [spellings[key] for key in dict.fromkeys([*nearest, *spellings])]
            raise InputError(
                f"{task_name} says that a class is like {name!r}, which is not in the bank. "
                f"Choose from: {format_truncated_list(choices, MAX_SUGGESTION_COUNT)}."
            )
    return tuple(name if name in known_names else spellings[normalize_name(name)] for name in names)
