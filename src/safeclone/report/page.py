"""One HTML file that needs no network and reads well on a phone and on paper.

Every string that is given to a `Page` is text, never markup.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jinja2
from matplotlib.figure import Figure

from safeclone.errors import InputError
from safeclone.report.cells import Cell, Tone, as_cell
from safeclone.report.figures import data_uri, render, subplots
from safeclone.report.stepper import Frame, Scene, Shape, encode

__all__ = ["Cell", "Frame", "Page", "Scene", "Shape", "subplots"]

_THIRD_INCHES, _HALF_INCHES = 3.0, 4.8


class Page:
    """A page that is built from top to bottom. Each method returns the page."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle
        self._blocks: list[dict[str, Any]] = []
        self._images: dict[str, bytes] = {}

    def heading(self, text: str, level: int = 2) -> Self:
        """Begin a section (level 2), which is listed at the top, or a part of one (level 3)."""
        return self._add("heading", text=text, level=2 if level <= 2 else 3)

    def text(self, text: str, tone: Tone = "", *, title: str = "") -> Self:
        """A paragraph, under a bold `title` if given. With a `tone` it is in a coloured box."""
        return self._add("text", text=text, tone=tone, title=title)

    def code(self, text: str) -> Self:
        """A command or other literal text."""
        return self._add("code", text=text)

    def bullets(self, items: Iterable[str]) -> Self:
        """A list."""
        return self._add("bullets", entries=list(items))

    def cards(self, cards: Mapping[str, Any]) -> Self:
        """A row of headline figures, each a value or a `Cell`, by name."""
        return self._add("cards", cards=[(name, as_cell(value)) for name, value in cards.items()])

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[Any]], caption: str = ""
    ) -> Self:
        """A table of text, numbers or `Cell`s. An empty header is left out."""
        cells = [[as_cell(value) for value in row] for row in rows]
        return self._add("table", header=list(header), rows=cells, caption=caption)

    def figure(self, figure: Figure, caption: str = "", name: str | None = None) -> Self:
        """A figure as it is now. With a `name`, `write` also saves `name.png` beside the page.

        Neighbours of at most 4.8 inches stand two to a row on a wide screen, and of 3 three.
        """
        if name is not None:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"A figure's name must be a plain file name, not {name!r}.")
            self._images[name.removesuffix(".png") + ".png"] = render(figure, "png")
        width, height = figure.get_size_inches()
        span = "third" if width <= _THIRD_INCHES else "half" if width <= _HALF_INCHES else "whole"
        return self._add(
            "figure",
            source=data_uri(figure),
            caption=caption,
            span=span,
            size=(round(width * 110), round(height * 110)),
        )

    def stepper(
        self,
        scenes: Scene | Mapping[Any, Scene],
        caption: str = "",
        *,
        selectors: Sequence[str] = ("Variant",),
        interval: float = 0.1,
    ) -> Self:
        """Frames that the reader steps or plays through. It opens on the last frame.

        Args:
            scenes: one scene, or variants by name. With several `selectors`, each name is a
                tuple that has one choice for each.
            selectors: the labels of the menus that choose a variant.
            interval: seconds a frame while playing.
        """
        data = encode({"": scenes} if isinstance(scenes, Scene) else scenes, selectors)
        data |= {"selectors": list(selectors), "interval": interval}
        return self._add("stepper", data=data, caption=caption)

    def html(self) -> str:
        """The whole page."""
        return _template().render(title=self.title, subtitle=self.subtitle, blocks=self._blocks)

    def write(self, path: str | PathLike[str]) -> Path:
        """Save the page, and its named figures beside it."""
        path = Path(path)
        content = self.html().encode(errors="replace")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        for name, image in self._images.items():
            path.with_name(name).write_bytes(image)
        return path

    def _add(self, kind: str, **fields: Any) -> Self:
        self._blocks.append({"kind": kind, **fields})
        return self


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safeclone.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")
