"""The built-in vocabulary: the default concepts of an encoder with a text tower."""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch

from dyko.core.errors import InputError
from dyko.core.files import get_cache_directory
from dyko.core.progress import logger
from dyko.encoders.spec import EncoderSpec
from dyko.encoders.text import TextTower
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.names import create_keyword_matcher, normalize_name
from dyko.knowledge.phrases import PROMPT_TEMPLATES, build_phrase_bank, embed_phrases, select_concepts
from dyko.knowledge.tasks import Task

VOCABULARY_SOURCE = "built-in vocabulary (model-written)"
ANY_ORGAN = "any organ"
VERIFIED_TERM_COUNT = 4


def read_vocabulary() -> dict[str, str]:
    """Return the organ heading of each term."""
    organs, heading = {}, ANY_ORGAN
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif line and not line.startswith("#"):
            organs[line] = heading
    return organs


def build_vocabulary_bank(task: Task, tower: TextTower, spec: EncoderSpec) -> ConceptBank:
    """Build a bank of the terms that apply to any organ, match a keyword of `task`, or are in a `like`."""
    organs, matches_keyword = read_vocabulary(), create_keyword_matcher(task.keywords)
    like_names = {normalize_name(name) for entry in task.classes.values() for name in entry.like}
    matched_terms = {term for term, organ in organs.items() if matches_keyword(f"{term}; {organ}")}
    if not matched_terms:
        logger.warning("No keyword of the task is in the built-in vocabulary, so all of it is used.")
        matched_terms = set(organs)
    bank = _load_or_embed_terms(list(organs), tower, spec)
    indices = [
        index
        for index, term in enumerate(bank.names or ())
        if organs[term] == ANY_ORGAN or term in matched_terms or normalize_name(term) in like_names
    ]
    return select_concepts(bank, indices)


def _load_or_embed_terms(terms: list[str], tower: TextTower, spec: EncoderSpec) -> ConceptBank:
    # Only built-in strings, tuples and lists enter the key, so no rename changes it.
    cache_key = hashlib.sha256(repr((spec.text_space, PROMPT_TEMPLATES, terms)).encode()).hexdigest()[:24]
    cache_path = get_cache_directory() / "vocabulary" / f"{cache_key}.dyko"
    with suppress(InputError):
        if _is_embedded_by(cached_bank := ConceptBank.load(cache_path), tower):
            return cached_bank
    logger.info("Embedding the built-in vocabulary. This is done once for each encoder.")
    bank = build_phrase_bank(terms, tower, spec, VOCABULARY_SOURCE)
    with suppress(InputError, OSError):  # an unwritable cache costs only time
        bank.save(cache_path, overwrite=True)
    return bank


def _is_embedded_by(bank: ConceptBank, tower: TextTower) -> bool:
    """Embed the first terms of `bank` with `tower` and compare, since weights can change under one name."""
    cached = bank.vectors[:VERIFIED_TERM_COUNT]
    expected = embed_phrases((bank.names or ())[:VERIFIED_TERM_COUNT], tower)
    return cached.shape == expected.shape and bool(torch.linalg.vecdot(cached, expected).min() > 0.999)
