"""What every experiment shares: claims, chosen settings, resuming, and the two output files."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from safeclone.atomic import write_atomically
from safeclone.experiments import parts
from safeclone.report.figures import style
from safeclone.report.page import Cell, Page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """A statement, the paper's figure for it, ours, and whether our run bears it out.

    A paper's claim is judged on the paper's algorithm. An improvement of ours is a claim of its
    own, whose text starts with "Ours:".
    """

    claim: str
    paper: str
    ours: str
    held: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "held", bool(self.held))


@dataclass
class Study:
    """One run of an experiment, which the experiment fills in.

    Attributes:
        quick: run a version of a few seconds, whose figures need not match the paper's.
        page: the report. The claims and the chosen settings are added to it.
        results: goes into `results.json`. Arrays become lists, and NaN becomes null.
    """

    folder: Path
    quick: bool
    page: Page
    results: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def choose(self, name: str, value: T, why: str = "") -> T:
        """Record a setting that the paper leaves open, and return it."""
        self.settings[name], self.reasons[name] = _plain(value), why
        return value

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, or what it gave in an earlier run with the settings chosen so far.

        The value is any nest of dicts (with string keys), lists, numbers, strings and arrays.
        Tuples come back as lists, and JAX arrays as NumPy's.
        """

        def announced() -> Any:
            log.info("Running %s", name)
            return compute()

        return parts.cached(self.folder, name, self.settings, announced)

    def figure(self, figure: "Figure", caption: str, name: str) -> None:
        """Put a figure in the report, and save it beside the report as `name`.png."""
        self.page.figure(figure, caption, name)


class _Report(Page):
    def open_with(self, claims: list[Claim], quick: bool) -> None:
        """Put the claims, which are known last, first."""
        body, self._blocks = self._blocks, []
        self.heading("Claims")
        if quick:
            self.text("This is the quick version: too short a run to judge the paper by.", "warn")
        verdicts = {True: Cell("yes", tone="good"), False: Cell("no", tone="bad")}
        self.table(
            ["Claim", "Paper", "Ours", "Held"],
            [[claim.claim, claim.paper, claim.ours, verdicts[claim.held]] for claim in claims],
        )
        self._blocks += body


def conduct(
    name: str, title: str, run: Callable[[Study], Iterable[Claim]], folder: Path, *, quick: bool
) -> list[Claim]:
    """Carry out `run` in `folder`, and write `results.json` and `report.html` there."""
    with parts.occupy(folder, name, quick), style(), jax.default_matmul_precision("highest"):
        page = _Report(title, f"safeclone reproduce {name}" + " --quick" * quick)
        study = Study(folder, quick, page)
        claims = list(run(study))
        results = {
            "format": FORMAT,
            "version": version("safeclone"),
            "experiment": name,
            "quick": quick,
            "claims": [asdict(claim) for claim in claims],
            "settings": study.settings,
            "results": _plain(study.results),
        }
        write_atomically(folder / "results.json", json.dumps(results, indent=2).encode())
        page.open_with(claims, quick)
        if study.settings:
            page.heading("Settings that we chose").table(
                ["Setting", "Value", "Why"],
                [[key, value, study.reasons[key]] for key, value in study.settings.items()],
            )
        page.write(folder / "report.html")
    return claims


def _plain(value: Any) -> Any:
    """`value` as strict JSON."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "__array__"):
        return _plain(np.asarray(value).tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
