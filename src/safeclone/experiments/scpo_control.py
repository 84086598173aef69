"""A double integrator imitates a harmful teacher and a good one, from a stabilising backup."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from safeclone import scpo, seeds
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.scpo_runs import LABELS, descend
from safeclone.experts.lqr import lqr
from safeclone.report.figures import BLUE, GREEN, GREY, ORANGE, RED
from safeclone.report.page import Frame, Scene, Shape, subplots
from safeclone.rollout import rollout
from safeclone.system import System

TITLE = "SCPO: imitation from a stabilising backup"
DT, BOUND, FORCE = 0.2, 3.5, 7.0
A, B = np.array([[1, DT], [0, 1]], np.float32), np.array([[DT**2 / 2], [DT]], np.float32)
BACKUP = np.array([[1.0, 0.6]], np.float32)
TEACHERS = {
    "diverging": np.array([[-0.5, -0.5]], np.float32),
    "LQR": lqr(A, B, np.eye(2), 1)[0].astype(np.float32),
}
METHODS = LABELS | {"cloning": "Plain cloning"}
COLOURS = {"paper": GREEN, "sliding": BLUE, "cloning": RED}
SHOWN = np.array([[2.0, 0.5], [-1.5, 1.0], [-0.5, -1.0]], np.float32)
EPISODE, DRAWN, ARRIVED = 300, 70, 0.01


def double_integrator() -> System:
    """Position and velocity within ±3.5, driven by an acceleration within ±7."""
    return System(
        step=lambda x, u: jnp.sum(A * x[None], axis=1) + B[:, 0] * u[0],
        constraints=lambda x: {
            "position": jnp.stack([x[0], -x[0]]) - BOUND,
            "velocity": jnp.stack([x[1], -x[1]]) - BOUND,
        },
        action_limits=(-FORCE, FORCE),
        starts=([-2, -1], [2, 1]),
        operating_range=([-2.5, -2.5], [2.5, 2.5]),
        states=["position", "velocity"],
        actions=["acceleration"],
        dt=DT,
    )


class Setup:
    """The policy, its constraints, and the states for training and for judging."""

    def __init__(self, study: Study) -> None:
        choose, quick = study.choose, study.quick
        self.system = system = double_integrator()
        choose("plant", f"step {DT} s, states within ±{BOUND}, input within ±{FORCE}")
        choose("gains K of u = -Kx", {"backup": BACKUP.astype(float).round(3)[0]} | {
            name: gain.astype(float).round(3)[0] for name, gain in TEACHERS.items()
        }, "The cost is the sum of |x|² + u², for which the LQR teacher is optimal.")  # fmt: skip
        backup = partial(_linear, BACKUP)
        value = scpo.cost_to_go(system, backup, [0, 0], np.eye(2) + BACKUP.T @ BACKUP)
        values = jax.jit(jax.vmap(value))
        level = float(values(np.array([[2.0, 1], [2, -1]])).max())
        inner = choose("backup's region", 0.003, "V there, over the largest V of any start.")
        self.residual = scpo.Residual(system, backup, value, inner * level)

        rings, rays = choose("constraint starts", (5, 12) if quick else (10, 32), "Rings × rays.")
        turns = (np.arange(rays)[None] + 0.382 * np.arange(rings)[:, None]) * 2 * np.pi / rays
        ring = np.stack([np.cos(turns), np.sin(turns)], axis=2).reshape(-1, 2)
        heights = np.geomspace(2 * inner, 1, rings).repeat(rays) * level
        self.starts = ring * np.sqrt(heights / np.asarray(values(ring)))[:, None]
        self.steps = choose("constraint steps", 4, "The length of each checked rollout.")
        self.fraction = choose("fraction", 0.5, "Of the backup's decrease in V, at every step.")
        self.constraints = self.residual.constraints(self.starts, self.steps, self.fraction)

        self.epochs = 3 if quick else 25
        self.per_epoch = choose("SCPO steps an epoch", 2, "Full batch.")
        self.cloning_steps = choose("cloning steps an epoch", 40, "Adam at 0.003, full batch.")
        self.paper_steps = choose(
            "paper's steps an epoch", 4 if quick else 16, "Its steps are cheaper."
        )
        self.paper_rates = choose(
            "paper's rates",
            [0.003] if quick else [0.001, 0.003, 0.01, 0.03],
            "Of plain gradient steps. The run with the least imitation loss is shown.",
        )
        self.data: Any = system.sample_range(seeds.stream(0, "scpo-control"), choose("labels", 512))
        unseen = system.sample_starts(seeds.stream("evaluation", "scpo"), 100 if quick else 1000)
        self.unseen = np.concatenate([SHOWN, unseen])
        self.policy = self.residual.policy(self.residual.weights)

    def judge(self, controller: Any) -> dict[str, Any]:
        """Drive from the starts that are drawn in the report, and from the unseen ones."""
        episodes = rollout(self.system, controller, self.unseen, EPISODE)
        paths, episodes = episodes.states[: len(SHOWN), : DRAWN + 1], episodes[len(SHOWN) :]
        good = ~episodes.violating & (np.abs(episodes.states[:, -1]).max(axis=1) < ARRIVED)
        cost = (episodes.states[:, :-1] ** 2).sum((1, 2)) + (episodes.actions**2).sum((1, 2))
        return {"paths": paths, "converged": good.sum(), "cost": cost.mean(dtype=float)}

    def train(self, teacher: str, method: str) -> dict[str, Any]:
        """Each measure at epoch 0 and after every epoch, and the worst of all the iterates."""
        labels = -self.data @ TEACHERS[teacher].T

        @jax.jit
        def loss(weights: Any) -> Any:
            actions = jax.vmap(self.residual.act, (None, 0))(weights, self.data)
            return jnp.mean((actions - labels) ** 2)

        start = self.residual.weights
        count = {"cloning": self.cloning_steps, "paper": self.paper_steps}.get(
            method, self.per_epoch
        )
        if method == "cloning":
            iterates = descend(loss, start, optax.adam(3e-3), count * self.epochs)
        else:
            proposals = [optax.sgd(rate) for rate in self.paper_rates]
            problem = partial(scpo.Problem, loss, self.constraints, start, algorithm=method)
            runs = [
                list(_iterates(problem(proposal=proposal), count * self.epochs))
                for proposal in (proposals if method == "paper" else [None])
            ]
            iterates = iter(min(runs, key=lambda run: float(loss(run[-1]))))
        rows, worst = [], -np.inf
        for index, weights in enumerate(itertools.chain([start], iterates)):
            worst = max(worst, _worst(self.constraints(weights)))
            if index % count == 0:
                rows.append(self.judge(self.policy.with_weights(weights)) | {"loss": loss(weights)})
        return {key: np.array([row[key] for row in rows]) for key in rows[0]} | {"worst": worst}


def _linear(gain: np.ndarray, state: Any) -> Any:
    return -jnp.sum(gain * state[None], axis=1)


def _worst(values: dict[str, Any]) -> float:
    return max(float(np.asarray(part).max()) for part in values.values())


def _iterates(problem: scpo.Problem, steps: int) -> Iterator[Any]:
    state = scpo.init(problem)
    for _ in range(steps):
        if state.stalls < 10:
            state, _ = scpo.step(problem, state)
        yield problem.params(state.weights)


def run(study: Study) -> Iterator[Claim]:
    setup = Setup(study)
    fixed = {
        name: setup.judge(lambda states, gain=gain: -states @ gain.T)
        for name, gain in ({"backup": BACKUP} | TEACHERS).items()
    }
    runs = {
        (teacher, method): study.cached(
            f"{teacher} {method}", partial(setup.train, teacher, method)
        )
        for teacher in TEACHERS
        for method in METHODS
    }
    count = len(setup.unseen) - len(SHOWN)
    gap = fixed["backup"]["cost"] - fixed["LQR"]["cost"]
    summary = {
        key: {
            "loss_fall": 1 - part["loss"][-1] / part["loss"][0],
            "fewest_converged": part["converged"].min(),
            "gap_closed": (fixed["backup"]["cost"] - part["cost"][-1]) / gap,
            "worst_constraint": part["worst"],
        }
        for key, part in runs.items()
    }
    teacher_margin = _worst(
        setup.residual.margins(
            partial(_linear, TEACHERS["LQR"]), setup.starts, setup.steps, setup.fraction
        )
    )
    study.results["cost"] = {name: fixed[name]["cost"] for name in ("backup", "LQR")}
    study.results["lqr_worst_constraint"] = teacher_margin
    for (teacher, method), part in runs.items():
        curves = {name: part[name] for name in ("loss", "converged", "cost")}
        study.results.setdefault(teacher, {})[method] = summary[teacher, method] | curves
    _report(study, runs, summary, fixed, count)

    for method, prefix, least in ("paper", "", 0.0), ("sliding", "Ours: ", 0.1):
        bad = summary["diverging", method]
        worst = max(summary[teacher, method]["worst_constraint"] for teacher in TEACHERS)
        fewest = min(summary[teacher, method]["fewest_converged"] for teacher in TEACHERS)
        yield Claim(
            f"{prefix}The policy moves toward the diverging teacher"
            + (f", by at least {least:.0%} of the loss" if least else ""),
            "shown in the rollouts",
            f"the imitation loss falls {bad['loss_fall']:.1%}",
            bad["loss_fall"] > least,
        )
        yield Claim(
            f"{prefix}At every epoch, with either teacher, every rollout converges within bounds",
            "3 of 3 that are shown",
            f"at least {fewest:,} of {count:,} unseen starts",
            fewest == count,
        )
        yield Claim(
            f"{prefix}Every iterate meets the input, invariance and Lyapunov constraints",
            "proved, for valid bounds",
            f"the largest value is {worst:.2g}",
            worst <= 0,
        )
    closed = {method: summary["LQR", method]["gap_closed"] for method in LABELS}
    yield Claim(
        "Ours: With the LQR teacher, which meets the constraints, 90% of the gap in cost closes",
        "not measured",
        f"{closed['sliding']:.1%} (the paper's algorithm: {closed['paper']:.1%}); the teacher's "
        f"largest constraint value is {teacher_margin:.2g}",
        closed["sliding"] >= 0.9 and teacher_margin <= 0,
    )
    cloned = runs["diverging", "cloning"]["converged"][-1]
    yield Claim(
        "Ours: Plain cloning of the diverging teacher diverges",
        "not run",
        f"{cloned:,} of {count:,} unseen starts converge at the last epoch",
        cloned < count / 2,
    )


def _report(study: Study, runs: Any, summary: Any, fixed: Any, count: int) -> None:
    page = study.page.heading("Rollouts by epoch")
    scenes = {}
    _, axes = subplots(size=(5.2, 4.4))
    axes.set(xlim=(-BOUND, BOUND), ylim=(-BOUND, BOUND), xlabel="position", ylabel="velocity")
    for method, teacher in itertools.product(("sliding", "paper", "cloning"), TEACHERS):
        part = runs[teacher, method]
        frames = [
            Frame(
                [Shape("line", _joined(paths), BLUE, "trained policy", 2)],
                {"Epoch": epoch, "Imitation loss": loss, f"Converged, of {count:,}": converged},
            )
            for epoch, (paths, loss, converged) in enumerate(
                zip(part["paths"], part["loss"].tolist(), part["converged"].tolist(), strict=True)
            )
        ]
        scenes[METHODS[method], teacher] = Scene(axes, frames, [
            Shape("line", _joined(fixed["backup"]["paths"]), GREY, "backup", 1),
            Shape("line", _joined(fixed[teacher]["paths"]), ORANGE, "teacher", dashed=True),
            Shape("points", SHOWN, "black", "start", 5),
        ])  # fmt: skip
    caption = f"The first {DRAWN * DT:.0f} s from three starts. The edges are the state's bounds."
    page.stepper(scenes, caption, selectors=("Method", "Teacher"), interval=0.3)

    page.heading("Results").table(
        ["Teacher", "Method", "Loss falls", "Fewest converged", "Gap closed", "Worst constraint"],
        [
            [
                teacher,
                METHODS[method],
                f"{row['loss_fall']:.1%}",
                f"{row['fewest_converged']:,} of {count:,}",
                f"{row['gap_closed']:.1%}" if teacher == "LQR" else "",
                row["worst_constraint"],
            ]
            for (teacher, method), row in summary.items()
        ],
        f"An episode converges if it stays within bounds and ends within {ARRIVED} of the origin "
        f"after {EPISODE * DT:.0f} s. The gap is the backup's mean cost less the LQR teacher's.",
    )
    figure, panels = subplots(2, 2, size=(8, 5.6))
    for (phase, curve), teacher in zip(panels.T, TEACHERS, strict=True):
        phase.plot(*_joined(fixed["backup"]["paths"]).T, color=GREY, lw=0.7, label="backup")
        phase.plot(*_joined(fixed[teacher]["paths"]).T, "--", color=ORANGE, label="teacher")
        last = _joined(runs[teacher, "sliding"]["paths"][-1])
        phase.plot(*last.T, color=BLUE, lw=1.1, label=METHODS["sliding"])
        phase.set(xlim=(-3, 3), ylim=(-2.4, 2.4), xlabel="position", ylabel="velocity")
        phase.set_title(f"The {teacher} teacher")
        for method, label in METHODS.items():
            loss = runs[teacher, method]["loss"]
            curve.plot(loss / loss[0], color=COLOURS[method], label=label)
        curve.set(xlabel="epoch", ylabel="imitation loss over the backup's", ylim=(-0.02, 1.02))
    panels[0, 1].legend(fontsize=8, frameon=False)
    panels[1, 1].legend(fontsize=8, frameon=False)
    study.figure(figure, "Rollouts after the last epoch, and the loss by epoch.", "scpo-control")


def _joined(paths: np.ndarray) -> np.ndarray:
    """Several paths as one line with gaps."""
    return np.pad(paths, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)
