"""`safeclone track`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from safeclone.cli._options import Json
from safeclone.errors import InputError

if TYPE_CHECKING:
    from safeclone.tasks.racing.track_fit import Fit


def track(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A centre line with widths.")],
    as_json: Json = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGE",
            help="A .png or .svg file to draw in. By default NAME_track.png, or none with --json.",
        ),
    ] = None,
) -> None:
    """Summarise and draw a track file, with the repairs that it needs."""
    if out and out.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--out must end in .png or .svg, but is {out}.")

    from safeclone.cli._output import print_rows
    from safeclone.tasks.racing.track_file import fit_file

    fit = fit_file(file)
    summary = fit.summary()
    if not as_json:
        out = out or Path(f"{file.stem}_track.png")
    if out:
        _draw(fit, file.name, out)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    repairs = [(f"repair {n}", text) for n, text in enumerate(summary["repairs"], start=1)]
    print_rows(
        [
            ("length", "{length:.2f} m, {direction}".format_map(summary)),
            ("in the file", "{file_length:.2f} m, {points:,} points".format_map(summary)),
            ("width", "{min_width:.2f} to {max_width:.2f} m".format_map(summary)),
            ("tightest radius", "{min_radius:.2f} m".format_map(summary)),
            *(repairs or [("repairs", "none")]),
            ("drawing", out),
        ]
    )


def _draw(fit: "Fit", title: str, out: Path) -> None:
    from safeclone.report.figures import render, subplots
    from safeclone.tasks.racing.track_drawing import draw_repairs, draw_track

    figure, axes = subplots(size=(9, 7))
    draw_track(axes, fit.track)
    draw_repairs(axes, fit.centre.points, fit.places)
    axes.set_title(title)
    try:
        out.write_bytes(render(figure, out.suffix[1:].lower()))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
