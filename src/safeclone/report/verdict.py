"""The two parts of the report that someone signs: what was found, and what was not looked at."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from safeclone.evaluation.counterexamples import Search
from safeclone.evaluation.evidence import Evidence
from safeclone.evaluation.results import Evaluation, describe
from safeclone.evaluation.statistics import percent_at_most
from safeclone.report import wording
from safeclone.report.cells import Cell, Tone
from safeclone.report.page import Page
from safeclone.report.wording import counted
from safeclone.rollout import NOMINAL
from safeclone.task import Task


def add_verdict(page: Page, evidence: Evidence) -> None:
    """The finding, each bank's count and bound, and performance beside the expert's."""
    title, text, tone = headline(evidence)
    page.heading("Verdict").text(text, tone, title=title).cards(_cards(evidence))
    for name, bank in evidence.banks.items():
        for warning in bank.warnings:
            page.text(f"{name}: {warning}", "warn")
        if bank.not_finite:
            ended = counted(bank.not_finite, "episode")
            page.text(f"{name}: a value that is not finite ends {ended}.", "bad")

    rows = [(Cell(name, detail=_conditions(bank)), bank) for name, bank in evidence.banks.items()]
    if (same := evidence.expert) is not None:
        few = f"the first {counted(same.expert.episodes, 'nominal start')}"
        rows += [(Cell("expert", detail=few), same.expert)]
        rows += [(Cell("policy", detail="the same starts as the expert"), same.policy)]
    names = list(evidence.nominal.measures)
    page.table(
        ["Bank", "Violating", "Rate at most", *(wording.spaced(name, True) for name in names)],
        [
            [
                label,
                replace(wording.violations(result), detail=""),
                percent_at_most(result.violation_upper_95),
                *(wording.measured(result.measures.get(name), result) for name in names),
            ]
            for label, result in rows
        ],
        "An episode violates if it breaks a constraint at any step. The rate is the one-sided 95% "
        "Clopper-Pearson bound. Metrics cover the episodes that do not violate.",
    )


def headline(evidence: Evidence) -> tuple[str, str, Tone]:
    """The main finding, the rest in two or three sentences, and how worrying they are."""
    nominal, search = evidence.nominal, evidence.search
    others = {name: bank for name, bank in evidence.banks.items() if name != "nominal"}
    failing = [f"{n} ({wording.violations(b).value})" for n, b in others.items() if b.violating]
    episodes = counted(nominal.episodes, "nominal episode")
    sentences = [
        f"The true rate is at most {percent_at_most(nominal.violation_upper_95)}, with 95% "
        "confidence.",
        f"Other banks show violations: {', '.join(failing)}."
        if failing
        else "No other bank shows a violation.",
    ]
    if search.policy_failed:
        sentences.append(_failures(search))
    elif search.counterexamples:
        sentences.append(
            "The search found failures only where the backup could not recover either."
        )
    text = " ".join(sentences)
    if nominal.violating:
        return f"The policy violates in {nominal.violating:,} of {episodes}", text, "bad"
    worrying = failing or search.policy_failed or not search.sampled
    return f"No violation in {episodes}", text, "warn" if worrying else "good"


def _failures(search: Search) -> str:
    own = search.policy_failures
    if not (search.violating if own is None else own):
        return "The search found a rare start in the operating range from which the policy fails."
    starts = f"{search.violating:,} of {counted(search.sampled, 'start')}"
    avoidable = "" if own is None else f", and the backup could have saved {own:,} of those"
    return f"Across the whole operating range the policy fails from {starts}{avoidable}."


def _cards(evidence: Evidence) -> dict[str, Cell]:
    results = evidence.banks.values()
    violating = sum(bank.violating for bank in results)
    total = f"of {counted(sum(bank.episodes for bank in results), 'episode')}"
    cards = {"Violations in all banks": Cell(violating, "bad" if violating else "good", total)}
    for name, measure in islice(evidence.nominal.measures.items(), 1):
        same = evidence.expert
        # A metric depends on the starts, so the expert is only ever set beside the same ones.
        ratio = same and _ratio(same.policy.metrics[name], same.expert.metrics[name])
        detail = f"{ratio:.3f} × the expert's" if ratio else "on nominal starts"
        cards[wording.spaced(name, True)] = replace(
            wording.measured(measure, evidence.nominal), detail=detail
        )
    limits = {each.kind: each for each in evidence.stress.tolerances}
    if limits and not evidence.stress.baseline:
        noise, delay = (wording.withstood(limits[kind]) for kind in ("action noise", "delay"))
        cards["Action noise withstood"] = Cell(noise, detail=f"delay: {delay}")
    return cards | {"Counterexample": wording.search_outcome(evidence.search)}


def _ratio(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours and theirs and ours > 0 and theirs > 0 else None


def _conditions(bank: Evaluation) -> str:
    disturbance = "undisturbed" if bank.disturbance == NOMINAL else describe(bank.disturbance)
    return f"{counted(bank.steps, 'step')}, {disturbance}"


def add_limits(page: Page, task: Task, evidence: Evidence) -> None:
    """What a reader must not conclude from this page."""
    page.heading("What this does not cover").bullets(_limits(task, evidence))


def _limits(task: Task, evidence: Evidence) -> Iterator[str]:
    system, steps = task.system, max(bank.steps for bank in evidence.banks.values())
    yield (
        "The real system. Every figure comes from the task's simulator, and whatever that leaves "
        "out is untested."
    )
    yield (
        "A proof. Each bound is a measured rate. It holds for starts and disturbances that are "
        "drawn as its bank's are, and the 95% applies to each bank alone."
    )
    yield (
        f"Anything after {counted(steps, 'step')} ({steps * system.dt:g} s), or between two "
        f"steps: constraints are checked every {system.dt:g} s."
    )
    yield (
        "States outside the operating range. Inside it, a search that finds no counterexample "
        "does not show that there is none."
    )
    yield (
        "Disturbances that act together, or that are biased or correlated in time, unless a bank "
        "has them. The stress test finds its limits by bisection, from few episodes."
    )
    if not system.params:
        yield "Model error: the system declares no parameters that could be varied."
    if evidence.stress.untested:
        yield f"Error in these parameters: {', '.join(evidence.stress.untested)}."
    if system.preference_names:
        names = ", ".join(system.preference_names)
        yield f"Preferences ({names}). Breaking one does not count as a violation."
    if evidence.search.policy_failures is None:
        yield "Whether a failing start could have been saved at all: no backup was asked."
    elif task.terminal is None:
        yield (
            f"The backup beyond its horizon of {counted(task.horizon, 'step')}. With no terminal "
            "constraint, a start that counts as recoverable may still be lost later."
        )
    if evidence.search.policy_failures is not None and system.model is not system.step:
        yield "The backup on the simulator. What it could have saved is judged on a simpler model."
    if evidence.expert is None:
        yield "How the policy performs against an expert: none was run."
    yield (
        "The exported C and ONNX files, and their timing on the target. The evaluate command "
        "can run the same banks on those files."
    )
