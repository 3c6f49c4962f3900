"""KEEP: timm's ViT-L with an MLP head, and transformers' BERT. Both return unit vectors in one space."""

import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer
from tokenizers.normalizers import BertNormalizer
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.encoders.bert_tower import BertTower
from dyko.encoders.checkpoint import Checkpoint
from dyko.encoders.image import ImageNetwork
from dyko.encoders.spec import IMAGENET_PREPROCESSING, EncoderSpec
from dyko.encoders.text import TextTokenizer, TextTower
from dyko.encoders.vit import VIT_LARGE_CONFIG, load_vit
from dyko.encoders.weights import Weights, read_weights

VIT_CONFIG = VIT_LARGE_CONFIG
CONTEXT_LENGTH = 256


class L2Normalization(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.float(), dim=-1)


def load_keep_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    weights = _read_keep_weights(checkpoint).drop_keys(r"^text\.|^logit_scale")
    feature_dim = len(weights["visual_head.0.bias"])
    head = nn.Sequential(
        nn.Linear(VIT_CONFIG.embed_dim, feature_dim), nn.GELU(), nn.Linear(feature_dim, feature_dim)
    )
    module = nn.Sequential(
        load_vit(weights.select_prefix("visual."), VIT_CONFIG, spec.tile_px),
        weights.select_prefix("visual_head.").load_into(head),
        L2Normalization(),
    )
    return ImageNetwork(module, IMAGENET_PREPROCESSING, weights.compute_revision())


def load_keep_tower(checkpoint: Checkpoint) -> TextTower:
    from transformers import BertConfig, BertModel  # a slow import, which the image network does not need

    text_config = checkpoint.read_json("config.json")["text_config"]
    checkpoint.reject_remote_code(text_config)
    weights = _read_keep_weights(checkpoint)
    with torch.device("meta"):
        model = BertModel(BertConfig(**text_config))
    # Allocates the buffers that no checkpoint contains. `BertTower` passes their values explicitly.
    model.embeddings.to_empty(device="cpu", recurse=False)
    weights.select_prefix("text.").drop_keys("position_ids").load_into(model)
    tower = BertTower(model, TextTokenizer.from_backend(_load_tokenizer(checkpoint)), CONTEXT_LENGTH)
    tower.logit_scale = weights.get_logit_scale()
    return tower


def _read_keep_weights(checkpoint: Checkpoint) -> Weights:
    return read_weights(checkpoint).require_prefix(r"visual\.|visual_head\.|text\.|logit_scale")


def _load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.require_file("tokenizer.json", "vocab.txt")
    if path.suffix == ".txt":
        return Tokenizer.from_str(BertWordPieceTokenizer(str(path), lowercase=True).to_str())
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.normalizer = BertNormalizer(lowercase=True)  # KEEP's code overrides the file's normalizer
    return tokenizer
