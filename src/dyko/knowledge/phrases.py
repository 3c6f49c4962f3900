"""Build a concept bank from text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.cohort.metadata import Origin
from dyko.core.devices import select_device
from dyko.core.errors import InputError
from dyko.core.kmeans import fit_kmeans
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import EmbedOptions
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import DEFAULT_ENCODER, resolve_encoder
from dyko.encoders.spec import EncoderSpec
from dyko.encoders.text import TextTower
from dyko.knowledge.bank import ConceptBank, is_embedding_file
from dyko.knowledge.corpus import read_corpus

PROMPT_TEMPLATES = ("{}", "an H&E image of {}.", "histopathology showing {}.")
MAX_PHRASE_TOKENS = 48  # with a template, this fits the shortest context, CLIP's 77 tokens
BATCH_SIZE = 256


def build_corpus_bank(
    path: Path, keywords: Sequence[str], column: str | None, options: EmbedOptions, size: int
) -> ConceptBank:
    """Build a bank of at most `size` concepts from the corpus or the `.pt` embeddings at `path`."""
    device, spec = select_device(options.device), resolve_encoder(options.encoder or DEFAULT_ENCODER)
    if spec.text_alignment is None:
        raise InputError(
            f"{spec.name} has no text tower. Build its bank from `examples`, or use an encoder that has "
            f"one, such as {DEFAULT_ENCODER}."
        )
    if is_embedding_file(path):
        if options.encoder is None:
            raise InputError(f"Set `encoder` to the encoder that produced {path}. DyKo's authors used titan.")
        return reduce_bank(_import_embeddings(path, spec), size)
    tower = load_text_tower(spec, device)  # first, so that a gated model fails before the corpus is read
    phrases, source = read_corpus(path, keywords, column)
    logger.info("Embedding %s phrases with %s.", f"{len(phrases):,}", spec.name)
    return reduce_bank(build_phrase_bank(phrases, tower, spec, source), size)


def build_phrase_bank(
    phrases: Sequence[str], tower: TextTower, spec: EncoderSpec, source: str
) -> ConceptBank:
    """Build a bank with one concept for each of `phrases` that is within the token limit."""
    names = tuple(phrase for phrase in phrases if len(tower.embed_tokens(phrase)) <= MAX_PHRASE_TOKENS)
    if not names:
        raise InputError(f"Every phrase has more than {MAX_PHRASE_TOKENS} tokens. A concept is a few words.")
    if skipped_count := len(phrases) - len(names):
        logger.warning("Skipped %s phrases of more than %d tokens.", f"{skipped_count:,}", MAX_PHRASE_TOKENS)
    vectors = torch.empty(len(names), tower.embedding_dim)
    # Sorting by length reduces the padding in a batch.
    batches = torch.tensor([len(name) for name in names]).argsort(stable=True).split(BATCH_SIZE)
    for indices in track_progress(batches, "Embedding phrases", len(batches)):
        vectors[indices] = embed_phrases([names[index] for index in indices.tolist()], tower)
    origin = Origin(encoder=spec.name, space=spec.text_space)
    return ConceptBank(vectors, "text", origin, names, (source,) * len(names))


def embed_phrases(phrases: Sequence[str], tower: TextTower) -> Tensor:
    """Return the unit embeddings (n, d) of `phrases`, averaged over the prompt templates."""
    embeddings = [
        tower.encode_texts([template.format(phrase) for phrase in phrases]) for template in PROMPT_TEMPLATES
    ]
    return F.normalize(torch.stack(embeddings).sum(0), dim=1).cpu()


def reduce_bank(bank: ConceptBank, size: int) -> ConceptBank:
    """Cluster a text `bank` into `size` clusters, and keep the concept nearest to each center."""
    if len(bank.vectors) <= size:
        return bank
    centers, assignments = fit_kmeans(bank.vectors, size)
    # Among unit vectors, the nearest has the largest dot product with the center.
    order = torch.linalg.vecdot(bank.vectors, centers[assignments]).argsort(stable=True)
    # The dictionary keeps the last index of each cluster.
    nearest_indices = dict(zip(assignments[order].tolist(), order.tolist(), strict=True))
    return select_concepts(bank, sorted(nearest_indices.values()))


def select_concepts(bank: ConceptBank, indices: list[int]) -> ConceptBank:
    """Return the concepts of a text `bank` at `indices`."""
    names, sources = (texts and tuple(texts[i] for i in indices) for texts in (bank.names, bank.sources))
    return ConceptBank(bank.vectors[indices], bank.kind, bank.origin, names, sources)


def _import_embeddings(path: Path, spec: EncoderSpec) -> ConceptBank:
    bank = ConceptBank.load(path)
    if spec.feature_dim not in (None, embedding_dim := bank.vectors.shape[1]):
        raise InputError(
            f"{path} has width {embedding_dim}, but {spec.name} produces {spec.feature_dim}. Check `encoder`."
        )
    return replace(bank, origin=Origin(encoder=spec.name, space=spec.text_space))
