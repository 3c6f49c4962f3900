"""Any image model that transformers implements, and any CLIP in its format, such as PLIP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, CLIPConfig
from transformers.utils import logging

from dyko.core.errors import InputError
from dyko.encoders.causal_tower import CausalTowerConfig, TextPooling, load_causal_tower
from dyko.encoders.checkpoint import Checkpoint
from dyko.encoders.image import ImageNetwork
from dyko.encoders.spec import CLIP_PREPROCESSING, IMAGENET_PREPROCESSING, EncoderSpec, Preprocessing
from dyko.encoders.text import TextTokenizer, TextTower
from dyko.encoders.weights import check_weight_keys, read_weights

TASK_HEAD_PREFIXES = ("classifier", "cls_classifier", "distillation_classifier", "decoder", "lm_head")
# From the keys of transformers' CLIP text model to those of `CausalTower`.
CLIP_TEXT_KEYS = {
    r"^embeddings\.token_embedding": "token_embedding",
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^encoder\.layers": "layers",
    r"\.([qkv])_proj": r".\1",
    r"^final_layer_norm": "ln_final",
    r"layer_norm": "norm",
    r"mlp\.fc": "linear",
}


class PooledOutput(nn.Module):
    """Returns a transformers model's pooled output, or else its class token or spatial mean."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=images)
        features: Tensor | None = output if isinstance(output, Tensor) else output.get("pooler_output")
        if features is None:
            states: Tensor = output.last_hidden_state
            return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return features.flatten(1)


def load_transformers_network(
    checkpoint: Checkpoint, spec: EncoderSpec, default_preprocessing: Preprocessing = IMAGENET_PREPROCESSING
) -> ImageNetwork:
    # Reading the weights first also downloads them, and rejects an unsafe pickle.
    revision = read_weights(checkpoint).compute_revision()
    model = _load_pretrained_model(checkpoint)
    if spec.pooling == "class":
        model.pooler = None
    module = PooledOutput(model)
    preprocessing = spec.preprocessing or default_preprocessing.apply_processor_config(
        checkpoint.read_processor_config()
    )
    return ImageNetwork(module, preprocessing, revision)


def load_clip_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    return load_transformers_network(checkpoint, spec, CLIP_PREPROCESSING)


def load_clip_tower(checkpoint: Checkpoint) -> TextTower:
    with suppress_transformers_logging():
        text_config = CLIPConfig.from_dict(checkpoint.read_json("config.json")).text_config
        backend = AutoTokenizer.from_pretrained(
            checkpoint.require_tokenizer_directory(), local_files_only=True, trust_remote_code=False
        ).backend_tokenizer
    config = CausalTowerConfig(
        hidden_dim=text_config.hidden_size,
        layer_count=text_config.num_hidden_layers,
        head_count=text_config.num_attention_heads,
        mlp_dim=text_config.intermediate_size,
        activation=text_config.hidden_act,
        norm_eps=text_config.layer_norm_eps,
    )
    weights = read_weights(checkpoint)
    text_weights = (
        weights.select_prefix("text_model.")
        .drop_keys("position_ids")
        .rename_keys(CLIP_TEXT_KEYS)
        .fuse_qkv()
        .rename_keys({r"qkv\.": "in_proj_"})
        .add_tensors({"text_projection": weights["text_projection.weight"].T})
    )
    tower = load_causal_tower(
        text_weights, config, TextTokenizer.from_backend(backend), TextPooling.END_TOKEN
    )
    tower.logit_scale = weights.get_logit_scale()
    return tower


def _load_pretrained_model(checkpoint: Checkpoint) -> Any:
    checkpoint.reject_remote_code(checkpoint.read_json("config.json"))
    directory = checkpoint.require_file("config.json").parent
    with suppress_transformers_logging():
        model, loading_info = AutoModel.from_pretrained(
            directory,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if model.main_input_name != "pixel_values" and not hasattr(model, "get_image_features"):
        raise InputError(f"{checkpoint.source} is not an image model. Choose another encoder.")
    missing_pooler_keys = {key for key in loading_info["missing_keys"] if key.startswith("pooler.")}
    if missing_pooler_keys:  # a classifier's checkpoint has no pooler, and uses the class token
        model.pooler = None
    check_weight_keys(
        checkpoint.source,
        missing=set(loading_info["missing_keys"]) - missing_pooler_keys,
        unexpected=[key for key in loading_info["unexpected_keys"] if not key.startswith(TASK_HEAD_PREFIXES)],
    )
    if getattr(model.config, "mask_ratio", 0):  # a masked autoencoder would drop random patches
        model.config.mask_ratio = 0.0
    return model


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
