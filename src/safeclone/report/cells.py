"""Values as the text that pages and terminals show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

Tone = Literal["", "good", "warn", "bad"]


@dataclass(frozen=True)
class Cell:
    """A value in a table or on a card, with a colour and a line of small print."""

    value: Any
    tone: Tone = ""
    detail: str = ""


def as_cell(value: Any) -> Cell:
    """`value` as a cell whose value is text."""
    cell = value if isinstance(value, Cell) else Cell(value)
    return Cell(format_value(cell.value), cell.tone, cell.detail)


def format_value(value: Any) -> str:
    """Numbers to four digits, counts with separators, and a dash for what is missing."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case Integral():
            return f"{value:,}"
        case Real() if math.isnan(value):
            return "–"
        case Real():
            return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e7 else f"{value:.4g}"
        case Mapping():
            return "; ".join(f"{key}: {format_value(item)}" for key, item in value.items())
        case list() | tuple():
            return ", ".join(map(format_value, value))
    return str(value)
