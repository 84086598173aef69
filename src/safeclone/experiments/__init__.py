"""The papers' tables, figures and toys.

An experiment is a module named after it (`scpo-toy` is `scpo_toy.py`) with a `TITLE` and a
function `run(study)`, which fills in the `Study` and yields a `Claim` for each thing it checks.
"""

import importlib
from os import PathLike
from pathlib import Path

from safeclone.errors import unknown
from safeclone.experiments.base import Claim, Study, conduct

__all__ = ["NAMES", "Claim", "Study", "reproduce"]

NAMES = (
    "ellipse",
    "nine-states",
    "planning",
    "sparse-lqr",
    "racing-ablation",
    "racing-weight",
    "scpo-toy",
    "scpo-regression",
    "scpo-control",
)


def reproduce(name: str, out: str | PathLike[str], *, quick: bool = False) -> list[Claim]:
    """Run an experiment, and write `results.json`, `report.html` and its figures into `out`.

    A run that was stopped carries on from its finished parts when given the same folder.
    """
    if name not in NAMES:
        raise unknown("experiment", name, NAMES)
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return conduct(name, module.TITLE, module.run, Path(out), quick=quick)
