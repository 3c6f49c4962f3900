"""Small checkpoints of the built-in encoders, with the published files' key names.

Each tensor depends only on its key and shape, so the models' original code can be given the same weights.
"""

import json
import zlib
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from dyko.encoders.families import conch, keep, timm_models
from dyko.encoders.registry import resolve_encoder
from tests.encoders.tiny import WORDS

HIDDEN_DIM, LAYER_COUNT, HEAD_COUNT, MLP_DIM, OUTPUT_DIM, VOCABULARY_SIZE = 24, 2, 2, 48, 16, 32
BERT_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": HIDDEN_DIM,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "intermediate_size": MLP_DIM,
}
TEXTS = ["An image of tumor cells", "stripes", "an image of the normal tissue with dots and stripes"]


def shrink_architectures(monkeypatch):
    """Reduce the built-in architectures to the sizes of these checkpoints."""

    def shrink_vit(config):
        mlp_ratio = MLP_DIM / HIDDEN_DIM * (2 if config.activation == "swiglu" else 1)
        return replace(
            config, embed_dim=HIDDEN_DIM, depth=LAYER_COUNT, num_heads=HEAD_COUNT, mlp_ratio=mlp_ratio
        )

    for module, name in ((keep, "VIT_CONFIG"), (conch, "V1_VIT_CONFIG"), (conch, "V1_5_VIT_CONFIG")):
        monkeypatch.setattr(module, name, shrink_vit(getattr(module, name)))
    for name, config in timm_models.PATHOLOGY_VIT_CONFIGS.items():
        monkeypatch.setitem(timm_models.PATHOLOGY_VIT_CONFIGS, name, shrink_vit(config))
    sizes = {
        "hidden_dim": HIDDEN_DIM,
        "layer_count": LAYER_COUNT,
        "head_count": HEAD_COUNT,
        "mlp_dim": MLP_DIM,
    }
    monkeypatch.setattr(conch, "TEXT_CONFIG", replace(conch.TEXT_CONFIG, **sizes))


def assert_matches(rows, expected):
    torch.testing.assert_close(rows[:, [0, 5, -1]], torch.tensor(expected), atol=1e-4, rtol=0)


def make_small_spec(name, directory):
    return replace(resolve_encoder(f"{name}={directory}"), feature_dim=None)


def make_tiles(tile_px):
    return torch.from_numpy(
        np.random.RandomState(0).randint(0, 256, (2, tile_px, tile_px, 3), dtype=np.uint8)
    )


def make_weights(shapes):
    def make_values(key, shape):
        samples = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if key.endswith(("weight", "gamma")) and len(shape) == 1:
            return 1 + 0.2 * samples
        return samples / np.sqrt(np.prod(shape[1:])) if key.endswith("weight") else 0.3 * samples

    return {key: torch.tensor(make_values(key, shape), dtype=torch.float32) for key, shape in shapes.items()}


def add_prefix(prefix, shapes):
    return {f"{prefix}.{key}": shape for key, shape in shapes.items()}


def make_layer_shapes(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def repeat_layers(prefix, block):
    return {
        key: shape
        for index in range(LAYER_COUNT)
        for key, shape in add_prefix(f"{prefix}.{index}", block).items()
    }


def make_vit_shapes(position_count, patch_size=16, scale="gamma", register_count=0, gated=False):
    block = (
        make_layer_shapes("norm1", HIDDEN_DIM)
        | make_layer_shapes("attn.qkv", 3 * HIDDEN_DIM, HIDDEN_DIM)
        | make_layer_shapes("attn.proj", HIDDEN_DIM, HIDDEN_DIM)
    )
    block |= make_layer_shapes("norm2", HIDDEN_DIM) | make_layer_shapes(
        "mlp.fc1", MLP_DIM * (1 + gated), HIDDEN_DIM
    )
    block |= make_layer_shapes("mlp.fc2", HIDDEN_DIM, MLP_DIM)
    block |= {f"ls1.{scale}": (HIDDEN_DIM,), f"ls2.{scale}": (HIDDEN_DIM,)} if scale else {}
    shapes = {"cls_token": (1, 1, HIDDEN_DIM), "pos_embed": (1, position_count, HIDDEN_DIM)}
    shapes |= {"reg_token": (1, register_count, HIDDEN_DIM)} if register_count else {}
    shapes |= make_layer_shapes(
        "patch_embed.proj", HIDDEN_DIM, 3, patch_size, patch_size
    ) | make_layer_shapes("norm", HIDDEN_DIM)
    return shapes | repeat_layers("blocks", block)


def make_causal_shapes():
    block = {"attn.in_proj_weight": (3 * HIDDEN_DIM, HIDDEN_DIM), "attn.in_proj_bias": (3 * HIDDEN_DIM,)}
    block |= (
        make_layer_shapes("attn.out_proj", HIDDEN_DIM, HIDDEN_DIM)
        | make_layer_shapes("ln_1", HIDDEN_DIM)
        | make_layer_shapes("ln_2", HIDDEN_DIM)
    )
    block |= make_layer_shapes("mlp.c_fc", MLP_DIM, HIDDEN_DIM) | make_layer_shapes(
        "mlp.c_proj", HIDDEN_DIM, MLP_DIM
    )
    shapes = {
        "token_embedding.weight": (VOCABULARY_SIZE, HIDDEN_DIM),
        "positional_embedding": (128, HIDDEN_DIM),
    }
    shapes |= {"cls_emb": (HIDDEN_DIM,), "text_projection": (HIDDEN_DIM, OUTPUT_DIM)} | make_layer_shapes(
        "ln_final", HIDDEN_DIM
    )
    return shapes | repeat_layers("transformer.resblocks", block)


def make_bert_shapes():
    block = make_layer_shapes("intermediate.dense", MLP_DIM, HIDDEN_DIM) | make_layer_shapes(
        "output.dense", HIDDEN_DIM, MLP_DIM
    )
    block |= make_layer_shapes("attention.output.LayerNorm", HIDDEN_DIM) | make_layer_shapes(
        "output.LayerNorm", HIDDEN_DIM
    )
    for name in ("self.query", "self.key", "self.value", "output.dense"):
        block |= make_layer_shapes(f"attention.{name}", HIDDEN_DIM, HIDDEN_DIM)
    rows = {"word": VOCABULARY_SIZE, "position": 512, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, HIDDEN_DIM) for name, count in rows.items()}
    shapes |= make_layer_shapes("embeddings.LayerNorm", HIDDEN_DIM) | make_layer_shapes(
        "pooler.dense", HIDDEN_DIM, HIDDEN_DIM
    )
    return shapes | repeat_layers("encoder.layer", block)


def make_pooled_shapes(trunk, attention):
    pooler = (
        {"query": (1, OUTPUT_DIM)}
        | make_layer_shapes("ln_q", OUTPUT_DIM)
        | make_layer_shapes("ln_k", HIDDEN_DIM)
        | attention
    )
    return (
        add_prefix("trunk", trunk)
        | add_prefix("attn_pool_contrast", pooler)
        | make_layer_shapes("ln_contrast", OUTPUT_DIM)
    )


def save_tokenizer(path):
    words = ["<pad>", "<start_of_text>", "<end_of_text>", "<unk>", *WORDS.split()]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.add_special_tokens(words[:3])
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    special_tokens = [(words[1], 1), (words[2], 2)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{words[1]} $A {words[2]}", special_tokens=special_tokens
    )
    tokenizer.enable_truncation(8)  # a tokenizer file can enable this, and the loader must disable it
    tokenizer.save(str(path))


def save_keep(directory, scale="weight"):
    head = make_layer_shapes("0", HIDDEN_DIM, HIDDEN_DIM) | make_layer_shapes("2", HIDDEN_DIM, HIDDEN_DIM)
    shapes = (
        add_prefix("visual", make_vit_shapes(197, scale=scale))
        | add_prefix("visual_head", head)
        | add_prefix("text", make_bert_shapes())
    )
    save_file(make_weights(shapes | {"logit_scale": ()}), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"model_type": "keep", "text_config": BERT_CONFIG}))
    (directory / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()])
    )


def make_conch_v1_5_weights():
    attention = {
        "to_q.weight": (OUTPUT_DIM, OUTPUT_DIM),
        "to_kv.weight": (2 * OUTPUT_DIM, HIDDEN_DIM),
        "to_out.weight": (OUTPUT_DIM, OUTPUT_DIM),
    }
    return make_weights(make_pooled_shapes(make_vit_shapes(197), attention))


def save_titan(directory):
    torch.save(make_conch_v1_5_weights(), directory / "conch_v1_5_pytorch_model.bin")
    shapes = add_prefix("text_encoder", make_causal_shapes()) | {
        "vision_encoder.proj": (OUTPUT_DIM, OUTPUT_DIM)
    }
    save_file(make_weights(shapes), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"model_type": "titan"}))
    save_tokenizer(directory / "tokenizer.json")


def save_conch_z(directory):
    shapes = add_prefix("text", make_causal_shapes()) | {
        "visual.proj_contrast": (OUTPUT_DIM, OUTPUT_DIM),
        "logit_scale": (),
    }
    save_file(
        make_weights(shapes) | add_prefix("visual", make_conch_v1_5_weights()),
        directory / "model.safetensors",
    )
    save_tokenizer(directory / "tokenizer.json")


def save_conch(directory):
    attention = {
        "q_proj_weight": (OUTPUT_DIM, OUTPUT_DIM),
        "k_proj_weight": (OUTPUT_DIM, HIDDEN_DIM),
        "v_proj_weight": (OUTPUT_DIM, HIDDEN_DIM),
    }
    attention |= {"in_proj_bias": (3 * OUTPUT_DIM,)} | make_layer_shapes("out_proj", OUTPUT_DIM, OUTPUT_DIM)
    visual = make_pooled_shapes(make_vit_shapes(785, scale=None), add_prefix("attn", attention)) | {
        "proj_contrast": (OUTPUT_DIM, OUTPUT_DIM)
    }
    visual |= {"attn_pool_caption.query": (256, HIDDEN_DIM)} | make_layer_shapes("ln_caption", HIDDEN_DIM)
    shapes = add_prefix("visual", visual) | add_prefix("text", make_causal_shapes()) | {"logit_scale": ()}
    torch.save(make_weights(shapes), directory / "pytorch_model.bin")
    save_tokenizer(directory / conch.CONCH_TOKENIZER_FILE)


PATHOLOGY_VIT_SHAPES = {
    "uni": make_vit_shapes(197),
    "uni2": make_vit_shapes(256, 14, register_count=8, gated=True),
    "virchow2": make_vit_shapes(261, 14, register_count=4, gated=True),
    "h-optimus": make_vit_shapes(256, 14, register_count=4, gated=True),
}
TEXT_CHECKPOINT_WRITERS = {
    "keep": save_keep,
    "titan": save_titan,
    "conch": save_conch,
    "conch-z": save_conch_z,
}


def save_builtin_checkpoint(name, directory):
    directory.mkdir(exist_ok=True)
    if name in PATHOLOGY_VIT_SHAPES:
        torch.save(make_weights(PATHOLOGY_VIT_SHAPES[name]), directory / "pytorch_model.bin")
    else:
        TEXT_CHECKPOINT_WRITERS[name](directory)
    return directory
