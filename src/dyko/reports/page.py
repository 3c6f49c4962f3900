"""Render self-contained HTML pages, in which users' text is escaped.

A template extends `base.html`, and defines the blocks `title` and `content`, and optionally `style` and
`script`. One with figures starts with `{% set has_plots = true %}`, and calls `render_plot(figure)`.
A message that names parameters in backticks goes through the filter `code_spans`.
"""

import html
import re
from base64 import b64encode
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from dyko.core.files import atomic_write

type PlotlyFigure = dict[str, Any]  # plain JSON values: {"data": [...], "layout": {...}}

# Okabe and Ito's colorblind-safe palette, with a dark color in place of its yellow.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#444444")
HTML_SIGNATURE = '<meta name="generator" content="dyko'
SIGNATURE_SEARCH_BYTES = 500
JPEG_QUALITY = 75


def escape_plot_text(text: object) -> str:
    """Escape `text` for Plotly, which interprets HTML tags and %{...} placeholders."""
    return html.escape(str(text), quote=False).replace("%{", "%&#123;")


def encode_image(image: Image.Image) -> bytes:
    """Encode `image` as JPEG if it is RGB, and otherwise as PNG, which keeps transparency."""
    buffer = BytesIO()
    if image.mode == "RGB":
        image.save(buffer, "jpeg", quality=JPEG_QUALITY, optimize=True)
    else:
        image.save(buffer, "png")
    return buffer.getvalue()


def encode_data_uri(image: Image.Image) -> str:
    """Return the result of `encode_image` for `image` as a data URI."""
    image_format = "jpeg" if image.mode == "RGB" else "png"
    return f"data:image/{image_format};base64,{b64encode(encode_image(image)).decode()}"


def render_code_spans(message: object) -> Markup:
    """Escape `message`, and turn each of its backticked names into a code element."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def render_template(template: str, **context: object) -> str:
    """Render `template` with `context`."""
    return _environment.get_template(template).render(context)


def write_page(path: Path, template: str, **context: object) -> None:
    """Render `template` with `context`, and write it to `path` atomically."""
    page = render_template(template, **context)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def is_generated_page(path: Path) -> bool:
    """Return whether `write_page` wrote `path`."""
    return has_signature(path, HTML_SIGNATURE)


def has_signature(path: Path, signature: str) -> bool:
    """Return whether `signature` occurs near the start of the file at `path`."""
    with path.open("rb") as file:
        return signature.encode() in file.read(SIGNATURE_SEARCH_BYTES)


def _render_plot(figure: PlotlyFigure) -> Markup:
    return Markup(render_template("plot.html", figure=figure))


def _get_plotly_script() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(get_plotlyjs())


_environment = Environment(
    loader=PackageLoader("dyko.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["code_spans"] = render_code_spans
_environment.globals.update(
    render_plot=_render_plot,
    get_plotly_script=_get_plotly_script,
    colors=COLORS,
    dyko_version=version("dyko"),
)
