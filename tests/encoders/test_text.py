"""Every family of text tower: against its library, and with learned tokens."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from dyko.core.errors import InputError
from dyko.encoders import text
from dyko.encoders.loading import load_image_encoder, load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.encoders.spec import CLIP_PREPROCESSING
from tests.encoders import checkpoints
from tests.encoders.checkpoints import TEXT_CHECKPOINT_WRITERS, TEXTS, make_tiles
from tests.encoders.open_clips import OPEN_CLIP_CONFIGS, save_open_clip
from tests.encoders.test_images import assert_close, normalize_tiles
from tests.encoders.tiny import make_clip, save_clip

# The limit of each tower, excluding special tokens.
MAX_TOKEN_COUNTS = {"keep": 254, "titan": 125, "conch": 124, "conch-z": 125, "clip": 75} | dict.fromkeys(
    OPEN_CLIP_CONFIGS, 38
)


def load_tower(directory):
    return load_text_tower(resolve_encoder(str(directory)), "cpu")


@pytest.fixture(scope="module")
def open_clips(tmp_path_factory):
    directories = {kind: tmp_path_factory.mktemp(kind) for kind in OPEN_CLIP_CONFIGS}
    return {kind: (directory, *save_open_clip(kind, directory)) for kind, directory in directories.items()}


@pytest.fixture(scope="module")
def towers(tmp_path_factory, open_clips):
    towers = {kind: load_tower(directory) for kind, (directory, *_) in open_clips.items()}
    with pytest.MonkeyPatch.context() as monkeypatch:
        checkpoints.shrink_architectures(monkeypatch)
        for name in TEXT_CHECKPOINT_WRITERS:
            towers[name] = load_tower(
                f"{name}={checkpoints.save_builtin_checkpoint(name, tmp_path_factory.mktemp(name))}"
            )
    return towers | {"clip": load_tower(save_clip(tmp_path_factory.mktemp("clip"), context_length=77))}


def test_clip_tower_matches_transformers(towers):
    model, tokenizer = make_clip(context_length=77)
    texts = [*TEXTS, "", "H&E, 20×: naïve"]
    expected = model.get_text_features(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output
    assert_close(towers["clip"].encode_texts(texts), F.normalize(expected))
    assert towers["clip"].logit_scale == pytest.approx(model.logit_scale.exp().item())


def test_bert_tower_matches_transformers(towers, tmp_path):
    directory = checkpoints.save_builtin_checkpoint("keep", tmp_path)
    weights = load_file(directory / "model.safetensors")
    model = transformers.BertModel(transformers.BertConfig(**checkpoints.BERT_CONFIG)).eval()
    model.load_state_dict({key: weights[f"text.{key}"] for key in model.state_dict()})
    tokenizer = transformers.BertTokenizer.from_pretrained(directory)
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).pooler_output
    assert_close(towers["keep"].encode_texts(TEXTS), F.normalize(expected))


@pytest.mark.parametrize("kind", OPEN_CLIP_CONFIGS)
def test_open_clip_model_matches_open_clip(towers, open_clips, kind):
    directory, model, tokenizer = open_clips[kind]
    assert_close(towers[kind].encode_texts(TEXTS), model.encode_text(tokenizer(TEXTS), normalize=True))
    expected = model.encode_image(normalize_tiles(make_tiles(32), CLIP_PREPROCESSING), normalize=False)
    assert_close(load_image_encoder(resolve_encoder(str(directory)), "cpu")(make_tiles(32)), expected)


@pytest.mark.parametrize("name", MAX_TOKEN_COUNTS)
def test_word_embeddings_as_learned_tokens_reproduce_the_text_embedding(towers, name):
    tower, suffixes = towers[name], ["with normal dots", "and normal cells", "of the tumor"]
    learned_tokens = torch.stack([tower.embed_tokens(suffix) for suffix in suffixes])
    expected = tower.encode_texts(
        [f"{prefix} {suffix}" for prefix, suffix in zip(TEXTS, suffixes, strict=True)]
    )
    assert (learned_tokens.shape, expected.shape) == ((3, 3, tower.token_dim), (3, tower.embedding_dim))
    assert_close(tower.build_prompt_encoder(TEXTS, 3)(learned_tokens), expected)


@pytest.mark.parametrize("name", MAX_TOKEN_COUNTS)
def test_gradients_reach_only_the_learned_tokens_of_their_text(towers, name):
    tower = towers[name]
    initial_embeddings, encode_prompts = tower.encode_texts(TEXTS), tower.build_prompt_encoder(TEXTS, 16)
    learned_tokens = torch.nn.Parameter(0.02 * torch.randn(3, 16, tower.token_dim))
    optimizer = torch.optim.SGD([learned_tokens, *tower.parameters()], lr=0.1)
    for _ in range(2):
        encode_prompts(learned_tokens)[0, 0].backward()
        optimizer.step()
    assert (learned_tokens.grad[0].norm(dim=1) > 0).all()
    assert not learned_tokens.grad[1:].any()
    assert torch.equal(tower.encode_texts(TEXTS), initial_embeddings)


@pytest.mark.parametrize(("name", "max_token_count"), MAX_TOKEN_COUNTS.items())
def test_long_text_is_rejected_and_never_truncated(towers, name, max_token_count):
    tower, prefix = towers[name], "dots " * (max_token_count - 1)
    assert tower.fits_context(f"{prefix} cells")
    assert not torch.equal(*tower.encode_texts([f"{prefix} cells", f"{prefix} tumor"]))
    assert not tower.fits_context(f"{prefix} cells and")
    with pytest.raises(
        InputError, match=f"has {max_token_count + 1} tokens, and this encoder takes {max_token_count}"
    ):
        tower.encode_texts(["cells", f"{prefix} cells and"])
    assert tower.build_prompt_encoder([prefix], 1)(torch.ones(1, 1, tower.token_dim)).isfinite().all()
    with pytest.raises(InputError, match="in addition to 2 learned"):
        tower.build_prompt_encoder([prefix], 2)


@pytest.mark.parametrize("name", ["keep", "conch", "clip", "bert"])
def test_embeddings_do_not_depend_on_batch(towers, name, monkeypatch):
    tower, texts = towers[name], [*TEXTS, "an image", "an image of", "", *TEXTS]
    unbatched = torch.cat([tower.encode_texts([phrase]) for phrase in texts])
    assert_close(tower.encode_texts(texts), unbatched)
    monkeypatch.setitem(text.MAX_BATCH_TOKENS, "cpu", 20)
    assert_close(tower.encode_texts(texts), unbatched)
    assert tower.encode_texts([]).shape == (0, tower.embedding_dim)


def count_linear_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_flop_counts()["Global"][torch.ops.aten.addmm]


def test_padding_and_shared_prefixes_cost_no_flops(towers):
    short, long, learned_tokens = "dots", "cells " * 50, torch.zeros(1, 16, checkpoints.HIDDEN_DIM)
    keep, titan = towers["keep"], towers["titan"]
    assert count_linear_flops(keep.encode_texts, [short, long]) == sum(
        count_linear_flops(keep.encode_texts, [phrase]) for phrase in (short, long)
    )
    assert count_linear_flops(titan.build_prompt_encoder([long], 16), learned_tokens) == count_linear_flops(
        titan.build_prompt_encoder([short], 16), learned_tokens
    )
    shared_prefix_flops = count_linear_flops(titan.encode_texts, [f"{long} dots", f"{long} stripes"])
    assert shared_prefix_flops < 1.1 * count_linear_flops(titan.encode_texts, [long])


def test_special_token_in_text_is_ordinary_text(towers):
    assert_close(*towers["keep"].encode_texts(["tumor [SEP] cells", "tumor [ sep ] cells"]))


def test_clip_without_tokenizer_is_rejected(tmp_path):
    make_clip()[0].save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_tower(tmp_path)


def test_open_clip_tower_with_remote_code_is_rejected(tmp_path):
    save_open_clip("bert", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="requires remote code"):
        load_tower(tmp_path)
