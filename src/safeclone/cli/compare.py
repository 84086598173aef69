"""`safeclone compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from safeclone.cli._options import Json
from safeclone.errors import InputError


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR DIR ...", help="Finished runs.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with charts.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put several runs side by side."""
    if out and out.exists():
        raise InputError(f"{out} already exists. Choose another --out.")

    from safeclone import report
    from safeclone.atomic import replacing
    from safeclone.evaluation import Evidence
    from safeclone.runs.config import read_toml
    from safeclone.runs.folder import CONFIG

    # A folder's own name is enough unless two share it.
    short = [folder.resolve().name for folder in folders]
    names = short if len(set(short)) == len(short) else map(str, folders)
    named = dict(zip(names, folders, strict=True))
    runs = {name: Evidence.read(folder) for name, folder in named.items()}
    if out:
        files = {name: folder / CONFIG for name, folder in named.items()}
        settings = {name: read_toml(file) for name, file in files.items() if file.is_file()}
        with replacing(out) as page:
            report.write_comparison(page, runs, settings)
    if as_json:
        results = {name: evidence.to_json() for name, evidence in runs.items()}
        print(json.dumps({"runs": results, "differences": report.differences(runs)}, indent=2))
    else:
        print(report.comparison_text(runs), *([f"Page: {out}"] if out else []), sep="\n")
