"""`safeclone export`."""

from pathlib import Path
from typing import Annotated

import typer

from safeclone.cli._options import RunFolder


def export(
    folder: RunFolder,
    c: Annotated[Path, typer.Option("--c", metavar="FOLDER", help="Where the C files go.")],
    prefix: Annotated[
        str, typer.Option(metavar="NAME", help="Begins the names of the files and functions.")
    ] = "policy",
) -> None:
    """Write a run's policy as dependency-free C."""
    from safeclone.runs.run import load_policy

    for path in load_policy(folder).export_c(c, prefix):
        print(path)
