import pytest
import torch

from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge
from tests.encoders.tiny import save_clip

DESCRIPTIONS = ("tumor cells", "normal tissue", "stripes with dots")
PHRASES = tuple(
    f"{word} {noun}" for word in ("tumor", "normal", "stripes") for noun in ("cells", "texture", "dots")
)


@pytest.fixture(autouse=True)
def _seed_global_generator():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def knowledge(tmp_path_factory):
    """Three class descriptions and a bank of phrases, with a tiny real text tower."""
    directory = save_clip(tmp_path_factory.mktemp("clip"), context_length=77)
    tower = load_text_tower(resolve_encoder(str(directory)), torch.device("cpu"))
    bank = ConceptBank(tower.encode_texts(PHRASES), "text", names=PHRASES)
    return Knowledge(DESCRIPTIONS, bank=bank, tower=tower, aligned=True)
