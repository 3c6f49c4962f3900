"""Render a slide's default overlay as a PNG, with its prediction, legend and scale bar."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from dyko.classifier.explanation_display import describe_prediction
from dyko.reports.explanation.geometry import MAX_TILE_SIDE_PX, TileGeometry
from dyko.reports.explanation.overlays import OVERLAY_OPACITY, Overlay, build_ignored_overlay
from dyko.reports.explanation.slide_view import SlideView

MIN_FIGURE_WIDTH_PX, MAX_FIGURE_WIDTH_PX, MAX_MAP_HEIGHT_PX = 640, 1200, 1200
MARGIN_PX, HEADER_PX, FOOTER_PX = 24, 64, 104
COLORBAR_FRACTION = 0.55  # of the figure's width
MAP_COLOR_COUNT = 128  # the other palette entries are for the legend and the text
TEXT_COLOR, BACKGROUND_COLOR, GLASS_COLOR, TISSUE_COLOR = "#1c2430", "#ffffff", "#f5f7f9", "#cfd3d9"
PNG_SIGNATURE = "Software\0dyko"


def render_background(view: SlideView, geometry: TileGeometry) -> Image.Image:
    """Return the overview of `view`, or without one, a gray mask of the tiles in `geometry`."""
    if view.overview:
        return view.overview
    mask = Image.fromarray(geometry.tile_index_map >= 0)
    tissue, glass = (Image.new("RGB", mask.size, color) for color in (TISSUE_COLOR, GLASS_COLOR))
    return Image.composite(tissue, glass, mask)


def render_map(view: SlideView, geometry: TileGeometry) -> Image.Image:
    """Draw the default overlay, the ignored tiles and the markers of `view` on its background."""
    left, top, width, height = geometry.extent
    scale = min(
        (MAX_FIGURE_WIDTH_PX - 2 * MARGIN_PX) / width,
        MAX_MAP_HEIGHT_PX / height,
        MAX_TILE_SIDE_PX / geometry.tile_side,
    )
    size = max(1, round(width * scale)), max(1, round(height * scale))
    map_image = render_background(view, geometry).resize(size, Image.Resampling.BILINEAR)
    for overlay in filter(None, [*view.overlays[:1], build_ignored_overlay(view.explanation)]):
        layer = overlay.render_image(geometry.tile_index_map)
        layer = layer.convert("RGBA").resize(size, Image.Resampling.BOX)
        map_image.paste(layer, mask=layer.getchannel("A").point(lambda alpha: round(alpha * OVERLAY_OPACITY)))
    for x, y, radius in view.markers:
        center = (x - left) * scale, (y - top) * scale
        ImageDraw.Draw(map_image).circle(center, radius * scale, outline=TEXT_COLOR, width=3)
    return map_image


def write_figure(path: Path, view: SlideView, geometry: TileGeometry, map_image: Image.Image) -> None:
    """Write `map_image` to `path`, with a title, legend and scale bar."""
    width, map_bottom = (
        max(MIN_FIGURE_WIDTH_PX, map_image.width + 2 * MARGIN_PX),
        HEADER_PX + map_image.height,
    )
    frame, footer_top = Image.new("RGB", (width, map_bottom + FOOTER_PX), BACKGROUND_COLOR), map_bottom + 18
    _draw_title(frame, view)
    if view.overlays:
        _draw_legend(frame, view.overlays[0], footer_top)
    _draw_scale_bar(frame, geometry, map_image.width / geometry.extent[2], footer_top)
    _draw_text(frame, (width - MARGIN_PX, footer_top + 60), "For research, not for diagnosis.", "ra", 14)
    metadata = PngInfo()
    metadata.add(b"tEXt", PNG_SIGNATURE.encode())
    _compose_indexed_image(frame, map_image).save(path, "PNG", pnginfo=metadata)


def _compose_indexed_image(frame: Image.Image, map_image: Image.Image) -> Image.Image:
    """Paste `map_image` into `frame`. Each gets its own palette entries, so the legend keeps its colors."""
    indexed_map = map_image.quantize(MAP_COLOR_COUNT, Image.Quantize.FASTOCTREE)
    indexed_frame = frame.quantize(256 - MAP_COLOR_COUNT, Image.Quantize.MEDIANCUT)
    figure = Image.fromarray(np.asarray(indexed_frame) + np.uint8(MAP_COLOR_COUNT))
    figure.paste(Image.fromarray(np.asarray(indexed_map)), ((frame.width - map_image.width) // 2, HEADER_PX))
    map_palette, frame_palette = (bytes(image.getpalette() or ()) for image in (indexed_map, indexed_frame))
    figure.putpalette(map_palette.ljust(3 * MAP_COLOR_COUNT, b"\0") + frame_palette)
    return figure


def _draw_title(figure: Image.Image, view: SlideView) -> None:
    summary = describe_prediction(view.explanation.prediction, view.classes)
    max_width = figure.width - 2 * MARGIN_PX
    _draw_text(figure, (MARGIN_PX, 8), view.slide_id, "la", 22, max_width)
    _draw_text(figure, (MARGIN_PX, 37), summary, "la", max_width=max_width)


def _draw_legend(figure: Image.Image, overlay: Overlay, top: int) -> None:
    width = round(COLORBAR_FRACTION * figure.width)
    colorbar = overlay.render_colorbar().resize((width, 16))
    figure.paste(colorbar, (MARGIN_PX, top + 24), colorbar)
    _draw_text(figure, (MARGIN_PX, top), overlay.end_labels[0], "la", max_width=width / 2 - 8)
    _draw_text(figure, (MARGIN_PX + width / 2, top + 60), overlay.title, "ma", max_width=width)
    _draw_text(figure, (MARGIN_PX + width, top), overlay.end_labels[1], "ra", max_width=width / 2 - 8)
    for position, label in overlay.ticks:
        _draw_text(figure, (MARGIN_PX + position * width, top + 42), label, "ma", 14)


def _draw_scale_bar(figure: Image.Image, geometry: TileGeometry, px_per_unit: float, top: int) -> None:
    # In mm, since the built-in font has no µ.
    length_per_unit, unit_name = (geometry.um_per_unit / 1000, "mm") if geometry.um_per_unit else (1, "px")
    max_length = figure.width / 5 / px_per_unit * length_per_unit
    magnitude = 10 ** np.floor(np.log10(max_length))
    length = max(step * magnitude for step in (1, 2, 5) if step * magnitude <= max_length * 1.001)
    right = figure.width - MARGIN_PX
    left = right - length / length_per_unit * px_per_unit
    ImageDraw.Draw(figure).rectangle((left, top + 28, right, top + 33), TEXT_COLOR)
    _draw_text(figure, (right, top), f"{length:g} {unit_name}", "ra")


def _draw_text(
    figure: Image.Image,
    position: tuple[float, float],
    text: str,
    anchor: str,
    font_size: int = 17,
    max_width: float = np.inf,
) -> None:
    """Draw `text` on one line, in a smaller font if it would exceed `max_width`."""
    text = " ".join(text.split())
    width = ImageFont.load_default(font_size).getlength(text)
    font = ImageFont.load_default(max(1, int(font_size * min(1, max_width / max(width, 1)))))
    ImageDraw.Draw(figure).text(position, text, TEXT_COLOR, font, anchor)
