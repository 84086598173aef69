"""Several runs side by side, from their `metrics.json` files alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from safeclone.errors import InputError
from safeclone.evaluation.evidence import Evidence
from safeclone.evaluation.results import Evaluation
from safeclone.report import charts, wording
from safeclone.report.cells import Cell, as_cell
from safeclone.report.figures import printable, style
from safeclone.report.page import Page

MAX_RUNS = 64

Runs = Mapping[str, Evidence]
Rows = list[list[Any]]

_BOUNDS = "“At most” is a one-sided 95% bound. Metrics cover the nominal episodes that are safe."


def write_comparison(
    path: str | PathLike[str], runs: Runs, settings: Mapping[str, Mapping[str, Any]] | None = None
) -> Path:
    """A page that compares runs, given by name. It lists the `settings` that differ."""
    page = Page("Comparison of runs").heading("Results")
    for reason in differences(runs):
        page.text(reason, "warn")
    header = ["", *runs]
    page.table(header, _results(runs), _BOUNDS)
    page.heading("Violation rates").text(
        "Lines are two-sided 95% intervals. They cover the choice of starts, not the luck of a "
        "training seed: to compare methods, train each with several seeds."
    )
    with style():
        for bank in _bank_names(runs)[:8]:
            results = {name: run.banks[bank] for name, run in runs.items() if bank in run.banks}
            page.figure(charts.rate_chart(bank, results), f"The bank {bank}.")
    page.heading("Least nominal margin").table(header, _margins(runs))
    page.heading("Disturbance withstood").table(header, _tolerances(runs))
    flat = [wording.exact((settings or {}).get(name, {})) for name in runs]
    if rows := [row for row in _aligned(flat) if any(value != row[1] for value in row[2:])]:
        page.heading("Settings that differ").table(header, rows)
    return page.write(path)


def comparison_text(runs: Runs) -> str:
    """The main results as a plain table, and any reason that the runs are not comparable."""
    reasons = differences(runs)

    def text(value: Any) -> str:
        cell = as_cell(value)
        plain = f"{cell.value} ({cell.detail})" if cell.detail else cell.value
        return printable(plain).replace("\n", " ")

    def lines(rows: Sequence[Sequence[str]]) -> list[str]:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    table = [[text(value) for value in row] for row in [["", *runs], *_results(runs)]]
    layouts = lines(table), lines(list(zip(*table, strict=True)))
    narrower = min(layouts, key=lambda layout: max(map(len, layout)))
    return "\n".join([*narrower, "", _BOUNDS, *map(text, reasons)])


def differences(runs: Runs) -> list[str]:
    """A sentence for each run that was not judged as the first was. Empty if all are comparable."""
    if not 1 <= len(runs) <= MAX_RUNS:
        raise InputError(f"A comparison takes 1 to {MAX_RUNS} runs, not {len(runs)}.")
    (first, reference), *others = runs.items()
    found = {name: list(_differences(reference, run)) for name, run in others}
    return [
        f"{name} is not comparable with {first}: {'; '.join(reasons)}."
        for name, reasons in found.items()
        if reasons
    ]


def _differences(first: Evidence, other: Evidence) -> Iterator[str]:
    if first.task != other.task:
        yield f"its task is {other.task!r}, not {first.task!r}"
        return
    if len(first.plant) != len(other.plant) or not np.allclose(first.plant, other.plant, 1e-3, 0):
        yield "its dynamics, constraints or operating range differ"
        return
    for name in (name for name in first.banks if name in other.banks):
        one, two = first.banks[name], other.banks[name]
        if (one.episodes, one.steps) != (two.episodes, two.steps):
            yield (
                f"its bank {name} has {two.episodes:,} episodes of {two.steps:,} steps, not "
                f"{one.episodes:,} of {one.steps:,}"
            )
        elif (one.starts_digest, one.disturbance) != (two.starts_digest, two.disturbance):
            yield f"its bank {name} has other starts or disturbances"


def _bank_names(runs: Runs) -> list[str]:
    return list(dict.fromkeys(name for run in runs.values() for name in run.banks))


def _results(runs: Runs) -> Rows:
    def each(cells: Callable[[Evidence], Mapping[str, Any]]) -> Rows:
        return _aligned([cells(run) for run in runs.values()])

    def metrics(result: Evaluation) -> dict[str, Cell]:
        return {wording.spaced(n): wording.measured(m, result) for n, m in result.measures.items()}

    return [
        *each(lambda run: {name: wording.violations(bank) for name, bank in run.banks.items()}),
        *each(lambda run: metrics(run.nominal)),
        *each(lambda run: {"counterexample": wording.search_outcome(run.search)}),
    ]


def _margins(runs: Runs) -> Rows:
    return _aligned([
        {n: Cell(m.least, "bad" if m.violating else "") for n, m in run.nominal.margins.items()}
        for run in runs.values()
    ])  # fmt: skip


def _tolerances(runs: Runs) -> Rows:
    return _aligned([
        {t.name: wording.withstood(t) for t in run.stress.tolerances}
        for run in runs.values()
    ])  # fmt: skip


def _aligned(columns: Sequence[Mapping[str, Any]]) -> Rows:
    """A row for every name that any column has."""
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name) for column in columns)] for name in names]
