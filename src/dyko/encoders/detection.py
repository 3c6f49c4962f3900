"""Detection of the model family in a hub repository or directory, from its configuration."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from dyko.core.errors import InputError
from dyko.encoders.catalog import BUILTIN_ENCODERS
from dyko.encoders.checkpoint import BUILTIN_COPY_HINT, OPEN_CLIP_CONFIG_FILE, Checkpoint
from dyko.encoders.spec import DEFAULT_TILE_PX, DEFAULT_TILE_UM, EncoderSpec

LOCAL_SPACE_PREFIX = "local-"
CLASS_TOKEN_SUFFIX = "+cls"  # of a space, since version 1 stored the pooler's output under the plain name
# Pretraining leaves the dense layer of these models' poolers at its random initial values.
UNTRAINED_POOLER_ARCHITECTURES = {"ViTModel", "DeiTModel", "IJepaModel"}
DINOV2_INPUT_PX = 518  # fine-tuned models often keep it in their configuration, although they use 224


def detect_encoder(checkpoint: Checkpoint, stored_space: str | None = None) -> EncoderSpec:
    """Return the spec of the timm, transformers or open_clip model in `checkpoint`.

    If existing features have `stored_space`, the spec reads the checkpoint as it was read for them.
    """
    source = checkpoint.source
    config_path = checkpoint.find_file(OPEN_CLIP_CONFIG_FILE, "config.json")
    if config_path is None:
        raise InputError(
            f"{source} has no config.json or {OPEN_CLIP_CONFIG_FILE}, so it is not a timm, transformers or "
            f"open_clip model. {BUILTIN_COPY_HINT}"
        )
    with checkpoint.translate_errors():
        config = checkpoint.read_json(config_path.name)
        if config.get("model_type") in ("keep", "titan"):
            return replace(BUILTIN_ENCODERS[config["model_type"]], source=source)
        family, tile_px = _detect_family(config, checkpoint)
        # A directory can be renamed, so its space is derived from its weights.
        is_local = isinstance(source, Path)
        name = Path(source).name if is_local else str(source)
        space = _compute_local_space(checkpoint) if is_local else name
        text_space = space if family in ("clip", "open_clip") else None
        tile_um = max(DEFAULT_TILE_UM, tile_px / 2)  # at most 20× magnification
        spec = EncoderSpec(name, source, family, space, text_space, tile_px=tile_px, tile_um=tile_um)
        if space == stored_space:
            return spec
        if ambiguity := _find_ambiguity(spec, config, checkpoint):
            raise InputError(
                f"{source} {ambiguity}, so its features could be wrong. {BUILTIN_COPY_HINT} For another "
                "model, correct a local copy from its model card, or call dyko.register_encoder."
            )
        if UNTRAINED_POOLER_ARCHITECTURES.intersection(config.get("architectures") or ()):
            return replace(spec, space=space + CLASS_TOKEN_SUFFIX, pooling="class")
        return spec


def _find_ambiguity(spec: EncoderSpec, config: dict[str, Any], checkpoint: Checkpoint) -> str | None:
    """Describe what the files of `checkpoint` leave undecided about its input, if anything."""
    if spec.family in ("clip", "open_clip"):  # these formats define default values
        return None
    if spec.family == "timm":
        has_normalization = "mean" in config.get("pretrained_cfg", config)
        is_inherited = "dinov2" in config["architecture"] and not str(spec.source).startswith("timm/")
    else:
        has_normalization = bool({"image_mean", "do_normalize"} & checkpoint.read_processor_config().keys())
        is_inherited = not has_normalization
    if is_inherited and spec.tile_px == DINOV2_INPUT_PX:
        return f"states only the default input of its architecture, {DINOV2_INPUT_PX} px"
    if not has_normalization and not isinstance(spec.source, Path):
        return "does not state how its input is normalized"
    return None


def _detect_family(config: dict[str, Any], checkpoint: Checkpoint) -> tuple[str, int]:
    """Return the family that `config` describes, and its input size in pixels."""
    if "model_cfg" in config:
        return "open_clip", _parse_input_size(config["model_cfg"]["vision_cfg"].get("image_size"))
    if "architecture" in config:
        return "timm", _parse_input_size(config.get("pretrained_cfg", config).get("input_size"))
    model_type = config["model_type"]
    checkpoint.reject_remote_code(config)
    processor = checkpoint.read_processor_config()
    crop_size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    image_size = config.get("vision_config", config).get("image_size")
    if model_type == "clip":
        return "clip", _parse_input_size(image_size)
    is_standard_dinov2 = (
        model_type == "dinov2" and not config.get("use_swiglu_ffn") and config.get("qkv_bias", True)
    )
    family = "dinov2" if is_standard_dinov2 else "transformers"
    return family, _parse_input_size(crop_size or processor.get("size") or image_size)


def _parse_input_size(size: Any) -> int:
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return int(size[-1] if isinstance(size, list) else size or DEFAULT_TILE_PX)


def _compute_local_space(checkpoint: Checkpoint) -> str:
    """Hash 1,024 evenly spaced chunks of each weight file of `checkpoint`, which takes constant time.

    The result is part of the stored schema, so this computation must never change.
    """
    digest = hashlib.sha256()
    for path in checkpoint.list_weight_files():
        file_size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, file_size, file_size // 1024 + 1):
                file.seek(offset)
                digest.update(file.read(1024))
    return LOCAL_SPACE_PREFIX + digest.hexdigest()[:12]
