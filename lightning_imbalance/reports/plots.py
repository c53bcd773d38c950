"""The report's charts, as SVG. Their text stays text, so the reader's own fonts show any script."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from lightning_imbalance.reports.results import in_words

Colours = dict[str, Any]
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_SIZE = (5.6, 3.2)
_MOST_NAMED = 30


def colours_for(methods: Sequence[str]) -> Colours:
    """Give each method one colour for the whole report."""
    palette = matplotlib.colormaps["tab10" if len(methods) <= 10 else "tab20"]
    return {method: palette(index % palette.N) for index, method in enumerate(methods)}


def as_svg[**P](draw: Callable[P, Figure]) -> Callable[P, str]:
    """Make a function that draws a figure return its markup."""

    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*args, **kwargs).savefig(
                markup := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None}
            )
        return "<svg" + markup.getvalue().partition("<svg")[2]

    return drawn


def _axes(x_label: str, y_label: str, size: tuple[float, float] = _SIZE) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _short(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    return printable if len(printable) <= 22 else printable[:21] + "…"


def _log_scale(axes: Any) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    low, high = axes.get_ylim()
    axes.yaxis.set_minor_formatter(StrMethodFormatter("{x:g}") if high < 8 * low else NullFormatter())


def _name_classes(axes: Any, names: Sequence[str]) -> None:
    if len(names) <= _MOST_NAMED:
        slanted = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 40 else {}
        axes.set_xticks(range(len(names)), list(map(_short, names)), **slanted)


@as_svg
def class_sizes(counts: pd.Series, what: str) -> Figure:
    """Draw the size of each class, largest first."""
    figure, axes = _axes("classes, from the largest", what)
    if len(counts) <= _MOST_NAMED:
        axes.bar_label(axes.bar(range(len(counts)), counts, color="#5b6b7f"), fontsize=7)
    else:
        axes.stairs(counts, fill=True, color="#5b6b7f")
    _name_classes(axes, list(counts.index))
    return figure


@as_svg
def draws_by_class(draws: pd.DataFrame, colours: Colours) -> Figure:
    """Draw each method's (column's) draws of each class (row) in an epoch."""
    figure, axes = _axes("classes, from the largest", "draws in an epoch")
    for method in draws:
        axes.plot(
            draws[method].to_numpy(), color=colours[method], label=method, marker="." * (len(draws) <= _MOST_NAMED)
        )
    _name_classes(axes, list(draws.index))
    _log_scale(axes)
    figure.legend(loc="outside right upper")
    return figure


@as_svg
def grouped_points(values: dict[str, pd.DataFrame], y_label: str, colours: Colours) -> Figure:
    """Draw each method's mean and standard deviation within each group."""
    figure, axes = _axes("", y_label)
    for index, method in enumerate(colours):
        own = pd.DataFrame({group: table.get(method, pd.Series(dtype=float)) for group, table in values.items()})
        places = np.arange(len(values)) + 0.7 * ((index + 0.5) / len(colours) - 0.5)
        axes.errorbar(places, own.mean(), own.std().fillna(0), fmt="o", color=colours[method], label=method)
    axes.set_xticks(range(len(values)), list(values))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


@as_svg
def bubble_matrix(sizes: pd.DataFrame, shades: pd.DataFrame, shade_label: str) -> Figure:
    """Draw a bubble for each class (row) and method (column). Its area is one score, and its colour another."""
    figure, axes = _axes("", "", (3.2 + 0.85 * sizes.shape[1], 1.2 + 0.3 * len(sizes)))
    columns, rows = np.meshgrid(range(sizes.shape[1]), range(len(sizes)))
    bubbles = axes.scatter(columns - 0.2, rows, 8 + 230 * sizes.fillna(0).to_numpy(), shades.to_numpy(), cmap="viridis")
    for column, row, value in zip(columns.flat, rows.flat, sizes.to_numpy().flat, strict=True):
        axes.text(column + 0.02, row, "-" if np.isnan(value) else f"{value:.2f}", va="center", fontsize=8)
    axes.set(xlim=(-0.6, sizes.shape[1] - 0.4), ylim=(len(sizes) - 0.4, -0.6))
    axes.set_xticks(range(sizes.shape[1]), list(sizes.columns), fontsize=8)
    axes.set_yticks(range(len(sizes)), list(map(_short, sizes.index)))
    axes.xaxis.tick_top()
    axes.spines[:].set_visible(False)
    figure.colorbar(bubbles, label=shade_label, shrink=min(1, 8 / len(sizes)), anchor=(0, 1), aspect=12)
    return figure


@as_svg
def mean_curves(
    table: pd.DataFrame, step: str, x: str, y: str, colours: Colours, log: bool = False, marks: pd.Series | None = None
) -> Figure:
    """Draw each method's mean of ``y`` at each ``step``, with a band for the range. ``marks`` are dotted uprights."""
    figure, axes = _axes(in_words(x), in_words(y))
    for method, own in table.dropna(subset=y).groupby("method", sort=False):
        steps = own.groupby(own[step].to_numpy())
        axes.plot(steps[x].mean(), steps[y].mean(), marker=".", color=colours[method], label=method)
        axes.fill_between(
            steps[x].mean(), steps[y].min(), steps[y].max(), color=colours[method], alpha=0.12, linewidth=0
        )
        if marks is not None and pd.notna(marks.get(method)):
            axes.axvline(marks[method], color=colours[method], linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if log:
        _log_scale(axes)
    figure.legend(loc="outside right upper")
    return figure


@as_svg
def unit_curves(
    curves: dict[str, tuple[np.ndarray, np.ndarray]], x_label: str, y_label: str, colours: Colours, diagonal: bool
) -> Figure:
    """Draw curves within the unit square. One whose name is no method's is dashed, in the colour of its first word."""
    figure, axes = _axes(x_label, y_label)
    if diagonal:
        axes.plot([0, 1], [0, 1], color="#bbb", linewidth=1)
    for name, (x, y) in curves.items():
        style = {"linestyle": "-" if name in colours else "--", "marker": "." * (len(x) <= 20)}
        axes.plot(x, y, color=colours[name.partition(",")[0]], label=name, **style)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    figure.legend(loc="outside right upper")
    return figure
