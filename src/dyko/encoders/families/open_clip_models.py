"""Any model in open_clip's format, such as QuiltNet or BiomedCLIP."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dyko.core.errors import import_extra
from dyko.encoders.causal_tower import CausalTowerConfig, TextPooling, load_causal_tower
from dyko.encoders.checkpoint import OPEN_CLIP_CONFIG_FILE, OPEN_CLIP_WEIGHT_FILES, Checkpoint
from dyko.encoders.families.transformers_models import suppress_transformers_logging
from dyko.encoders.image import ImageNetwork
from dyko.encoders.spec import CLIP_PREPROCESSING, EncoderSpec
from dyko.encoders.text import PromptEncoder, TextTokenizer, TextTower, TokenIds
from dyko.encoders.weights import Weights, read_weights

open_clip = import_extra("open_clip", "clip")

# A text configuration with only these keys describes CLIP's causal tower.
CAUSAL_TOWER_KEYS = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
TOKENIZER_OPTIONS = {"clean", "strip_sep_token", "language", "additional_special_tokens"}


class PooledTower(nn.Module):
    """Returns only the pooled output of an open_clip tower. CoCa's towers also return their tokens."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.tower(inputs)
        pooled: Tensor = output[0] if isinstance(output, tuple) else output
        return pooled


class OpenClipTower(TextTower):
    """Runs any open_clip text tower, and inserts the learned tokens with a hook on its embedding layer."""

    def __init__(self, tower: Any, tokenizer: TextTokenizer, empty_text_ids: TokenIds) -> None:
        """`empty_text_ids` is the empty text, as the model's tokenizer pads it."""
        super().__init__(tokenizer, len(empty_text_ids))
        self.model = PooledTower(tower)
        self.context_length, self.pad_id = len(empty_text_ids), empty_text_ids[-1]
        # transformers' towers mask their padding. Others, such as SigLIP's, were trained to attend to it.
        self.masks_padding = hasattr(tower.transformer, "get_input_embeddings")
        self.embedding = (
            tower.transformer.get_input_embeddings() if self.masks_padding else tower.token_embedding
        )
        self.placeholder_id = tokenizer.tokenize(["x"])[0][0]  # an ordinary token for masking and pooling

    @property
    def token_embeddings(self) -> Tensor:
        weight: Tensor = self.embedding.weight
        return weight

    def _build_encoder(self, sequences: list[TokenIds], learned_token_count: int) -> PromptEncoder:
        start_ids, device = self.tokenizer.start_ids, self.token_embeddings.device
        suffix_ids = [self.placeholder_id] * learned_token_count + self.tokenizer.end_ids
        prompts = [start_ids + token_ids + suffix_ids for token_ids in sequences]
        length = max(map(len, prompts)) if self.masks_padding else self.context_length
        input_ids = torch.tensor(
            [ids + [self.pad_id] * (length - len(ids)) for ids in prompts], device=device
        )
        offsets = torch.tensor([[len(start_ids) + len(token_ids)] for token_ids in sequences], device=device)
        learned_indices = (
            torch.arange(len(sequences), device=device)[:, None],
            offsets + torch.arange(learned_token_count, device=device),
        )

        def encode_prompts(learned_tokens: Tensor) -> Tensor:
            scaled_tokens = learned_tokens * getattr(self.embedding, "embed_scale", 1)
            with self.embedding.register_forward_hook(
                lambda _module, _inputs, embeddings: embeddings.index_put(learned_indices, scaled_tokens)
            ):
                pooled: Tensor = self.model(input_ids)
            return pooled

        return encode_prompts


def load_open_clip_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    config, weights = checkpoint.read_json(OPEN_CLIP_CONFIG_FILE), _read_open_clip_weights(checkpoint)
    preprocessing = CLIP_PREPROCESSING.apply_timm_config(config.get("preprocess_cfg", {}))
    module = PooledTower(_load_model(checkpoint, weights).visual)
    return ImageNetwork(module, preprocessing, weights.compute_revision())


def load_open_clip_tower(checkpoint: Checkpoint) -> TextTower:
    model_config = checkpoint.read_json(OPEN_CLIP_CONFIG_FILE)["model_cfg"]
    weights = _read_open_clip_weights(checkpoint)
    text_config = open_clip.CLIPTextCfg(**model_config["text_cfg"])
    backend = _load_tokenizer(text_config, checkpoint)
    tokenizer = _wrap_tokenizer(backend)
    tower: TextTower
    if model_config["text_cfg"].keys() <= CAUSAL_TOWER_KEYS:
        config = CausalTowerConfig(
            hidden_dim=text_config.width,
            layer_count=text_config.layers,
            head_count=text_config.heads,
            mlp_dim=int(text_config.width * text_config.mlp_ratio),
            activation="quick_gelu" if model_config.get("quick_gelu") else "gelu",
        )
        tower = load_causal_tower(weights.select_prefix("text."), config, tokenizer, TextPooling.END_TOKEN)
    else:
        tower = OpenClipTower(_load_model(checkpoint, weights).text, tokenizer, backend([""])[0].tolist())
    tower.logit_scale = weights.get_logit_scale()
    return tower


def _read_open_clip_weights(checkpoint: Checkpoint) -> Weights:
    weights = read_weights(checkpoint, OPEN_CLIP_WEIGHT_FILES).drop_keys("position_ids")
    return Weights(open_clip.model.convert_to_custom_text_state_dict(weights.tensors), weights.source)


def _load_model(checkpoint: Checkpoint, weights: Weights) -> Any:
    """Build the model in `checkpoint` directly, since open_clip's factory can download files and run code."""
    config = checkpoint.read_json(OPEN_CLIP_CONFIG_FILE)["model_cfg"]
    config.pop("custom_text", None)
    config["vision_cfg"] |= {"timm_model_pretrained": False}
    if base_name := config["text_cfg"].get("hf_model_name"):
        base_checkpoint = _resolve_checkpoint(base_name)
        checkpoint.reject_remote_code(base_checkpoint.read_json("config.json") | config)
        directory = str(base_checkpoint.require_file("config.json").parent)
        config["text_cfg"] |= {"hf_model_name": directory, "hf_model_pretrained": False}
    with suppress_transformers_logging():
        model = (open_clip.CoCa if "multimodal_cfg" in config else open_clip.CustomTextCLIP)(**config)
    return weights.load_into(model)


def _load_tokenizer(text_config: Any, checkpoint: Checkpoint) -> Any:
    if tokenizer_type := text_config.tokenizer_mode or text_config.tokenizer_type:
        raise ValueError(f"its {tokenizer_type} tokenizer is not supported")
    arguments = text_config.tokenizer_kwargs or {}
    options = {key: value for key, value in arguments.items() if key in TOKENIZER_OPTIONS}
    if not text_config.hf_tokenizer_name:
        return open_clip.SimpleTokenizer(context_length=text_config.context_length, **options)
    if not checkpoint.find_file("tokenizer_config.json"):
        checkpoint = _resolve_checkpoint(text_config.hf_tokenizer_name)
    directory = checkpoint.require_tokenizer_directory()
    with suppress_transformers_logging():
        backend = open_clip.tokenizer.HFTokenizer(
            directory, text_config.context_length, trust_remote_code=False, **options
        )
    backend.tokenizer.model_max_length = sys.maxsize  # `TextTower` rejects a long text, so skip the warning
    return backend


def _wrap_tokenizer(backend: Any) -> TextTokenizer:
    """Wrap the open_clip tokenizer `backend`, and find the special tokens that it adds around a word."""
    word_ids, all_ids = backend.encode("x"), backend.encode("x", add_special_tokens=True)
    word_index = all_ids.index(word_ids[0])
    start_ids, end_ids = all_ids[:word_index], all_ids[word_index + len(word_ids) :]
    return TextTokenizer(partial(_tokenize_texts, backend), start_ids, end_ids, backend.vocab_size)


def _tokenize_texts(backend: Any, texts: Sequence[str]) -> list[TokenIds]:
    return [backend.encode(text) for text in texts]


def _resolve_checkpoint(name: str) -> Checkpoint:
    return Checkpoint(Path(name) if Path(name).is_dir() else name)
