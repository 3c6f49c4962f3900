"""Draw an explanation's arrays with Matplotlib, and format them for a notebook."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dyko.classifier.prediction import Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Colorblind-safe, from blue through light gray to orange, as in the pages of `explain`.
DIVERGING_COLORS = ("#003e96", "#6bb6e0", "#eeeeee", "#fbcd5c", "#f06800")
IGNORED_COLOR = "#66676c"


def describe_prediction(prediction: Prediction, classes: Sequence[str]) -> str:
    """Return the predicted one of `classes`, its probability and the flags of `prediction` as one line."""
    flags = {
        "uncalibrated": not prediction.calibrated,
        "unfamiliar": prediction.unfamiliar,
        "seen in training": prediction.seen,
        f"{max(prediction.ignored_fraction, 0.01):.0%} of the tiles ignored": 0
        < prediction.ignored_fraction
        < 1,
    }
    index = int(prediction.probabilities.argmax())
    summary = f"{classes[index]} {format_probability(prediction.probabilities[index])}"
    return ", ".join([summary, *filter(flags.get, flags)])


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage that is never rounded to 0% or 100%."""
    return ">99%" if probability >= 0.995 else "<1%" if probability < 0.005 else f"{probability:.0%}"


def plot_tile_values(
    values: np.ma.MaskedArray[Any, Any],
    coords: NDArray[Any] | None,
    tile_side: float | None,
    *,
    title: str,
    label: str,
    is_signed: bool,
) -> Figure:
    """Draw `values` (N,) as squares at `coords` (N, 2), or by tile index. Masked tiles are ignored ones.

    Signed values are colored from -1 to 1, and others from 0 to their maximum.
    """
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure

    figure = Figure((7, 5), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize="medium", loc="left", parse_math=False)
    if coords is None or tile_side is None:
        axes.plot(values, ".")
        axes.set_xlabel("Tile index")
        axes.set_ylabel(label, parse_math=False)
        return figure
    squares = coords[:, None] + tile_side * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    colors = DIVERGING_COLORS if is_signed else DIVERGING_COLORS[2:]
    tiles = PolyCollection(
        list(squares),
        array=values,
        cmap=LinearSegmentedColormap.from_list("dyko", colors).with_extremes(bad=IGNORED_COLOR),
        clim=(-1, 1) if is_signed else (0, values.max()),
        antialiased=False,
        rasterized=True,
    )
    axes.add_collection(tiles)
    axes.autoscale_view()
    axes.invert_yaxis()
    axes.set_aspect("equal")
    figure.colorbar(tiles, extend="both" if is_signed else "neither").set_label(label, parse_math=False)
    return figure


def format_notebook_html(prediction: Prediction, classes: Sequence[str], figure: Figure | None) -> str:
    """Return the probabilities of `classes` in `prediction` as HTML, followed by any `figure`."""
    table = pd.DataFrame({"probability": map(format_probability, prediction.probabilities)}, list(classes))
    html = f"<p><b>{escape(describe_prediction(prediction, classes))}</b> {escape(prediction.reason)}</p>"
    html += table.to_html(escape=True)
    if figure is not None:
        figure.savefig(buffer := BytesIO(), format="png", dpi=80)
        html += f'<img alt="Tile map" src="data:image/png;base64,{b64encode(buffer.getvalue()).decode()}">'
    return html
