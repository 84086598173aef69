"""Matplotlib figures in the pages' style, and their conversion to images. No pyplot."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.collections import Collection, QuadMesh
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, LogFormatterMathtext

BLUE, ORANGE, GREEN, PURPLE, RED, GREY = COLOURS = (
    "#2166ac", "#e08214", "#1b8a5a", "#8e5bb5", "#c62828", "#6b7684",
)  # fmt: skip

_STYLE: Any = {
    "font.size": 9,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.formatter.use_mathtext": False,
    "xtick.color": "#48525e",
    "ytick.color": "#48525e",
    "legend.frameon": False,
    "text.parse_math": False,
    "text.usetex": False,
    "savefig.bbox": "standard",
    "svg.fonttype": "none",
    "svg.hashsalt": "safeclone",
}

# An image inherits nothing from the page. These fonts are no wider than the one of the layout.
_PAGE_FONT = (
    b'text{font-family:-apple-system,"Segoe UI",Inter,Roboto,"Liberation Sans",sans-serif'
    b"!important}"
)


@contextmanager
def style() -> Iterator[None]:
    """Figures that are made inside this block have the pages' look, and parse no mathtext."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so Matplotlib's own font need not have every glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def subplots(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (4.4, 3.0), **options: Any
) -> tuple[Figure, Any]:
    """A figure of `size` inches and its axes. Two of the default size fit side by side."""
    with style():
        figure = Figure(figsize=size, layout="constrained")
        return figure, figure.subplots(rows, columns, **options)


def render(figure: Figure, kind: str) -> bytes:
    """The figure as `"svg"` or `"png"`. Text is drawn as written: `$` is a dollar sign."""
    with style():
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                    axis.set_major_formatter("{x:g}")
                if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
                    axis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
        for artist in figure.findobj():
            if isinstance(artist, Text):
                artist.set_parse_math(False)
                artist.set_text(printable(artist.get_text()))
            elif isinstance(artist, QuadMesh) or (
                isinstance(artist, Collection) and len(artist.get_offsets()) > 2000  # type: ignore[arg-type]
            ):
                artist.set_rasterized(True)
        buffer = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if kind == "svg" else None
        figure.savefig(buffer, format=kind, dpi=150, metadata=metadata)
    return buffer.getvalue()


def data_uri(figure: Figure) -> str:
    """The figure as the source of an image, inside which nothing can run or load."""
    image = render(figure, "svg").replace(b"</style>", _PAGE_FONT + b"</style>", 1)
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()


def printable(text: str) -> str:
    """Text without control characters, which XML cannot hold and a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def short(text: str, limit: int = 48) -> str:
    """A name that fits in a figure, cut in the middle if it must be."""
    half = (limit - 1) // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"
