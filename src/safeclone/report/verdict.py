"""The two parts of the report that someone signs: what was found, and what was not looked at."""

from collections.abc import Iterator

from safeclone.evaluation.evidence import Evidence
from safeclone.evaluation.statistics import percent_at_most
from safeclone.report import wording
from safeclone.report.cells import Cell, Tone
from safeclone.report.page import Page
from safeclone.report.wording import counted
from safeclone.task import Task


def add_verdict(page: Page, evidence: Evidence) -> None:
    """A sentence, each bank's count and bound, and performance beside the expert's."""
    page.heading("Verdict").text(*headline(evidence))
    cards = {}
    for name, bank in evidence.banks.items():
        cell = wording.violations(bank)
        detail = f"of {bank.episodes:,}: {cell.detail}"
        cards[f"Violations, {name}"] = Cell(bank.violating, cell.tone, detail)
    page.cards(cards | {"Counterexample": wording.search_outcome(evidence.search)})
    for name, bank in evidence.banks.items():
        for warning in bank.warnings:
            page.text(f"{name}: {warning}", "warn")
        if bank.not_finite:
            ended = counted(bank.not_finite, "episode")
            page.text(f"{name}: a value that is not finite ends {ended}.", "bad")

    rows = {f"Policy, {name}": bank for name, bank in evidence.banks.items()}
    if evidence.expert is not None:
        few = counted(evidence.expert.expert.episodes, "nominal start")
        rows |= {
            f"Expert, {few}": evidence.expert.expert,
            "Policy, same starts": evidence.expert.policy,
        }
    names = list(evidence.nominal.measures)
    page.table(
        ["", "Violating", *names],
        [
            [label, wording.violations(r), *(wording.measured(r.measures.get(n), r) for n in names)]
            for label, r in rows.items()
        ],
        "“At most” is the one-sided 95% Clopper-Pearson bound on the share of episodes that "
        "violate. Metrics cover the episodes that do not.",
    )


def headline(evidence: Evidence) -> tuple[str, Tone]:
    """The findings in two or three sentences, and how worrying they are."""
    nominal, search = evidence.nominal, evidence.search
    bound = f"at most {percent_at_most(nominal.violation_upper_95)}, with 95% confidence"
    failing = [name for name, bank in evidence.banks.items() if bank.violating]
    if nominal.violating:
        text = (
            f"The policy violates its constraints in {nominal.violating:,} of "
            f"{counted(nominal.episodes, 'nominal episode')}. Its true rate is {bound}."
        )
    else:
        text = (
            f"No violation in {counted(nominal.episodes, 'nominal episode')}: the true rate is "
            f"{bound}. "
        )
        text += (
            f"Other banks show violations: {', '.join(failing)}."
            if failing
            else "No other bank shows one."
        )
    if search.policy_failed:
        text += " The search found a start in the operating range from which the policy fails."
    elif search.counterexamples:
        text += " The search found failures only where the backup could not recover either."
    if nominal.violating:
        return text, "bad"
    return text, "warn" if failing or search.policy_failed else "good"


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
    if evidence.expert is None:
        yield "How the policy performs against an expert: none was run."
    yield (
        "The exported C and ONNX files, and their timing on the target. The evaluate command "
        "can run the same banks on those files."
    )
