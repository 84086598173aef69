"""The analysis of the interleaving paper, checked on its affine toy."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from safeclone.experiments import ellipse_problem as ellipse
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.ellipse_problem import DEMONSTRATION, Path, Toy, from_optimum, outside
from safeclone.report.figures import BLUE, GREEN, ORANGE, RED
from safeclone.report.page import Frame, Scene, Shape, subplots

TITLE = "Interleaving against a fused penalty, on an ellipse"
TOY = Toy(0.3)
# What is left of a distance that tends to 0, in single precision and after a finite run.
TOLERANCE = 1e-4
_TARGETS = {"fixed": "Proposition 2", "refreshed": "Theorem 1"}


def run(study: Study) -> Iterator[Claim]:
    study.choose("start", ellipse.START, "Inside the set, away from v*.")
    study.choose("d⋆", "‖ū − v*‖", "The paper's summary does not define it.")
    study.choose(
        "κ and κ_S",
        "the largest tilt in the run",
        "A tilt is the tangent of the angle between g and Hg: g is ∇ℓ for κ, and the outward "
        "normal for κ_S.",
    )
    weights = study.choose("fused weights", (1, 10) if study.quick else (1, 10, 100))
    length = study.choose("iterations at a constant rate", 200 if study.quick else 1000)

    best, gap = ellipse.nearest(DEMONSTRATION), float(outside(DEMONSTRATION))
    study.results |= {"optimum": best, "d_star": gap}
    yield Claim(
        "The constrained optimum v* is the projection of the demonstration",
        "(1.16, 0.23)",
        f"({best[0]:.4f}, {best[1]:.4f}), at d⋆ = {gap:.4f}",
        np.allclose(best, (1.16, 0.23), atol=0.005),
    )
    _show_recipe(study, (0.3,) if study.quick else (0.3, 0, 0.05, 0.6), weights)
    yield from _fused(study, weights, length, gap)
    yield from _blocks(study, length)
    yield from _offsets(study, length)
    yield from _bounds(study, length, gap)


def _fused(study: Study, weights: tuple[int, ...], length: int, gap: float) -> Iterator[Claim]:
    rows = []
    for weight in weights:
        settled, past = (
            TOY.fused(weight, np.full(length, share * TOY.stability_limit(weight))).points
            for share in (0.9, 1.5)
        )
        rows.append({
            "weight": weight,
            "outside": outside(settled[-1]),
            "gradient_over_weight": np.linalg.norm(settled[-1] - DEMONSTRATION) / weight,
            "predicted": gap / (1 + weight),
            "stable_move": _late_move(settled),
            "unstable_move": _late_move(past),
        })  # fmt: skip
    study.results["fused"] = rows
    study.page.heading("The fused penalty's bias").table(
        ["λ", "Distance to the set", "‖∇ℓ‖/λ", "d⋆/(1 + λ)", "Late step, stable", "Past the limit"],
        [list(row.values()) for row in rows],
        "At h = 0.3, with constant rates of 0.9 and 1.5 times the stability limit. A late step is "
        "the mean move of the last 20 iterations.",
    )
    found, predicted, gradient, stable, unstable = (
        np.array([row[key] for row in rows])
        for key in ("outside", "predicted", "gradient_over_weight", "stable_move", "unstable_move")
    )
    yield Claim(
        "Fused training settles outside the set, at distance ‖∇ℓ‖/λ",
        f"{_listed(predicted)} at λ = {_listed(weights)}, by its formula",
        _listed(found),
        np.allclose(found, [predicted, gradient], rtol=0.01),
    )
    yield Claim(
        "Past its stability limit, fused training chatters or diverges",
        "stable while η(1 + λ)(1 + h) < 2",
        f"late steps of at most {stable.max():.1g} at 0.9 times the limit, and of at least "
        f"{unstable.min():.2g} at 1.5 times",
        bool(stable.max() < TOLERANCE and (unstable > predicted).all()),
    )


def _late_move(points: np.ndarray) -> float:
    """Infinite for a run that has diverged."""
    move = np.linalg.norm(np.diff(points[-21:], axis=0), axis=1).mean()
    return float(move) if np.isfinite(move) else np.inf


def _blocks(study: Study, length: int) -> Iterator[Claim]:
    residuals = {name: TOY.residuals(6, refresh=name == "refreshed") for name in _TARGETS}
    rates = np.full(length, ellipse.FIRST_RATE)
    left = {
        "logarithmic": outside(TOY.interleaved(rates).points),
        "one step": outside(TOY.interleaved(rates, block=1).points),
    }
    study.results |= {"residuals": residuals, "left_outside": {k: v[-1] for k, v in left.items()}}

    figure, (along, over) = subplots(1, 2, size=(7.5, 2.7))
    for name, values in residuals.items():
        along.semilogy(np.where(values > 0, values, np.nan), marker="o", label=f"{name} targets")
    for name, values in left.items():
        over.loglog(np.where(values > 0, values, np.nan), label=f"{name} budget")
    along.set(title="Along one block", xlabel="safety step", ylabel="distance to the target")
    over.set(title="After each block", xlabel="iteration", ylabel="distance to the set")
    along.legend()
    over.legend()
    study.page.heading("The safety block")
    study.figure(figure, "At h = 0.3. On the right the rate is constant.", "ellipse-residuals")

    ratios = residuals["fixed"][1:] / residuals["fixed"][:-1]
    limit = 1 - TOY.safety_rate * (1 - TOY.coupling)
    yield Claim(
        "With fixed targets, the residual falls geometrically along a block (Proposition 1)",
        f"geometric; here the ratio is at most 1 − β(1 − h) = {limit:.3f}",
        f"ratios of {ratios.min():.3f} to {ratios.max():.3f}",
        ratios.max() <= limit * 1.001,
    )
    yield Claim(
        "A logarithmic budget drives the projection error to zero (Corollary 1)",
        "tends to 0",
        f"{left['logarithmic'][-1]:.1g}, against {left['one step'][-1]:.2g} with one safety step",
        left["logarithmic"][-1] < TOLERANCE < left["one step"][-1],
    )


def _offsets(study: Study, length: int) -> Iterator[Claim]:
    rates = (0.2, 0.1, 0.05)
    offsets = [from_optimum(TOY.interleaved(np.full(length, r)).points[-1]) for r in rates]
    # The recipe's rate falls faster than its output settles, so it ends short of its own limit.
    slower = np.geomspace(ellipse.FIRST_RATE, ellipse.LAST_RATE, 4 * len(TOY.rates))
    decayed = [from_optimum(TOY.interleaved(each).points[-1]) for each in (TOY.rates, slower)]
    order = np.polyfit(np.log(rates), np.log(offsets), 1)[0]
    study.results["offsets"] = {"rates": rates, "constant": offsets, "decaying": decayed}
    yield Claim(
        "At a constant rate, interleaving keeps an offset from v* in proportion to the rate",
        "order 1 in η",
        f"{_listed(offsets)} at η = {_listed(rates)}: order {order:.2f}",
        abs(order - 1) < 0.2,
    )
    yield Claim(
        "A decaying rate removes that offset",
        "removed",
        f"{decayed[0]:.2g} by the recipe, and {decayed[1]:.2g} if it decays over 4 times as long",
        bool(decayed[1] < decayed[0] < offsets[0] and decayed[1] < offsets[0] / 10),
    )


def _bounds(study: Study, length: int, gap: float) -> Iterator[Claim]:
    rates = np.full(length, ellipse.FIRST_RATE)
    rows: list[dict[str, Any]] = []
    for targets, coupling in product(_TARGETS, (0, 0.05, 0.3)):
        toy, refresh = Toy(coupling), targets == "refreshed"
        path = toy.interleaved(rates, refresh=refresh)
        kappa, kappa_safety = (tilts[-1] for tilts in toy.tilts(path, rates))
        total = kappa + kappa_safety * refresh
        rows.append({
            "targets": targets,
            "coupling": coupling,
            "kappa": kappa,
            "kappa_safety": kappa_safety if refresh else None,
            "distance": from_optimum(path.points[-1]),
            "bound": total * gap / (1 - total) if total < 1 else np.nan,
        })  # fmt: skip
    study.results["bounds"] = rows
    study.page.heading("The bounds").table(
        ["Targets", "h", "κ", "κ_S", "Distance to v*", "Bound"],
        [list(row.values()) for row in rows],
        "At the constant rate 0.2. The bounds are on the limit of an endless run, so a distance "
        f"may pass its bound by {TOLERANCE:g}.",
    )
    for targets, result in _TARGETS.items():
        found, bounds = np.array(
            [(row["distance"], row["bound"]) for row in rows if row["targets"] == targets]
        ).T
        yield Claim(
            f"With {targets} targets, the distance to v* is within the bound of {result}",
            f"at most {_listed(bounds.round(6))} at h = 0, 0.05, 0.3, by its formula",
            _listed(found),
            (found <= bounds + TOLERANCE).all(),
        )


def _show_recipe(study: Study, couplings: tuple[float, ...], weights: tuple[int, ...]) -> None:
    angles = np.linspace(0, 2 * np.pi, 200)
    _, axes = subplots(size=(5.6, 3.7))
    edge = ellipse.RADII[:, None] * [np.cos(angles), np.sin(angles)]
    axes.fill(*edge, color=GREEN, alpha=0.15, label="safe actions")
    axes.plot(*DEMONSTRATION, "x", color=RED, label="demonstration")
    axes.plot(*ellipse.nearest(DEMONSTRATION), "o", color="k", mfc="none", ms=10, label="v*")
    axes.set(aspect="equal", xlim=(-1.3, 2.1), ylim=(-1, 1), xlabel="u₁", ylabel="u₂")
    axes.legend(loc="lower right")

    scenes, ends = {}, []
    for coupling in couplings:
        toy = Toy(coupling)
        ours = toy.interleaved(toy.rates)
        ends.append([coupling, "interleaved", None, *_end(ours)])
        moves, notes = _iterations(toy, ours)
        for weight, size in product(weights, ("η", "η/(1 + λ)")):
            fused = toy.fused(weight, toy.rates, normalise=size != "η")
            ends.append([coupling, f"fused, step {size}", weight, *_end(fused)])
            readouts = _readouts(toy, ours, fused, weight, notes)
            frames = [
                Frame([*shapes, Shape("points", point, ORANGE)], readout)
                for shapes, point, readout in zip(moves, fused.points, readouts, strict=True)
            ]
            trails = [
                Shape("line", fused.points, ORANGE, "fused"),
                Shape("line", ours.points, BLUE, "interleaved"),
            ]
            scenes[coupling, weight, size] = Scene(axes, frames, trails=trails)

    header = ["h", "Method", "λ", "Gradient steps", "Distance to the set", "Distance to v*"]
    keys = ["coupling", "method", "weight", "steps", "outside", "distance"]
    study.results["recipe"] = [dict(zip(keys, row, strict=True)) for row in ends]
    study.page.heading("The paper's recipe, step by step").stepper(
        scenes,
        "Both methods start from one output. Neither is told v*.",
        selectors=("Coupling h", "Fused weight λ", "Fused step"),
    ).table(header, ends, "Where each run ends. A dash for a distance means that it diverged.")


def _end(path: Path) -> tuple[Any, ...]:
    return path.steps[-1], outside(path.points[-1]), from_optimum(path.points[-1])


def _iterations(toy: Toy, path: Path) -> tuple[list[list[Shape]], dict[str, Any]]:
    """What each frame draws of interleaving, and the read-outs that belong to it alone."""
    begun = toy.imitated(path, toy.rates)
    moves = [[Shape("points", path.points[0], BLUE)]] + [
        [
            Shape("arrow", [before, middle], RED, "imitation step"),
            Shape("points", target, GREEN, "projection target", size=4),
            Shape("points", after, BLUE),
        ]
        for before, middle, target, after in zip(
            path.points, begun, ellipse.nearest(begun), path.points[1:], strict=False
        )
    ]
    return moves, {
        "Safety steps K": [None, *np.diff(path.steps) - 1],
        "κ_S so far": [None, *toy.tilts(path, toy.rates)[1]],
    }


def _readouts(
    toy: Toy, ours: Path, fused: Path, weight: float, notes: dict[str, Any]
) -> list[dict[str, Any]]:
    columns = {"Learning rate η": [None, *toy.rates], **notes}
    columns["Predicted bias ‖∇ℓ‖/λ"] = np.linalg.norm(fused.points - DEMONSTRATION, axis=1) / weight
    for name, path in (("Interleaved", ours), ("Fused", fused)):
        columns[f"{name}: to the set"] = outside(path.points)
        columns[f"{name}: to v*"] = from_optimum(path.points)
        columns[f"{name}: steps"] = path.steps
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _listed(values: Any) -> str:
    return ", ".join(f"{value:.3g}" for value in values)
