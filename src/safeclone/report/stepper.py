"""Frames of light vector shapes, which a page plays over a static Matplotlib figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.report.cells import format_value
from safeclone.report.figures import BLUE, data_uri

_UNITS_PER_POINT = 10  # Coordinates are stored as whole numbers of these, to keep pages small.


@dataclass(frozen=True, eq=False)
class Shape:
    """Something to draw, in data coordinates.

    Attributes:
        kind: a polygon is filled lightly; an arrow is a line with a head at its last point.
        xy: one point or `(points, 2)`. A point that is not finite leaves a gap.
        colour: any Matplotlib colour.
        label: its entry in the legend, if it has one.
        size: the width of a line or the diameter of a point, in points.
        axes: another panel of the scene's figure. By default the scene's own axes.
    """

    kind: Literal["line", "polygon", "points", "arrow"]
    xy: ArrayLike
    colour: Any = BLUE
    label: str = ""
    size: float | None = None
    dashed: bool = False
    axes: Axes | None = None


@dataclass(frozen=True, eq=False)
class Frame:
    """The shapes and the named values that are shown at one step."""

    shapes: Sequence[Shape] = ()
    readout: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Scene:
    """One variant of a stepper.

    Attributes:
        axes: its figure is the background, and may be shared by scenes. Shapes do not widen the
            axes' limits, so set those.
        fixed: shapes that every frame shows.
        trails: shapes with one point a frame, which are drawn up to the current frame.
    """

    axes: Axes
    frames: Sequence[Frame]
    fixed: Sequence[Shape] = ()
    trails: Sequence[Shape] = ()


def encode(scenes: Mapping[Any, Scene], selectors: Sequence[str]) -> dict[str, Any]:
    """The scenes as the data that the page's script draws."""
    if not scenes or not all(scene.frames for scene in scenes.values()):
        raise InputError("A stepper needs at least one scene, and each scene at least one frame.")
    backgrounds: list[dict[str, Any]] = []
    numbers: dict[Figure, int] = {}
    styles: dict[tuple[Any, ...], int] = {}
    encoded = []
    for key, scene in scenes.items():
        choice = [str(part) for part in (key if isinstance(key, tuple) else (key,))]
        if len(choice) != len(selectors):
            raise InputError(f"The scene {key!r} needs one choice for each of {list(selectors)}.")
        figure = scene.axes.get_figure(root=True)
        assert figure is not None
        if figure not in numbers:
            if (background := _background(figure)) not in backgrounds:
                backgrounds.append(background)
            numbers[figure] = backgrounds.index(background)

        def shapes(given: Sequence[Shape], scene: Scene = scene, figure: Figure = figure) -> list:
            return [_shape(shape, shape.axes or scene.axes, figure, styles) for shape in given]

        frames = [
            [shapes(frame.shapes), [[str(k), format_value(v)] for k, v in frame.readout.items()]]
            for frame in scene.frames
        ]
        encoded.append({
            "choice": choice, "background": numbers[figure], "frames": frames,
            "fixed": shapes(scene.fixed), "trails": shapes(scene.trails),
        })  # fmt: skip
    return {
        "unit": _UNITS_PER_POINT,
        "backgrounds": backgrounds,
        "styles": list(styles),
        "scenes": encoded,
    }


def _background(figure: Figure) -> dict[str, Any]:
    image = data_uri(figure)  # Rendering settles the layout, so it comes before any measuring.
    return {
        "image": image,
        "size": (figure.get_size_inches() * 72 * _UNITS_PER_POINT).tolist(),
        "panels": [_on_page(figure, axes.bbox.get_points()) for axes in figure.axes],
    }


def _shape(shape: Shape, axes: Axes, figure: Figure, styles: dict[Any, int]) -> list[Any]:
    size = shape.size or (7 if shape.kind == "points" else 1.6)
    colour = to_hex(shape.colour, keep_alpha=True)
    style = (shape.kind, colour, float(size), shape.dashed, shape.label, figure.axes.index(axes))
    points = np.asarray(shape.xy, np.float64).reshape(-1, 2)
    with np.errstate(all="ignore"):
        pixels = axes.transData.transform(points)
    return [styles.setdefault(style, len(styles)), _on_page(figure, pixels)]


def _on_page(figure: Figure, pixels: np.ndarray) -> list[int | None]:
    """Display coordinates as a flat list x, y, x, y, ... with y pointing down."""
    x, y = pixels[:, 0], figure.bbox.height - pixels[:, 1]
    units = np.stack([x, y], axis=1).ravel() * (72 * _UNITS_PER_POINT / figure.dpi)
    finite = np.isfinite(pixels).all(axis=1).repeat(2).tolist()
    values = units.clip(-1e6, 1e6).tolist()
    return [round(value) if ok else None for value, ok in zip(values, finite, strict=True)]
