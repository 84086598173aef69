"""Learning constrained optimal plans for a double integrator, from gradients and projections."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax

from safeclone import seeds
from safeclone.evaluation import upper_bound
from safeclone.evaluation.statistics import percent_at_most
from safeclone.experiments import planning_problem as planning
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.planning_problem import DENSE, WHITENED, Dense, Sample, Whitened
from safeclone.experiments.toys import spread
from safeclone.methods import Budget, Cloning, Fused, Interleaved, Method, diagnose
from safeclone.report.page import Cell, subplots

TITLE = "Learning a constrained optimal plan"

# The paper's gradient steps, distance to v* and violating episodes, by λ and by c.
PAPER_FUSED = {
    0: "12k, 4.24, 58%",
    10: "4k, 0.39, 49%",
    30: "4k, 0.16, 24%",
    100: "4k, 0.11, 10%",
    300: "4k, 0.13, 2%",
    1000: "4k, 0.19, 1%",
}
PAPER_INTERLEAVED = {1: "1.2k, 0.18, 0%", 2: "2.0k, 0.15, 1%", 4: "3.8k, 0.14, 0%"}
PAPER_SHARE = 0.14 / 4.24
STEP_LIMIT = 4000
_ADAM, _PLAIN = optax.scale_by_adam(b2=0.99), optax.identity()

Row = dict[str, Any]
"""Each score of one method, with a value for each seed."""


class _Runner(NamedTuple):
    study: Study
    training: list[Sample]
    unseen: Sample

    def __call__(self, name: str, build: Any, method: Method, rates: np.ndarray) -> Row:
        """Train `build(seed)` for each seed. The first seed's interleaving is also diagnosed."""

        def once(seed: int) -> dict[str, Any]:
            trained = build(seed).train(method, self.training[seed].states, rates)
            found = planning.score(trained, self.training[seed], self.unseen)
            if seed == 0 and isinstance(method, Interleaved) and method.budget.growth == 1:
                found["diagnostics"] = _diagnose(method, trained)
            return found

        runs = [
            self.study.cached(f"{name}, seed {seed}", partial(once, seed))
            for seed in range(len(self.training))
        ]
        diagnostics = runs[0].pop("diagnostics", None)
        row = {key: np.array([each[key] for each in runs]) for key in runs[0]}
        return row | {"diagnostics": diagnostics}


def _diagnose(method: Method, trained: planning.Trained) -> dict[str, Any]:
    params, data = trained.params, trained.data
    gradient = (np.asarray(method.problem.outputs(params, data)) - data.free) @ planning.HESSIAN
    return diagnose(method.problem, params, data, data, loss_gradient=gradient)


def run(study: Study) -> Iterator[Claim]:
    quick = study.quick
    _record_problem(study)
    count = study.choose("training states", 200 if quick else 2000)
    starts = study.choose("unseen starts", 100 if quick else 1000, "The same for every run.")
    training = [
        planning.sample(seeds.stream(seed, "planning states"), count)
        for seed in range(study.choose("seeds", 1 if quick else 3))
    ]
    train = _Runner(study, training, planning.sample(seeds.stream("evaluation", "plans"), starts))

    states, best = (np.concatenate(part) for part in zip(*training, strict=True))
    infeasible = np.mean(np.linalg.norm(planning.plans(states).free - best, axis=1) > 1e-3)
    study.results["infeasible"] = infeasible
    yield Claim(
        "Most unconstrained plans are infeasible (we chose the limits to match)",
        "about 70%",
        f"{infeasible:.0%}",
        abs(infeasible - 0.7) < 0.05,
    )

    fused, interleaved = _train_dense(train)
    ours, penalised = _train_whitened(train)
    study.results |= {
        "fused": fused,
        "interleaved": interleaved,
        "whitened": {"interleaved": ours, "fused": penalised},
    }
    _report(study, fused, interleaved, ours, penalised)
    yield from _paper_claims(fused, interleaved)
    yield from _our_claims(ours, penalised, fused[0])


def _record_problem(study: Study) -> None:
    study.choose("time step", planning.DT)
    study.choose("position and speed limits", planning.STATE_LIMITS)
    study.choose("input limit", planning.INPUT_LIMIT)
    study.choose("cost weights", (*planning.STATE_WEIGHTS, planning.INPUT_WEIGHT), "x, ẋ and u.")
    study.choose("tightening", planning.TIGHTENING, "Plans keep this share of each limit free.")
    study.choose("overshoot", planning.OVERSHOOT, "Past the tightened limits: a stricter count.")
    study.choose("episode steps", planning.EPISODE_STEPS, "Each applies a new plan's first input.")
    study.choose("distance", "RMS over the training states of ‖v − v*‖")


def _train_dense(train: _Runner) -> tuple[dict[int, Row], dict[int, Row]]:
    study, quick = train.study, train.study.quick
    hidden = study.choose("hidden layers", (16,) if quick else (128, 128), "ReLU.")
    build = partial(Dense, hidden=hidden, batch=study.choose("minibatch", 32 if quick else 128))
    first, last = study.choose("learning rate", (1e-2, 1e-4), "Adam's, decaying geometrically.")
    steps = study.choose("fused steps", 200 if quick else STEP_LIMIT, "Three times that at λ = 0.")
    iterations = study.choose("interleaved iterations", 20 if quick else 200)
    rates = partial(np.geomspace, first, last)

    fused = {0: train("cost alone", build, Cloning(DENSE, _ADAM), rates(3 * steps))}
    for weight in filter(None, PAPER_FUSED):
        method = Fused(DENSE, _ADAM, safety_weight=weight)
        fused[weight] = train(f"fused, weight {weight}", build, method, rates(steps))
    interleaved = {
        c: train(f"budget {c}", build, Interleaved(DENSE, _ADAM, Budget(c)), rates(iterations))
        for c in PAPER_INTERLEAVED
    }
    return fused, interleaved


def _train_whitened(train: _Runner) -> tuple[Row, dict[int, Row]]:
    study, quick = train.study, train.study.quick
    width = study.choose("whitened: hidden units", 64 if quick else 1024)
    build = partial(Whitened, width=width, ridge=study.choose("whitened: ridge", 1e-7))
    first, last = study.choose(
        "whitened: learning rate", (1.0, 0.1), "Plain steps on all states, with β = 1."
    )
    iterations = study.choose("whitened: iterations", 30 if quick else 100, "With c = 1.")
    method = Interleaved(WHITENED, _PLAIN, safety_rate=1.0)
    ours = train("whitened, budget 1", build, method, np.geomspace(first, last, iterations))

    # A penalty's fixed point does not depend on the rate, so a decaying one would only slow it.
    why = "Over 1 + λ: about 0.9 of the stability limit."
    rates = np.full(ours["steps"][0], study.choose("whitened: fused learning rate", 1.7, why))
    return ours, {
        weight: train(
            f"whitened, fused, weight {weight}",
            build,
            Fused(WHITENED, _PLAIN, safety_weight=weight, normalise=True),
            rates,
        )
        for weight in (10, 30, 100)
    }


def _paper_claims(fused: dict[int, Row], interleaved: dict[int, Row]) -> Iterator[Claim]:
    weighted = {weight: row for weight, row in fused.items() if weight}
    rates = {weight: _rate(row) for weight, row in weighted.items()}
    distances = {weight: row["distance"].mean() for weight, row in weighted.items()}
    nearest, heaviest = min(distances, key=distances.__getitem__), max(weighted)
    yield Claim(
        "Fused training trades safety against optimality through λ",
        "λ = 100: distance 0.11, 10% violating; λ = 1000: 0.19, 1%",
        "; ".join(f"λ = {w}: {distances[w]:.2f}, {rates[w]:.1%}" for w in (nearest, heaviest)),
        rates[heaviest] < rates[nearest],
    )
    safe = [str(weight) for weight, rate in rates.items() if rate == 0]
    yield Claim(
        "No fused weight is safe on every seed within 4,000 steps",
        "none",
        f"safe at λ = {', '.join(safe)}" if safe else "none",
        not safe,
    )
    yield Claim(
        "Every interleaving budget is safe or nearly safe, with fewer gradient steps",
        "0%, 1%, 0% at c = 1, 2, 4",
        ", ".join(f"{_rate(row):.1%}" for row in interleaved.values()),
        all(_rate(row) < 0.015 and row["steps"].max() < STEP_LIMIT for row in interleaved.values()),
    )
    share = _share(interleaved[4], fused[0])
    yield Claim(
        "Interleaving at c = 4 ends close to v*",
        f"{PAPER_SHARE:.1%} of the λ = 0 distance",
        spread(share, ".1%"),
        share.mean() <= PAPER_SHARE,
    )


def _our_claims(ours: Row, penalised: dict[int, Row], unconstrained: Row) -> Iterator[Claim]:
    yield Claim(
        "Ours: with whitened features, interleaving is safe on every seed within 4,000 steps",
        "0% in 3.8k steps",
        f"{_violating(ours)} ({_bound(ours)}), in {ours['steps'].max():,} steps",
        _rate(ours) == 0 and ours["steps"].max() <= STEP_LIMIT,
    )
    share = _share(ours, unconstrained)
    yield Claim(
        "Ours: it ends within half of the paper's distance to v* on every seed",
        f"{PAPER_SHARE:.1%} of the λ = 0 distance",
        spread(share, ".2%"),
        share.max() <= PAPER_SHARE / 2,
    )
    rival = min(row["distance"].mean() for row in penalised.values())
    yield Claim(
        "Ours: it ends nearer than fused training with the same features and steps",
        "not tried",
        f"{ours['distance'].mean():.3f}, against {rival:.3f} at its best weight",
        ours["distance"].mean() < rival,
    )


def _report(
    study: Study,
    fused: dict[int, Row],
    interleaved: dict[int, Row],
    ours: Row,
    penalised: dict[int, Row],
) -> None:
    def cells(row: Row) -> list[Any]:
        unseen = f"{row['distance_unseen'].mean():.3g} at unseen states"
        return [
            row["steps"][0],
            Cell(spread(row["distance"]), detail=unseen),
            f"{_share(row, fused[0]).mean():.1%}",
            Cell(_violating(row), detail=_bound(row)),
            f"{_rate(row, 'overshooting'):.1%}",
        ]

    header = ["Steps", "Distance to v*", "Share", "Violating", "Overshooting"]
    page = study.page.heading("The paper's tables").text(
        "A dense network, trained whole by Adam. Distances are means over seeds, with their range. "
        "Bounds are one-sided at 95%, for the worst seed. The paper's limits and costs are not "
        "known, so only shares of the λ = 0 distance compare. Overshooting episodes would violate "
        f"if the true limits were {planning.OVERSHOOT:.0%} past those that the plans are held to."
    )
    for name, caption, rows, paper in (
        ("λ", "Fused training.", fused, PAPER_FUSED),
        ("c", "Interleaving, with K = ⌈c log(t + 2)⌉.", interleaved, PAPER_INTERLEAVED),
    ):
        table = [[key, *cells(row), paper[key]] for key, row in rows.items()]
        page.table([name, *header, "Paper: steps, distance, violating"], table, caption)
    page.text(f"After interleaving at c = 1: {interleaved[1]['diagnostics']['verdict']}")

    page.heading("Ours: whitened features").text(
        "Only the output layer is trained, on random features that are whitened over the training "
        "states. A plain gradient step is then a least-squares step. The update rules are the same."
    ).table(
        ["Method", *header],
        [["interleaved, c = 1", *cells(ours)]]
        + [[f"fused, λ = {weight}, η/(1 + λ)", *cells(row)] for weight, row in penalised.items()],
    ).text(f"After interleaving: {ours['diagnostics']['verdict']}")

    figure, axes = subplots(size=(7.5, 3.3))
    for label, symbol, rows in (
        ("interleaved", "c", interleaved),
        ("fused", "λ", fused),
        ("interleaved, whitened", "c", {1: ours}),
        ("fused, whitened", "λ", penalised),
    ):
        points = [
            (row["distance"].mean(), 100 * _rate(row, "overshooting")) for row in rows.values()
        ]
        (line,) = axes.plot(*np.transpose(points), "o", markersize=4, label=label)
        for key, point in zip(rows, points, strict=True):
            place = {"xytext": (-2, 6), "textcoords": "offset points", "rotation": 90}
            axes.annotate(f"{symbol} = {key}", point, fontsize=6, color=line.get_color(), **place)
    axes.set(xscale="log", xlabel="distance to v*", ylabel="overshooting episodes (%)")
    axes.margins(y=0.15)
    figure.legend(loc="outside upper center", ncols=4, fontsize=8)
    study.figure(figure, "Means over seeds. The lower left is best.", "planning")


def _rate(row: Row, count: str = "violating") -> float:
    return row[count].sum() / row["episodes"].sum()


def _share(row: Row, unconstrained: Row) -> np.ndarray:
    return row["distance"] / unconstrained["distance"]


def _violating(row: Row) -> str:
    return f"{', '.join(map(str, row['violating']))} of {row['episodes'][0]:,}"


def _bound(row: Row) -> str:
    return f"at most {percent_at_most(upper_bound(row['violating'].max(), row['episodes'][0]))}"
