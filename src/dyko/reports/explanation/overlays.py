"""Heatmap overlays and their colormaps. A color scale depends on the model, never on the slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from dyko.classifier.explanation import Explanation, FloatArray

PALETTE_SIZE = 255  # the next index is transparent, for pixels without a tile
OVERLAY_OPACITY = 0.6
ARCSINH_GAIN = 2.0
ATTENTION_TICKS = (0.25, 1, 4, 16)  # multiples of uniform attention
# A colorblind-safe diverging colormap from blue to orange, transparent at zero evidence.
EVIDENCE_RGBA = (
    (0, 62, 150, 255),
    (30, 150, 220, 165),
    (205, 205, 205, 0),
    (255, 186, 20, 180),
    (240, 104, 0, 255),
)
CONCEPT_RGB, IGNORED_RGB = (0, 128, 128), (35, 36, 44)
# Paul Tol's colorblind-safe muted palette, and a gray.
PROTOTYPE_COLORS = (
    *("#332288", "#ddcc77", "#117733", "#88ccee", "#882255"),
    *("#44aa99", "#999933", "#aa4499", "#cc6677", "#555555"),
)
NEGATIVE_CLASS_WORDS = (
    *("normal", "benign", "negative", "neg", "control", "healthy"),
    *("no", "non", "none", "wild", "wt"),
)


@dataclass(frozen=True, eq=False)
class Overlay:
    """A color for each tile, and the texts of its legend."""

    title: str
    palette_indices: NDArray[np.uint8]  # (N,)
    palette: NDArray[np.uint8]  # (colors, 4) RGBA
    ticks: tuple[tuple[float, str], ...] = ()  # position from 0 to 1, and label; none for prototypes
    end_labels: tuple[str, str] = ("", "")
    caption: str = ""

    def render_image(self, tile_index_map: NDArray[np.int32]) -> Image.Image:
        """Color each pixel of `tile_index_map` by its tile."""
        image = Image.fromarray(np.append(self.palette_indices, np.uint8(PALETTE_SIZE))[tile_index_map])
        image.putpalette(self.palette.tobytes().ljust(4 * (PALETTE_SIZE + 1), b"\0"), "RGBA")
        return image

    def render_colorbar(self) -> Image.Image:
        """Return the palette as an image of one row."""
        return Image.fromarray(self.palette[None])


def build_overlays(explanation: Explanation, classes: Sequence[str]) -> list[Overlay]:
    """Build the overlays of `explanation`, with the default one first."""
    overlays = _build_evidence_overlays(explanation, classes)
    overlays += starmap(_build_attention_overlay, explanation.relative_attention.items())
    if explanation.members is not None:
        colors = [
            ImageColor.getcolor(get_prototype_color(index), "RGBA")
            for index in range(len(explanation.prototypes))
        ]
        overlays.append(
            Overlay("Prototypes", explanation.members.astype(np.uint8), np.array(colors, np.uint8))
        )
    return [*overlays, *starmap(_build_concept_overlay, explanation.concept_scores.items())]


def build_ignored_overlay(explanation: Explanation) -> Overlay | None:
    """Return an overlay that covers the ignored tiles of `explanation`, if there are any."""
    if not explanation.ignored.any():
        return None
    palette = np.array([(0, 0, 0, 0), (*IGNORED_RGB, 255)], np.uint8)
    return Overlay("Ignored tiles", explanation.ignored.astype(np.uint8), palette)


def select_positive_class(classes: Sequence[str], predicted_index: int) -> int:
    """Return the class at the colormap's orange end. Two `classes` share one map, the same on every slide."""
    if len(classes) > 2:
        return predicted_index
    first_word = classes[1].lower().replace("-", " ").replace("_", " ").partition(" ")[0]
    return 0 if first_word in NEGATIVE_CLASS_WORDS else 1


def get_prototype_color(index: int) -> str:
    return PROTOTYPE_COLORS[index % len(PROTOTYPE_COLORS)]


def _build_evidence_overlays(explanation: Explanation, classes: Sequence[str]) -> list[Overlay]:
    if (strengths := explanation.strengths) is None:
        return []
    positions = np.linspace(0, len(EVIDENCE_RGBA) - 1, PALETTE_SIZE)
    channels = [np.interp(positions, range(len(channel)), channel) for channel in np.transpose(EVIDENCE_RGBA)]
    palette = np.stack(channels, 1).round().astype(np.uint8)
    ticks = tuple((float(_normalize_strength(value)), f"{abs(value):g}") for value in (-1, -0.5, 0, 0.5, 1))

    def build_overlay(title: str, class_index: int, negative_label: str) -> Overlay:
        return Overlay(
            title,
            _quantize_positions(_normalize_strength(strengths[:, class_index])),
            palette,
            ticks,
            (negative_label, f"for {classes[class_index]}"),
            "Strength 1 is a training slide's strongest tile.",
        )

    positive_index = select_positive_class(classes, int(explanation.logits.argmax()))
    if len(classes) == 2:
        return [build_overlay("Evidence", positive_index, f"for {classes[1 - positive_index]}")]
    order = sorted(range(len(classes)), key=lambda index: index != positive_index)
    return [
        build_overlay(f"Evidence: {classes[index]}", index, f"against {classes[index]}") for index in order
    ]


def _build_attention_overlay(stream_name: str, relative_attention: FloatArray) -> Overlay:
    minimum, maximum = ATTENTION_TICKS[0], ATTENTION_TICKS[-1]
    viridis = cv2.applyColorMap(np.arange(PALETTE_SIZE, dtype=np.uint8), cv2.COLORMAP_VIRIDIS)
    return Overlay(
        f"Attention: {stream_name}",
        _quantize_positions(np.log(np.maximum(relative_attention / minimum, 1)) / np.log(maximum / minimum)),
        np.asarray(cv2.cvtColor(viridis, cv2.COLOR_BGR2RGBA), np.uint8).reshape(PALETTE_SIZE, 4),
        tuple(
            (index / (len(ATTENTION_TICKS) - 1), f"{tick:g}x") for index, tick in enumerate(ATTENTION_TICKS)
        ),
        ("less", "more"),
        "1x is uniform attention. It is not specific to a class.",
    )


def _build_concept_overlay(name: str, scores: FloatArray) -> Overlay:
    return Overlay(
        f"Concept: {name}",
        _quantize_positions(scores),
        np.array([(*CONCEPT_RGB, alpha) for alpha in range(PALETTE_SIZE)], np.uint8),
        ((0, "0"), (0.5, "0.5"), (1, "1")),
        ("unlike the marks", "like the marks"),
    )


def _normalize_strength(strength: FloatArray | float) -> NDArray[np.float64]:
    """Map `strength` from [-1, 1] to a colormap position in [0, 1], expanding the range near zero."""
    return np.asarray(0.5 + np.arcsinh(ARCSINH_GAIN * strength) / np.arcsinh(ARCSINH_GAIN) / 2)


def _quantize_positions(positions: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.asarray(np.round(np.clip(positions, 0, 1) * (PALETTE_SIZE - 1)), np.uint8)
