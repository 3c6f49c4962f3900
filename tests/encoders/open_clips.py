"""Small open_clip models of each kind, created and saved by open_clip itself."""

import json

import open_clip
import torch
import transformers
from safetensors.torch import save_file

from tests.encoders.checkpoints import BERT_CONFIG
from tests.encoders.tiny import WORDS

TEXT_CONFIG = {"context_length": 40, "width": 8, "heads": 2, "layers": 2}
VISION_CONFIG = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
OPEN_CLIP_CONFIGS = {
    "plain": {"text_cfg": TEXT_CONFIG, "quick_gelu": True},
    "siglip": {
        "text_cfg": TEXT_CONFIG | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
        "custom_text": True,
        "init_logit_bias": -10,
    },
    "coca": {
        "text_cfg": TEXT_CONFIG | {"embed_cls": True, "output_tokens": True},
        "vision_cfg": VISION_CONFIG | {"output_tokens": True},
        "multimodal_cfg": TEXT_CONFIG,
        "custom_text": True,
    },
    "bert": {"text_cfg": {"context_length": 40, "hf_pooler_type": "cls_last_hidden_state_pooler"}},
}


def save_open_clip(kind, directory):
    """Save a model of `kind` in `directory`, and return it with its tokenizer."""
    config = {"embed_dim": 8, "vision_cfg": VISION_CONFIG} | OPEN_CLIP_CONFIGS[kind]
    if kind == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "x", *WORDS.split()]
        transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(
            directory
        )
        transformers.BertConfig(**BERT_CONFIG).save_pretrained(directory)
        config["text_cfg"] = config["text_cfg"] | dict.fromkeys(
            ["hf_model_name", "hf_tokenizer_name"], str(directory)
        )
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{directory}", pretrained_text=False).eval()
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return model, open_clip.get_tokenizer(f"local-dir:{directory}")
