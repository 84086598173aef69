"""Charts of margins, training curves and violation rates."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from safeclone.evaluation.results import Evaluation
from safeclone.evaluation.statistics import interval
from safeclone.report.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, short, subplots
from safeclone.report.wording import spaced

_BANK_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, GREY)
_MAIN_CURVES = ("loss", "corrected", "validation_rate")


def margin_chart(banks: Mapping[str, Evaluation], index: int, name: str) -> Figure:
    """For each bank, the share of episodes that come at least so near to one constraint."""
    figure, axes = _small(name)
    lines = {}
    for (bank, result), colour in zip(banks.items(), _BANK_COLOURS, strict=False):
        margins = np.sort(result.least_margins[:, index])
        margins = margins[np.isfinite(margins)]
        if len(margins):
            ranks = np.unique(np.geomspace(1, max(0.9 * len(margins), 1), 300).round().astype(int))
            (lines[bank],) = axes.plot(
                margins[ranks - 1],
                ranks / len(margins),
                color=colour,
                drawstyle="steps-post",
                linewidth=1.3,
                marker="o",
                markevery=[0],
                markersize=3,
                zorder=3 if bank == "nominal" else 2,
            )
    axes.axvline(0, color=RED, linewidth=0.8)
    axes.set_xlim(axes.get_xlim())
    axes.axvspan(axes.get_xlim()[0], 0, color=RED, alpha=0.07, linewidth=0)
    axes.set_ylim(0.7 / max(len(result.least_margins) for result in banks.values()), 1.2)
    axes.set(yscale="log", xlabel="least margin in the episode", ylabel="episodes at or below")
    _as_percent(axes.yaxis)
    axes.legend(lines.values(), map(short, lines), loc="best", fontsize=8)
    return figure


def training_charts(history: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Figure]]:
    """A curve over the rounds for each number in the history, with validation as a rate."""
    rows = [dict(row) for row in history]
    for row in rows:
        if row.get("validation_episodes") and row.get("validation_violating") is not None:
            row["validation_rate"] = row.pop("validation_violating") / row.pop(
                "validation_episodes"
            )
    rounds = [row.pop("round", number) for number, row in enumerate(rows)]
    names = dict.fromkeys(name for row in rows for name in row if _is_number(row[name]))
    # No violation in any round is worth showing, unlike a count that a method never uses.
    used = [name for name in names if name == "validation_rate" or any(r.get(name) for r in rows)]
    for name in sorted(used, key=lambda name: name not in _MAIN_CURVES):
        values = np.array([row[name] if _is_number(row.get(name)) else np.nan for row in rows])
        figure, axes = _small(spaced(name), 2.8)
        axes.plot(rounds, values, marker="o" if len(rows) < 40 else "", ms=3.5, clip_on=False)
        axes.set(xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if np.nanmax(values) > 30 * np.nanmin(values) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_minor_locator(NullLocator())
        elif np.nanmin(values) >= 0:
            axes.set_ylim(0, 1.08 * np.nanmax(values) or 0.01)
        if name in ("corrected", "validation_rate"):
            _as_percent(axes.yaxis)
        yield name, figure


def rate_chart(bank: str, results: Mapping[str, Evaluation]) -> Figure:
    """Each run's violation rate on one bank, with its two-sided 95% interval."""
    figure, axes = subplots(size=(4.4, 0.9 + 0.3 * len(results)))
    for row, result in enumerate(results.values()):
        colour = RED if result.violating else GREEN
        axes.plot(interval(result.violating, result.episodes), [row, row], color=colour)
        axes.plot(result.violating / result.episodes, row, "o", color=colour, clip_on=False)
    axes.set_yticks(range(len(results)), [short(name, 24) for name in results])
    axes.set(title=short(bank), xlabel="episodes that violate", ylim=(len(results) - 0.5, -0.5))
    axes.set_xscale("symlog", linthresh=1e-4, linscale=0.6)
    axes.set_xlim(0, 1)
    _as_percent(axes.xaxis)
    return figure


def _small(title: str, width: float = 4.2) -> tuple[Figure, Axes]:
    """A chart with fixed margins, which draws in half the time of a solved layout."""
    figure, axes = subplots(size=(width, 1.3 + 0.28 * width))
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.35 / width + 0.08, right=0.97, top=0.88, bottom=0.21)
    axes.set_title(short(title))
    axes.locator_params(nbins=5)
    return figure, axes


def _as_percent(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    axis.set_minor_locator(NullLocator())


def _is_number(value: Any) -> bool:
    return (
        isinstance(value, Real) and not isinstance(value, bool) and bool(np.isfinite(float(value)))
    )
