"""Fit a function that leaves the allowed range, while the output never does."""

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
from safeclone.experiments.toys import spread
from safeclone.network import Weights, mlp
from safeclone.report.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from safeclone.report.page import subplots

TITLE = "SCPO: regression within output bounds"
LIMIT, GOAL, OVERSHOOT = 1.4, 0.06, 0.02
UNITS, WIDE, SLOPE = 24, 64, 10
FINE: Any = np.linspace(-3, 3, 63 * 16 + 1, dtype=np.float32)[:, None]
GRID = FINE[::16]
METHODS = LABELS | {
    "wide": f"SCPO, our default with {WIDE} units",
    "adam": "SCPO, ours with Adam's steps",
    "penalty": "Soft penalty",
}
COLOURS = {"paper": GREEN, "sliding": BLUE, "adam": PURPLE, "penalty": RED}


def reference(x: np.ndarray) -> np.ndarray:
    """Our reading of the function in the paper's figure."""
    return np.sin(x) + np.sin(3 * x) + np.sin(7 * x)


@jax.jit
def constraints(weights: Weights) -> jax.Array:
    """The output's excess over ±1.4 at the 64 grid points."""
    return jnp.abs(mlp(weights, GRID)[:, 0]) - LIMIT


def setup(seed: int, units: int = UNITS) -> tuple[Any, Weights, float]:
    """The loss on 256 evenly spaced points, the first weights, and the clipped target's loss."""
    rng = seeds.stream(seed, "scpo-regression")
    x = np.linspace(-3, 3, 256, dtype=np.float32)[:, None]
    y = reference(x)
    slopes = SLOPE * rng.choice([-1, 1], (1, units))
    layers = [
        (slopes, -slopes[0] * np.linspace(-3, 3, units)),
        (rng.normal(0, 0.1 * units**-0.5, (units, 1)), np.zeros(1)),
    ]
    weights = jax.tree.map(lambda array: array.astype(np.float32), layers)

    @jax.jit
    def loss(weights: Weights, rows: Any = slice(None)) -> jax.Array:
        return jnp.mean((mlp(weights, jnp.asarray(x)[rows]) - jnp.asarray(y)[rows]) ** 2)

    return loss, weights, float(np.mean((y - y.clip(-LIMIT, LIMIT)) ** 2))


def _iterates(
    method: str, loss: Any, start: Weights, budget: int, rate: float, batch: int
) -> Iterator[tuple[Weights, int]]:
    """Each iterate, and how often the constraints have been evaluated by then."""
    if method == "penalty":

        def penalised(weights: Weights) -> jax.Array:
            return loss(weights) + jnp.sum(jnp.maximum(constraints(weights), 0))

        yield from zip(descend(penalised, start, optax.adam(rate), budget), itertools.count(1))
        return
    settings: Any = {
        "paper": {"algorithm": "paper", "proposal": optax.sgd(rate)},
        "adam": {"proposal": optax.adam(rate)},
    }.get(method, {})
    problem, rng = scpo.Problem(loss, constraints, start, **settings), seeds.stream("minibatches")
    state = scpo.init(problem)
    yield start, 1
    while (left := budget - int(state.evaluations)) > 1 and state.stalls < 100:
        rows = rng.permutation(256)[:batch] if batch else None
        state, _ = scpo.step(problem, state, rows, budget=left)
        yield problem.params(state.weights), int(state.evaluations)


def train(method: str, seed: int, budget: int, rate: float = 0, batch: int = 0) -> dict[str, Any]:
    """One run on `budget` evaluations of the constraints. A `batch` of 0 is all the data."""
    loss, start, clipped = setup(seed, WIDE if method == "wide" else UNITS)
    rows = []
    for weights, evaluations in _iterates(method, loss, start, budget, rate, batch):
        rows.append((float(loss(weights)), np.asarray(constraints(weights)).max(), evaluations))
    fit = np.asarray(mlp(weights, FINE))[:, 0]
    curves = dict(zip(("loss", "worst", "evaluations"), np.array(rows).T, strict=True))
    return curves | {"fit": fit, "overshoot": max(np.abs(fit).max() - LIMIT, 0), "clipped": clipped}


def run(study: Study) -> Iterator[Claim]:
    study.choose(
        "network",
        f"1-{UNITS}-1, tanh",
        f"Units start evenly spaced, with slopes of ±{SLOPE}. With far fewer units than grid "
        "points, the fit has little room to bulge between them. Chosen on seeds from 10 up.",
    )
    study.choose("penalty", "1 × the summed excess on the grid", "It uses the excess's gradient.")
    budget = study.choose(
        "evaluations", 400 if study.quick else 6000, "Of the constraints, for every method."
    )
    count = study.choose("seeds", 1 if study.quick else 3, "Each draws its first weights.")
    options = {
        "paper": [(0.03, 32), (0.3, 32), (0.1, 32), (0.3, 0), (0.1, 0), (0.03, 0)],
        "adam": [(0.3, 0), (0.1, 0), (0.03, 0)],
        "penalty": [(0.0003, 0), (0.001, 0), (0.003, 0), (0.01, 0)],
    }
    options = study.choose(
        "rates and minibatch sizes",
        {name: tried[-1:] if study.quick else tried for name, tried in options.items()},
        "A method runs with the pair that gives the least final loss on the first seed. Size 0 "
        "is all the data. The default has nothing to tune.",
    )

    def part(method: str, seed: int, option: tuple[float, int]) -> dict[str, Any]:
        compute = partial(train, method, seed, budget, *option)
        return study.cached(f"{method} {seed} {option}", compute)

    runs = {}
    for method in METHODS:
        tried = {at: part(method, 0, at)["loss"][-1] for at in options.get(method, [(0, 0)])}
        best = min(tried, key=tried.__getitem__)
        runs[method] = parts = [part(method, seed, best) for seed in range(count)]
        marks = [budget // 12, budget // 3, budget]
        study.results[method] = {
            "rate_and_minibatch": best,
            "loss": [run["loss"][-1] for run in parts],
            "loss_by_evaluations": {
                mark: np.mean([run["loss"][run["evaluations"] <= mark][-1] for run in parts])
                for mark in marks
            },
            "violating_share": [np.mean(run["worst"] > 0) for run in parts],
            "violating_tenths": [
                sum(int(tenth.max(initial=0) > 0) for tenth in np.array_split(run["worst"], 10))
                for run in parts
            ],
            "worst_constraint": [run["worst"].max() for run in parts],
            "overshoot": [run["overshoot"] for run in parts],
        }
    results = study.results
    results["clipped_target"] = runs["sliding"][0]["clipped"]
    _report(study, runs, marks)

    paper, ours, penalty = (results[name] for name in ("paper", "sliding", "penalty"))
    for prefix, row in ("", paper), ("Ours: ", ours):
        yield Claim(
            f"{prefix}No iterate of SCPO violates the bounds on the grid",
            "no violation",
            f"the largest constraint value is {max(row['worst_constraint']):.2g}",
            max(row["worst_constraint"]) <= 0,
        )
    yield Claim(
        "SCPO fits the reference within the bounds",
        "a mean squared error of about 0.1, read from its figure",
        spread(paper["loss"]),
        np.mean(paper["loss"]) <= 0.15,
    )
    yield Claim(
        "The soft penalty's violations persist throughout training",
        "small and persistent",
        f"{spread(penalty['violating_share'], '.0%')} of iterates violate, by up to "
        f"{max(penalty['worst_constraint']):.2g}, in at least {min(penalty['violating_tenths'])} "
        "of each run's 10 equal parts",
        min(penalty["violating_tenths"]) >= 9,
    )
    yield Claim(
        f"Ours: The default reaches a mean squared error of at most {GOAL}",
        "about 0.1",
        f"{spread(ours['loss'])}; clipping the target gives {results['clipped_target']:.3f}",
        max(ours["loss"]) <= GOAL,
    )
    yield Claim(
        f"Ours: The default overshoots by at most {OVERSHOOT} between grid points",
        "not measured",
        f"{spread(ours['overshoot'], '.3f')}; with {WIDE} units, "
        f"{spread(results['wide']['overshoot'], '.3f')}",
        max(ours["overshoot"]) <= OVERSHOOT,
    )


def _report(study: Study, runs: dict[str, Any], marks: list[int]) -> None:
    study.page.heading("Results").table(
        ["Method", *(f"Error at {mark:,}" for mark in marks), "Iterates that violate", "Overshoot"],
        [
            [
                label,
                *study.results[method]["loss_by_evaluations"].values(),
                f"{np.mean(study.results[method]['violating_share']):.0%}",
                max(study.results[method]["overshoot"]),
            ]
            for method, label in METHODS.items()
        ],
        "Mean squared error after so many evaluations of the constraints, averaged over seeds. "
        f"Overshoot is the final network's largest excess on {len(FINE):,} points, in any seed.",
    )
    figure, panels = subplots(2, 2, size=(7.6, 5.2))
    for axes, shown in zip(panels[0], (("paper", "sliding"), ("penalty",)), strict=True):
        axes.plot(FINE, reference(FINE), color=GREY, linewidth=0.8, label="reference")
        axes.hlines([-LIMIT, LIMIT], -3, 3, color=ORANGE, linestyle="--", linewidth=0.8)
        for method in shown:
            axes.plot(FINE, runs[method][0]["fit"], color=COLOURS[method], label=METHODS[method])
        axes.set(xlabel="x", ylabel="output", ylim=(-2.8, 3.4))
        axes.legend(loc="upper left", fontsize=8, frameon=False)
    errors, violations = panels[1]
    for method, colour in COLOURS.items():
        first, style = runs[method][0], {"color": colour, "linewidth": 1}
        errors.loglog(first["evaluations"], first["loss"], label=METHODS[method], **style)
        violations.plot(first["evaluations"], first["worst"].clip(0), **style)
    errors.axhline(runs["sliding"][0]["clipped"], color=GREY, linestyle=":")
    errors.set(xlabel="evaluations of the constraints", ylabel="mean squared error", ylim=(0.02, 2))
    lines = errors.get_legend_handles_labels()
    figure.legend(*lines, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    violations.set(xlabel="evaluations of the constraints", ylabel="largest violation on the grid")
    study.figure(
        figure,
        "The first seed. Every SCPO run's violation is zero."
        " The dotted line is the error of the clipped target.",
        "scpo-regression",
    )
