"""A saturated LQR that needs correcting at few states, where the paper's interleaving stalls."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safeclone import experts, tasks
from safeclone.evaluation import evaluate
from safeclone.evaluation.statistics import interval
from safeclone.experiments.base import Claim, Study
from safeclone.methods import diagnose
from safeclone.report.figures import subplots
from safeclone.task import Task
from safeclone.training import Settings, Trainer

TITLE = "Sparse corrections: imitating a saturated LQR"
PAPER = {"recipe": "paper", "validation_episodes": 0}
RECIPES: dict[str, dict[str, Any]] = {
    "Cloning": {**PAPER, "method": "cloning"},
    "The paper's interleaving": PAPER,
    "Ours: the default recipe": {},
}
QUICK = {"rounds": 3, "iterations": 200, "extra_rounds": 0, "backup_steps": 200}
EPISODES = 1000


def run(study: Study) -> Iterator[Claim]:
    task = tasks.load("double-integrator")
    study.choose(
        "task",
        task.name,
        "The paper gives only the share of corrected states. Our limits and starts give about it.",
    )
    count = study.choose("seeds", 1 if study.quick else 3)
    study.choose("the paper's recipe", Settings(**RECIPES["The paper's interleaving"]).model_dump())
    runs = {
        name: [
            study.cached(
                f"{name}, seed {seed}",
                lambda given={**changes, **(QUICK if study.quick else {}), "seed": seed}: _run(
                    task, given
                ),  # type: ignore[misc]
            )
            for seed in range(count)
        ]
        for name, changes in RECIPES.items()
    }
    teacher = experts.resolve(task)
    assert teacher is not None
    expert = evaluate(task, teacher, episodes=EPISODES)
    study.results = {"runs": runs, "expert": expert.to_json()}

    def safety(name: str) -> str:
        worst = max(run["violating"] for run in runs[name])
        counts = ", ".join(str(run["violating"]) for run in runs[name])
        return f"{counts} of {EPISODES:,} (the worst: at most {interval(worst, EPISODES)[1]:.1%})"

    def mean(name: str, key: str) -> float:
        return float(np.mean([run[key] for run in runs[name]]))

    study.page.heading("Results").table(
        ["Method", "Violating episodes, by seed", "Cost of the safe episodes"],
        [
            ["Expert", f"{expert.violating} of {EPISODES:,}", f"{expert.metrics['cost']:.1f}"],
            *([name, safety(name), f"{mean(name, 'cost'):.1f}"] for name in runs),
        ],
        "The episodes that violate are the costly ones, so a safer policy's mean is higher.",
    )
    _, paper, ours = RECIPES
    figure, axes = subplots()
    for found in runs[paper]:
        axes.plot(10 * np.arange(1, len(found["residuals"]) + 1), found["residuals"], color="C0")
    axes.set(xlabel="DAgger epoch", ylabel="Largest distance to a safe set", ylim=(0, None))
    study.figure(figure, "The paper's interleaving on its own training states.", "sparse-lqr")

    share, tilts = mean(paper, "sparse"), [run["kappa_safety"] for run in runs[paper]]
    yield Claim(
        "Few states need correcting (our test: 0.5% to 3%)",
        "1.5%",
        f"{share:.1%}",
        0.005 <= share <= 0.03,
    )
    yield Claim(
        "The step-consistency condition, κ_S < 1, fails",
        "it fails",
        "κ_S = " + ", ".join("undefined" if tilt is None else f"{tilt:.2g}" for tilt in tilts),
        all(tilt is not None and tilt >= 1 for tilt in tilts),
    )
    yield Claim(
        "Interleaving stalls: episodes still violate",
        "it stalls",
        safety(paper),
        mean(paper, "violating") > 0,
    )
    yield Claim(
        "Ours: the default recipe never violates", "", safety(ours), not mean(ours, "violating")
    )


def _run(task: Task, given: dict[str, Any]) -> dict[str, Any]:
    trainer = Trainer(task, Settings(**given))
    state, residuals, found = trainer.init(), [], {}
    while not trainer.done(state):
        state = trainer.step(state)
        if state.guarded.size:
            residuals.append(float(trainer.distances(state).max()))
    if trainer.settings.corrects and trainer.settings.recipe == "paper":
        labelled, guarded = state.labelled.filled, state.guarded.filled
        targets = np.asarray(trainer.problem.project(labelled[1], guarded))
        found["sparse"] = float(np.mean(np.abs(targets - labelled[1]) > 0))
        found["kappa_safety"] = diagnose(
            trainer.problem,
            state.best,
            labelled,
            guarded,
            loss_gradient=np.asarray(trainer.problem.outputs(state.best, guarded)) - labelled[1],
        )["kappa_safety"]
    result = evaluate(task, trainer.policy(state), episodes=EPISODES)
    return {
        **found,
        "violating": result.violating,
        "cost": result.metrics["cost"],
        "residuals": residuals,
    }
