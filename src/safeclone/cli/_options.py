"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from safeclone.errors import InputError

TaskName = Annotated[
    str, typer.Argument(help="A built-in task, such as racing, or a file.py that defines task().")
]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
OwnTask = Annotated[
    str | None,
    typer.Option(metavar="FILE.py", help="The task's file. A run folder never causes an import."),
]
TrackFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A centre line with widths.")]
Data = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A log to imitate: CSV, npz or a Minari data set."),
]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="A settings file.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="One setting. It overrides --config."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def pairs(option: str, given: list[str] | None) -> dict[str, str]:
    """The uses of a repeatable NAME=VALUE option."""
    found: dict[str, str] = {}
    for text in given or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
        if name in found:
            raise InputError(f"{option} gives {name} twice.")
        found[name] = value
    return found
