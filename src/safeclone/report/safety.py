"""`report.html`: can this policy go on the vehicle? The verdict first, then the evidence."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from safeclone.evaluation.evidence import Evidence
from safeclone.evaluation.measures import scaled
from safeclone.evaluation.tolerance import Tolerance, Trial
from safeclone.policy import Policy
from safeclone.report import charts, episodes, wording
from safeclone.report.cells import Cell, format_value
from safeclone.report.figures import style
from safeclone.report.page import Page
from safeclone.report.training import add_training
from safeclone.report.verdict import add_limits, add_verdict
from safeclone.report.wording import counted
from safeclone.rollout import Trajectories
from safeclone.task import Task

COUNTEREXAMPLES = "counterexamples"

_MAX_CHARTS, _MAX_OVERVIEWS, _MAX_REPLAYS, _MAX_CONSTRAINT_ROWS = 12, 4, 6, 40


def write_report(
    path: str | PathLike[str],
    task: Task,
    policy: Policy,
    evidence: Evidence,
    training: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Write the page, and beside it a folder `counterexamples` with the search's start files.

    Args:
        training: the trainer's summary. `history` is drawn, and the rest is listed.
        settings: listed as given.
    """
    files = evidence.search.save(Path(path).parent / COUNTEREXAMPLES)
    digest = _digest(policy)
    page = Page(
        f"Safety report: {task.name}",
        f"Policy {digest[:12]}, with no filter, simulated from starts that training never saw.",
    )
    with style():
        add_verdict(page, evidence)
        _episodes(page, task, evidence)
        _margins(page, task, evidence)
        _stress(page, evidence)
        _search(page, task, evidence, files)
        add_limits(page, task, evidence)
        add_training(page, training or {})
        _setup(page, task, policy, digest, evidence)
        _provenance(page, evidence, settings or {})
    return page.write(path)


def _digest(policy: Policy) -> str:
    """The SHA-256 of the policy's file, which ties this page to it."""
    with tempfile.TemporaryDirectory() as folder:
        policy.save(Path(folder, "policy"))
        return hashlib.sha256(Path(folder, "policy").read_bytes()).hexdigest()


def _episodes(page: Page, task: Task, evidence: Evidence) -> None:
    kept = {name: bank for name, bank in evidence.banks.items() if bank.worst is not None}
    if not kept:
        return
    page.heading("Episodes").text(
        "The first few episodes of each bank, and its worst. Safe ones are blue, with the nearest "
        "misses marked in orange. A violating episode is red, and ends in a cross."
    )
    first = sorted(kept, key=lambda name: (name != "nominal", not kept[name].violating))
    for name in first[:_MAX_OVERVIEWS]:
        bank = kept[name]
        figure = episodes.overview(task, bank.typical, bank.worst)
        page.figure(figure, f"{name}: {bank.violating:,} of {bank.episodes:,} violate.")

    worst: dict[str, Trajectories] = {}
    for number, found in list(enumerate(evidence.search.counterexamples, start=1))[:2]:
        worst[f"Counterexample {number}: {found.verdict}"] = found.episode
    for name in sorted(kept, key=lambda name: not kept[name].violating):
        worst[f"Worst of the bank {name}"] = kept[name].worst[:1]
    page.heading("Replay", 3).stepper(
        {name: episodes.replay(task, each) for name, each in islice(worst.items(), _MAX_REPLAYS)},
        "The lower panel follows the constraint that the episode comes nearest to, or breaks.",
        selectors=["Episode"],
        interval=float(np.clip(task.system.dt, 0.03, 0.2)),
    )


def _margins(page: Page, task: Task, evidence: Evidence) -> None:
    page.heading("Margins").text(
        "A margin is the distance from a constraint, in that constraint's own unit. Below zero "
        "it is broken. Each episode counts with its least margin, up to its first violation."
    )
    names, banks = task.system.constraint_names, evidence.banks
    least = np.array(
        [[bank.margins[name].least for name in names] for bank in banks.values()], float
    )
    ended = [sum(bank.margins[name].violating for bank in banks.values()) for name in names]
    nearest = scaled(task.system, np.nan_to_num(least, nan=np.inf)).min(axis=0)
    tightest = np.lexsort([nearest, np.negative(ended)])

    def cells(name: str) -> Iterator[Cell]:
        for margin in (bank.margins[name] for bank in banks.values()):
            if margin.violating:
                yield Cell(margin.least, "bad", f"ends {counted(margin.violating, 'episode')}")
            else:
                median = format_value(margin.percentiles.get("50"))
                yield Cell(margin.least, detail=f"median {median}")

    shown = [names[index] for index in tightest[:_MAX_CONSTRAINT_ROWS]]
    rest = f" The other {len(names) - len(shown)} are in metrics.json." * (len(names) > len(shown))
    page.table(
        ["Constraint", *banks],
        [[name, *cells(name)] for name in shown],
        f"The least margin in each bank, tightest constraint first.{rest}",
    )
    if evidence.nominal.least_margins is not None:
        page.text(
            "Each curve gives the share of a bank's episodes that come at least so near. Its dot "
            "is the worst episode, and the roomiest 10% are left out."
        )
        for index in tightest[:_MAX_CHARTS]:
            chart = charts.margin_chart(banks, index, names[index])
            page.figure(chart, f"Margins to the constraint “{names[index]}”.")


def _stress(page: Page, evidence: Evidence) -> None:
    stress = evidence.stress
    page.heading("What breaks it").text(
        f"One disturbance at a time, from {counted(stress.episodes, 'nominal start')} for "
        f"{counted(stress.steps, 'step')}. Undisturbed, {stress.baseline:,} of them violate, so a "
        f"level breaks the policy if it gives {counted(stress.threshold, 'violation')} or more."
    )
    if not stress.tolerances:
        page.text("The policy already fails undisturbed, so no disturbance was tried.", "bad")
        return

    def cell(tolerance: Tolerance, trial: Trial | None, otherwise: Cell) -> Cell:
        if trial is None:
            return otherwise
        return Cell(wording.level(tolerance, trial), detail=counted(trial.violating, "violation"))

    page.table(
        ["Disturbance", "Withstands", "Breaks at"],
        [
            [
                each.name,
                cell(each, each.holds, Cell("none", "warn")),
                cell(each, each.breaks, Cell("not broken")),
            ]
            for each in stress.tolerances
        ],
        "Action noise is a standard deviation, as a share of half the action's range. Sensor "
        "noise is one too, as a share of each signal's typical change in a step. A parameter is "
        "multiplied by the factor shown.",
    )


def _search(page: Page, task: Task, evidence: Evidence, files: list[Path]) -> None:
    search = evidence.search
    text = (
        f"From {counted(search.sampled, 'start')} drawn across the operating range, "
        f"{search.violating:,} episodes violate within {counted(search.steps, 'step')}."
    )
    if search.policy_failures is not None and search.violating:
        text += f" The backup could have recovered from {search.policy_failures:,} of those."
    if search.unsafe_starts:
        text += f" Another {search.unsafe_starts:,} were left out, being unsafe to begin with."
    if search.refined:
        text += (
            f" Then {counted(search.refined, 'refined start')} were tried around the nearest "
            "misses: each inside the bounding box of the drawn starts, and about as near to one "
            "of them as they are to each other."
        )
    page.heading("Worst start").text(text)
    findings = {path.name: each for path, each in zip(files, search.counterexamples, strict=True)}
    if search.closest is not None:
        findings["Nearest miss"] = search.closest
    if not findings:
        return
    found = findings.values()
    rows: list[list[Any]] = [
        ["Outcome", *(Cell(f.verdict, "bad" if f.blames_policy else "") for f in found)],
        ["Constraint", *(f.constraint or "the state is not finite" for f in found)],
        ["Margin", *(Cell(f.margin, detail=f"at step {f.step:,}") for f in found)],
        ["Origin", *(f.origin for f in found)],
    ]
    rows += [[wording.labelled(s), *(f.start[s.name] for f in found)] for s in task.system.states]
    page.table(["", *findings], rows)
    if files:
        page.text("To replay one, in the run's folder (with --task FILE for your own task):")
        steps = f" --steps {search.steps}" * (search.steps != evidence.nominal.steps)
        page.code(f"safeclone evaluate . --starts {COUNTEREXAMPLES}/{files[0].name}{steps}")


def _setup(page: Page, task: Task, policy: Policy, digest: str, evidence: Evidence) -> None:
    system = task.system
    limits = zip(system.actions, system.low, system.high, strict=True)
    facts = {
        "states": [wording.labelled(signal) for signal in system.states],
        "actions": [f"{wording.labelled(s)} from {low:g} to {high:g}" for s, low, high in limits],
        "time step": f"{system.dt:g} s",
        "parameters": system.params or None,
        "weights": sum(np.size(array) for array in policy.weights.values()),
        "SHA-256 of policy.safetensors": digest,
    }
    page.heading("Setup").table([], facts.items())
    if described := [(n, b.description) for n, b in evidence.banks.items() if b.description]:
        page.heading("Banks", 3).table([], described)


def _provenance(page: Page, evidence: Evidence, settings: Mapping[str, Any]) -> None:
    if settings:
        page.heading("Settings", 3).table([], wording.exact(settings).items())
    page.heading("Versions", 3).text(", ".join(map(" ".join, evidence.versions.items())))
