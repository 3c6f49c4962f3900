"""Tiny random encoders, saved as local checkpoints. Pass `str(directory)` as `encoder`."""

import json

import torch
from safetensors.torch import save_file

WORDS = "a an the of and with image tissue tumor tumour normal benign cells texture stripes dots"


def save_image_model(directory, *, feature_dim=32, tile_px=32, seed=0):
    """Save a one-layer DINOv2, which is saved and loaded without importing transformers."""
    shapes = {
        "embeddings.cls_token": (1, 1, feature_dim),
        "embeddings.position_embeddings": (1, 1 + (tile_px // 8) ** 2, feature_dim),
        "encoder.layer.0.layer_scale1.lambda1": (feature_dim,),
        "encoder.layer.0.layer_scale2.lambda1": (feature_dim,),
    }
    linear_names = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    linear_names += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    layers = {f"encoder.layer.0.{name}": (feature_dim, feature_dim) for name in linear_names}
    layers["embeddings.patch_embeddings.projection"] = (feature_dim, 3, 8, 8)
    generator = torch.Generator().manual_seed(seed)
    weights = {key: 0.2 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    weights["embeddings.cls_token"] *= 0.1  # so that the pixels dominate the features
    for name, shape in layers.items():
        weights[f"{name}.weight"] = 0.2 * torch.randn(shape, generator=generator)
        weights[f"{name}.bias"] = torch.zeros(feature_dim)
    for name in ("encoder.layer.0.norm1", "encoder.layer.0.norm2", "layernorm"):
        weights |= {f"{name}.weight": torch.ones(feature_dim), f"{name}.bias": torch.zeros(feature_dim)}
    config = {
        "model_type": "dinov2",
        "image_size": tile_px,
        "patch_size": 8,
        "hidden_size": feature_dim,
        "mlp_ratio": 1,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "layer_norm_eps": 1e-6,
        "hidden_act": "gelu",
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_clip_tokenizer(words=WORDS):
    """Return a CLIP tokenizer with one token for each of `words`, and character tokens for other words."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    tokens, merges = [*letters, *(f"{letter}</w>" for letter in letters)], []
    for word in words.lower().split():
        # Merging from the end keeps one word's merges from splitting another.
        suffix = f"{word[-1]}</w>"
        for letter in reversed(word[:-1]):
            merges.append((letter, suffix))
            tokens.append(suffix := letter + suffix)
    vocab = dict.fromkeys([*tokens, "<|startoftext|>", "<|endoftext|>"])
    return CLIPTokenizer(
        vocab={token: index for index, token in enumerate(vocab)}, merges=list(dict.fromkeys(merges))
    )


def make_clip(words=WORDS, *, feature_dim=32, tile_px=32, context_length=512, seed=0):
    """Return a transformers CLIP and its tokenizer, which a test can train before `save_clip`."""
    from transformers import CLIPConfig, CLIPModel

    tokenizer = make_clip_tokenizer(words)
    sizes = {
        "hidden_size": feature_dim,
        "intermediate_size": 2 * feature_dim,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": context_length,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision = {"image_size": tile_px, "patch_size": 8}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = CLIPConfig(
            text_config=sizes | text, vision_config=sizes | vision, projection_dim=feature_dim
        )
        return CLIPModel(config).eval(), tokenizer


def save_clip(directory, model=None, tokenizer=None, **sizes):
    """Save `model`, or a new one of `sizes`. Its input is normalized with `CLIP_PREPROCESSING`."""
    if model is None:
        model, tokenizer = make_clip(**sizes)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
