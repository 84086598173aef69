"""What a sweep found: one table, with a row for each combination and its seeds together."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeclone.atomic import replacing
from safeclone.errors import InputError, RunError
from safeclone.evaluation import Evidence
from safeclone.report import differences
from safeclone.report.page import Page
from safeclone.runs.folder import REPORT, write_json

SWEEP = "sweep.json"
LEGEND = (
    "Banks show the violating episodes of each finished seed. Metrics cover the safe nominal "
    "episodes, as mean ± SD over the seeds."
)


@dataclass(frozen=True)
class Outcome:
    """One run of a sweep: its varied `values`, and either its `evidence` or an `error`."""

    folder: Path
    values: dict[str, Any]
    evidence: Evidence | None
    error: Exception | None = None

    @property
    def cause(self) -> str | None:
        """Why the run failed, if it did."""
        if isinstance(self.error, InputError | RunError):
            return str(self.error)
        return None if self.error is None else f"{type(self.error).__name__}: {self.error}"

    def to_json(self) -> dict[str, Any]:
        data = {"run": self.folder.name, "values": self.values, "error": self.cause}
        if self.evidence:
            counts = ("episodes", "violating", "violation_upper_95")
            banks = self.evidence.banks.items()
            data["banks"] = {name: {key: getattr(b, key) for key in counts} for name, b in banks}
            data["metrics"] = self.evidence.nominal.metrics
        return data


@dataclass(frozen=True)
class Sweep:
    """The runs of a sweep that have ended, in the order of its grid."""

    folder: Path
    outcomes: list[Outcome]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.evidence is None]

    def table(self) -> list[list[str]]:
        """The header, and a row for each combination of the settings other than the seed."""
        rows = [_row(group) for group in self._groups()]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        header = [title for _, title in columns]
        return [header, *([row.get(column, "-") for column in columns] for row in rows)]

    def remarks(self) -> list[str]:
        """Each failure with its cause, and each row that was not judged as the first was."""
        remarks = [f"{outcome.folder.name} failed: {outcome.cause}" for outcome in self.failed]
        leaders: list[tuple[str, Evidence]] = []
        for group in self._groups():
            leaders += [(run.folder.name, run.evidence) for run in group if run.evidence][:1]
        for other in leaders[1:]:
            remarks += differences(dict([leaders[0], other]))
        return remarks

    def to_json(self) -> dict[str, Any]:
        """Plain data, with an entry for each run."""
        return {"format": 1, "runs": [outcome.to_json() for outcome in self.outcomes]}

    def save(self) -> None:
        """Write `sweep.json`, and the table as a page once there is one."""
        write_json(self.folder / SWEEP, self.to_json())
        if not self.outcomes:
            return
        header, *rows = self.table()
        page = Page("Sweep").heading("Results").table(header, rows, LEGEND)
        for remark in self.remarks():
            page.text(remark, "warn")
        with replacing(self.folder / REPORT) as path:
            page.write(path)

    def _groups(self) -> list[list[Outcome]]:
        groups: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(repr(outcome.values | {"seed": None}), []).append(outcome)
        return list(groups.values())


def _row(group: list[Outcome]) -> dict[tuple[str, str], str]:
    """Cells by the kind and title of their column, since a bank may share a metric's name."""
    row = {("setting", key): str(v) for key, v in group[0].values.items() if key != "seed"}
    finished = [outcome.evidence for outcome in group if outcome.evidence]
    row["count", "finished"] = f"{len(finished)} of {len(group)}"
    if not finished:
        return row
    for name, bank in finished[0].banks.items():
        counts = " / ".join(f"{run.banks[name].violating:,}" for run in finished)
        row["bank", name] = f"{counts} of {bank.episodes:,}"
    for name, measure in finished[0].nominal.measures.items():
        values = [v for run in finished if (v := run.nominal.metrics[name]) is not None]
        title = f"{name} ({measure.unit})" if measure.unit else name
        row["metric", title] = _spread(values, len(finished))
    return row


def _spread(values: list[float], seeds: int) -> str:
    if not values:
        return "none"
    text = f"{statistics.fmean(values):.4g}"
    text += f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
    return text + (f" ({len(values)} of {seeds} seeds)" if len(values) < seeds else "")
