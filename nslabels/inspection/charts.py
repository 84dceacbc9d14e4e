"""The report's charts, as inline SVG whose colours follow the page's light or dark theme."""

import io
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

import matplotlib
import numpy as np
import pyarrow as pa
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nslabels.inspection.short_names import short_names
from nslabels.stats import wilson_interval

# Stand-ins, which become the page's CSS variables.
_INK = "#010101"
_GRID = "#020202"
_MAIN = "#030303"
_OTHER = "#040404"
_BAD = "#050505"
_VARIABLES = {_INK: "--muted", _GRID: "--line", _MAIN: "--accent", _OTHER: "--other", _BAD: "--bad"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nslabels",
    "text.parse_math": False,
    "font.size": 9,
    "axes.axisbelow": True,
    "axes.edgecolor": _GRID,
    "grid.color": _GRID,
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
    "ytick.major.pad": 6,
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.spines.left"], False),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}
_INCHES = (3.9, 2.9)  # narrow enough that its text stays legible on a phone
_MAX_BARS = 14
_MAX_FLOWS = 10
_MAX_NAME = 18  # characters


def _chart[**Arguments](draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, Markup]:
    """Turn a function that draws on axes into one that returns SVG."""

    @wraps(draw)
    def svg(*arguments: Arguments.args, **options: Arguments.kwargs) -> Markup:
        buffer = io.StringIO()
        with matplotlib.rc_context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE)
            figure = Figure(_INCHES, layout="constrained")
            axes = figure.subplots()
            draw(axes, *arguments, **options)
            if axes.get_legend_handles_labels()[0]:
                figure.legend(loc="outside upper right", ncols=3, handlelength=1, columnspacing=1, borderaxespad=0)
            figure.savefig(buffer, format="svg", transparent=True)
        text = re.sub(r"(?s)\A.*?(?=<svg)|<metadata>.*?</metadata>|<style.*?</style>", "", buffer.getvalue())
        text = re.sub(
            r"(fill|stroke): (#0(\d)0\3[0]\3)", lambda found: f"{found[1]}: var({_VARIABLES[found[2]]})", text
        )
        return Markup(text)

    return svg


def _percent(axes: Axes, which: str) -> None:
    getattr(axes, f"{which}axis").set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))
    getattr(axes, f"{which}axis").set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x" if which == "x" else "y")


def _column(table: pa.Table, name: str) -> np.ndarray:
    return np.array(table[name].to_pylist(), float)


@_chart
def accuracy(axes: Axes, models: dict[str, tuple[float, float, float]]) -> None:
    """Draw the newest models' accuracies, each with the ends of its interval."""
    names = list(models)[-_MAX_BARS:]
    values, low, high = np.array([models[name] for name in names]).T
    places = np.arange(len(names))
    axes.hlines(places, low, high, _OTHER, linewidth=2)
    axes.plot(values, places, "o", color=_MAIN, markersize=5, clip_on=False)
    axes.set_yticks(places, short_names(names, _MAX_NAME))
    axes.set_ylim(len(names) - 0.5, -0.5)
    _percent(axes, "x")


@_chart
def trend(axes: Axes, iterations: pa.Table) -> None:
    x = _column(iterations, "iteration")
    size = 5 if len(iterations) < 30 else 0
    for name, label, colour in (
        ("conf", "Confidence", _OTHER),
        ("accuracy", "Right, if known", _MAIN),
        ("flip_rate", "Flipped", _BAD),
    ):
        if iterations[name].null_count < len(iterations):
            axes.plot(x, _column(iterations, name), "o-", color=colour, label=label, markersize=size, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Iteration", ylim=(0, 1))
    _percent(axes, "y")


@_chart
def confidences(axes: Axes, shares: dict[int, np.ndarray]) -> None:
    """Draw the histograms of one or two iterations, the newest last."""
    colours = [_OTHER, _MAIN][-len(shares) :]
    for index, ((number, values), colour) in enumerate(zip(shares.items(), colours, strict=True)):
        width = 0.84 / len(values) / len(shares)
        left = (np.arange(len(values)) + 0.08) / len(values) + index * width
        axes.bar(left, values, width, align="edge", color=colour, label=f"Iteration {number}")
    axes.set(xlabel="Confidence", xlim=(0, 1))
    _percent(axes, "y")


@_chart
def reliability(axes: Axes, confs: np.ndarray, correct: np.ndarray) -> None:
    """Draw a reliability diagram: accuracy against mean confidence, in ten bins."""
    n, hits, total_conf = (
        np.histogram(confs, 10, (0, 1), weights=each)[0] for each in (None, correct.astype(int), confs)
    )
    filled = n > 0
    n = n[filled]
    hits = hits[filled]
    conf = total_conf[filled] / n
    low, high = np.array([wilson_interval(*pair) for pair in zip(hits, n, strict=True)]).T
    axes.plot([0, 1], [0, 1], "--", color=_INK, linewidth=0.8, label="Calibrated")
    axes.vlines(conf, low, high, _OTHER, linewidth=2)
    axes.plot(conf, hits / n, "o-", color=_MAIN, markersize=5, label="Accuracy", clip_on=False)
    axes.set(xlabel="Confidence", xlim=(0, 1), ylim=(0, 1))
    _percent(axes, "y")


@_chart
def balance(axes: Axes, classes: pa.Table) -> None:
    counts = {"Pool": _column(classes, "pool"), "Manifest, with repeats": _column(classes, "samples")}
    series = {name: values / values.sum() for name, values in counts.items() if values.any()}
    places = np.arange(len(classes))
    few = len(classes) <= _MAX_BARS
    for index, ((name, shares), colour) in enumerate(zip(series.items(), (_OTHER, _MAIN), strict=False)):
        if few:
            height = 0.8 / len(series)
            axes.barh(places - 0.4 + index * height, shares, height, align="edge", color=colour, label=name)
        else:
            axes.plot(places + 1, shares, color=colour, label=name, drawstyle="steps-mid", linewidth=1.2)
    if few:
        axes.set_yticks(places, short_names(classes["label"].to_pylist(), _MAX_NAME))
        axes.set_ylim(len(classes) - 0.5, -0.5)
    else:
        axes.set(xlabel="Classes, from the commonest in the pool", ylim=(0, None))
    _percent(axes, "x" if few else "y")


@_chart
def flows(axes: Axes, rows: pa.Table) -> None:
    rows = rows.slice(0, _MAX_FLOWS)
    fixed, broke, total = (_column(rows, name) for name in ("fixed", "broke", "images"))
    places = np.arange(len(rows))
    left = np.zeros(len(rows))
    judged = (fixed + broke).any()
    for values, label, colour in (
        (fixed, "Fixed", _MAIN),
        (broke, "Broke", _BAD),
        (total - fixed - broke, "Unknown, or still wrong", _OTHER),
    ):
        if values.any():
            axes.barh(places, values, 0.7, left, color=colour, label=label if judged else None)
            left = left + values
    names = short_names(rows["label_a"].to_pylist() + rows["label_b"].to_pylist(), 12)
    axes.set_yticks(places, [f"{a} → {b}" for a, b in zip(names, names[len(rows) :], strict=False)])
    axes.set(xlabel="Images", ylim=(max(len(rows), 5) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="x")
