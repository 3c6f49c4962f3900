"""A chart's description, and its rendering: by Plotly in a page, or by Matplotlib as a figure or SVG."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dyko.core.files import atomic_write
from dyko.reports.page import COLORS, PlotlyFigure, escape_plot_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DETAILED_SERIES_COUNT = 6  # above it, curves have no error bars, and the legend is outside the axes
DASH_STYLES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}  # Plotly's and Matplotlib's names
UNIT_RANGE, GUIDE_COLOR, GRID_COLOR = (-0.02, 1.02), "#c4cad2", "#e8ebef"
CHARACTER_WIDTH_INCHES = 0.085  # in Matplotlib's default font
SVG_CREATOR = "dyko"


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike
    limits: tuple[ArrayLike, ArrayLike] | None = None  # the low and high ends of each y's interval


@dataclass(frozen=True, eq=False)
class Chart:
    """Series of y against x. A series' color follows from its index, so an empty one keeps its slot."""

    series: Sequence[Series]
    x_title: str
    y_title: str
    x_labels: Sequence[str] = ()  # the tick labels of x = 0, 1, ...
    title: str = ""  # of a standalone figure; a page has its own headings
    has_markers: bool = True
    is_transposed: bool = False  # x runs down the page, and its labels replace the legend
    is_unit_square: bool = False  # both axes span 0 to 1, with the diagonal drawn

    @property
    def is_crowded(self) -> bool:
        return len(self.series) > MAX_DETAILED_SERIES_COUNT and not self.is_transposed

    @property
    def height_px(self) -> int:
        if self.is_transposed:
            return 90 + 32 * len(self.series)
        return max(350 if self.is_unit_square and not self.is_crowded else 400, 22 * len(self.series))

    def get_errors(self, series: Series) -> list[list[float]] | None:
        """Return the lengths of the lower and upper error bars of `series`, if they are drawn."""
        if series.limits is None or self.is_crowded:
            return None
        return [_round_values(abs(np.asarray(limit) - np.asarray(series.y))) for limit in series.limits]


def convert_to_plotly(chart: Chart) -> PlotlyFigure:
    """Return `chart` as the JSON values that `render_plot` takes."""
    x, y = "yx" if chart.is_transposed else "xy"
    traces = []
    for index, series in enumerate(chart.series):
        color, dash = _get_line_style(index)
        trace = {
            "name": escape_plot_text(series.name),
            x: _round_values(series.x),
            y: _round_values(series.y),
            "mode": "lines+markers" if chart.has_markers else "lines",
            "line": {"color": color, "dash": dash},
            "marker": {"size": 8},
        }
        if errors := chart.get_errors(series):
            trace[f"error_{y}"] = {"arrayminus": errors[0], "array": errors[1], "width": 3, "thickness": 1}
        if chart.x_labels:
            trace["hovertemplate"] = f"%{{{y}:.3f}}"
        traces.append(trace)
    x_axis: dict[str, Any] = {"title": {"text": escape_plot_text(chart.x_title)}}
    y_axis: dict[str, Any] = {"title": {"text": escape_plot_text(chart.y_title)}}
    layout = {f"{x}axis": x_axis, f"{y}axis": y_axis, "height": chart.height_px}
    layout["showlegend"] = not chart.is_transposed
    if chart.x_labels:
        x_axis["tickvals"] = list(range(len(chart.x_labels)))
        x_axis["ticktext"] = list(map(escape_plot_text, chart.x_labels))
    if chart.is_transposed:
        x_axis["range"] = [len(chart.x_labels) - 0.5, -0.5]
    if chart.is_unit_square:
        x_axis |= {"range": UNIT_RANGE, "dtick": 0.2, "constrain": "domain"}
        y_axis |= {"range": UNIT_RANGE, "dtick": 0.2, "constrain": "domain", "scaleanchor": "x"}
        line = {"color": GUIDE_COLOR, "width": 1}
        layout["shapes"] = [{"type": "line", "x0": 0, "y0": 0, "x1": 1, "y1": 1, "line": line}]
        if not chart.is_crowded:
            layout["legend"] = {"x": 0.98, "y": 0.03, "xanchor": "right", "yanchor": "bottom"}
    return {"data": traces, "layout": layout}


def create_figure(chart: Chart) -> Figure:
    """Return `chart` as a Matplotlib figure, which pyplot does not manage."""
    from matplotlib.figure import Figure

    height = chart.height_px / 100 + 0.5
    name_width = CHARACTER_WIDTH_INCHES * max(len(series.name) for series in chart.series)
    if chart.is_transposed or chart.is_crowded:
        width = 5 + name_width
    else:
        width = max(height if chart.is_unit_square else 6, 2 + name_width)
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    x, y = "yx" if chart.is_transposed else "xy"
    handles: list[Any] = []
    for index, series in enumerate(chart.series):
        color, dash = _get_line_style(index)
        values: dict[str, Any] = {x: series.x, y: series.y, f"{y}err": chart.get_errors(series)}
        style = "o" * chart.has_markers + DASH_STYLES[dash]
        handles.append(axes.errorbar(**values, fmt=style, color=color, elinewidth=1, markersize=5))
    axes.set(**{f"{x}label": _escape_math(chart.x_title), f"{y}label": _escape_math(chart.y_title)})
    axes.set_title(_escape_math(chart.title), fontsize="medium", loc="left")
    if chart.x_labels:
        axis = axes.yaxis if chart.is_transposed else axes.xaxis
        axis.set_ticks(range(len(chart.x_labels)), list(map(_escape_math, chart.x_labels)))
    if chart.is_unit_square:
        axes.plot((0, 1), (0, 1), color=GUIDE_COLOR, linewidth=1, zorder=1)
        axes.set(xlim=UNIT_RANGE, ylim=UNIT_RANGE, aspect="equal")
    names = [_escape_math(series.name) for series in chart.series]
    if chart.is_transposed:
        axes.set_ylim(len(chart.x_labels) - 0.5, -0.5)
    elif chart.is_crowded:
        figure.legend(handles, names, loc="outside right upper", frameon=False)
    else:
        location: Literal["lower right", "best"] = "lower right" if chart.is_unit_square else "best"
        axes.legend(handles, names, loc=location, frameon=False).set_in_layout(False)
    axes.grid(color=GRID_COLOR)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def write_svg(path: Path, chart: Chart) -> None:
    """Write `chart` to `path`, with editable text. Equal charts give equal files."""
    from matplotlib import rc_context

    with (
        rc_context({"svg.fonttype": "none", "svg.hashsalt": SVG_CREATOR}),
        warnings.catch_warnings(),
        atomic_write(path) as temporary_path,
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the viewer's fonts draw the text
        metadata = {"Creator": SVG_CREATOR, "Date": None}
        create_figure(chart).savefig(temporary_path, format="svg", metadata=metadata)


def is_generated_svg(path: Path) -> bool:
    """Return whether `write_svg` wrote `path`."""
    with path.open("rb") as file:
        return f"<dc:title>{SVG_CREATOR}</dc:title>".encode() in file.read(2000)


def _get_line_style(index: int) -> tuple[str, str]:
    return COLORS[index % len(COLORS)], list(DASH_STYLES)[index // len(COLORS) % len(DASH_STYLES)]


def _escape_math(text: str) -> str:
    return text.replace("$", r"\$")


def _round_values(values: ArrayLike) -> list[float]:
    return list(np.round(np.asarray(values, float), 4).tolist())
