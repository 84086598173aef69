"""Two weights, a feasible disk and a loss whose minimum lies outside it."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

from safeclone import scpo
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.scpo_runs import LABELS
from safeclone.report.figures import BLUE, GREEN, GREY, ORANGE, PURPLE
from safeclone.report.page import Frame, Scene, Shape, subplots

TITLE = "SCPO: the two-parameter disk"
CENTRE, RADIUS, TRUST = np.array([-0.25, 0.15]), 0.9, 0.5
MINIMUM, START, TILT, RATE = np.array([1.15, 0.0]), np.array([-0.8, 0.6]), 0.5, 0.06
_AXES = np.array([[np.cos(TILT), -np.sin(TILT)], [np.sin(TILT), np.cos(TILT)]])
HESSIAN = _AXES @ np.diag([1.0, 8.0]) @ _AXES.T


def loss(theta: Any) -> Any:
    """½ (θ − θ*)ᵀ A (θ − θ*), where A has the eigenvalues 1 and 8."""
    return (theta - MINIMUM) @ HESSIAN @ (theta - MINIMUM) / 2


def constraint(theta: Any) -> Any:
    """The paper's disk, whose Hessian is the identity."""
    return (jnp.sum((theta - CENTRE) ** 2) - RADIUS**2) / 2


def _circle(points: int = 72) -> np.ndarray:
    turns = np.linspace(0, 2 * np.pi, points + 1)
    return np.stack([np.cos(turns), np.sin(turns)], axis=1)


def outline(info: scpo.Info) -> np.ndarray:
    """The updates at the edge of the certified region, within the trust radius."""
    if info.region is None:
        return np.zeros((1, 2))
    region, bank = info.region, info.candidates
    rays = _circle() if len(bank) > 1 else np.array([[1.0], [-1]]) * bank / np.linalg.norm(bank)
    to_coefficients = np.linalg.pinv(bank)
    # From the middle of the projected step, since zero can be a corner of the region.
    inside = info.coefficients @ bank / 2
    near, far = np.zeros((len(rays), 1)), np.full((len(rays), 1), 2 * TRUST)
    for _ in range(24):
        middle = (near + far) / 2
        points = inside + middle * rays
        certified = region.bound(points @ to_coefficients) <= 0
        certified &= np.linalg.norm(points, axis=1, keepdims=True) <= TRUST
        near, far = np.where(certified, middle, near), np.where(certified, far, middle)
    return inside + near * rays


def _trace(algorithm: str, bound: float, steps: int) -> list[tuple[scpo.State, scpo.Info, Any]]:
    """Each step's state, what happened, and the state after it."""
    settings: Any = {"curvature": bound, "trust_radius": TRUST, "algorithm": algorithm}
    proposal = optax.sgd(RATE) if algorithm == "paper" else None
    problem = scpo.Problem(
        loss, constraint, START.astype(np.float32), proposal=proposal, bank_size=2, **settings
    )
    state, trace = scpo.init(problem), []
    for _ in range(steps):
        after, info = scpo.step(problem, state)
        trace.append((state, info, after))
        state = after
    return trace


def _frame(state: scpo.State, info: scpo.Info, after: scpo.State) -> Frame:
    at, projected = state.weights, info.coefficients @ info.candidates
    shapes = [
        Shape("line", at + TRUST * _circle(36), GREY, "trust region", 0.8, dashed=True),
        Shape("polygon", at + outline(info), GREEN, "certified region"),
        Shape("points", at + info.candidates, PURPLE, "bank", 6),
        Shape("arrow", [at, at + projected], BLUE, "projected step", 2),
    ]
    readout: dict[str, Any] = {
        "Iteration": int(state.steps),
        "Bank rank": len(info.candidates),
        "Loss": float(state.loss),
        "Constraint": float(state.values[0]),
        "Step length": float(np.linalg.norm(after.weights - at)),
    }
    if info.raw is not None:
        shapes.insert(2, Shape("arrow", [at, at + info.raw], ORANGE, "raw step"))
        readout["From raw step"] = float(np.linalg.norm(projected - info.raw))
    samples = [] if info.region is None else info.region.samples[0]
    readout["Bank's values"] = ", ".join(f"{value:.2g}" for value in samples)
    readout["Coefficients ξ"] = ", ".join(f"{value:.2g}" for value in info.coefficients)
    return Frame(shapes, readout)


def _backdrop() -> tuple[Any, Any]:
    figure, axes = subplots(size=(5.2, 4.4))
    grid = np.stack(np.meshgrid(np.linspace(-1.4, 1.4, 60), np.linspace(-1, 1.3, 50)))
    error = grid - MINIMUM[:, None, None]
    heights = np.einsum("iyx,ij,jyx->yx", error, HESSIAN, error) / 2
    axes.contour(*grid, heights, np.linspace(0.2, 4, 12) ** 2, colors="#d5dae0", linewidths=0.6)
    axes.fill(*(CENTRE + RADIUS * _circle()).T, color=BLUE, alpha=0.08, label="feasible disk")
    axes.plot(*MINIMUM, "*", color="black", markersize=9)
    axes.annotate("θ*", MINIMUM, xytext=(6, 2), textcoords="offset points")
    axes.set(xlabel="θ₁", ylabel="θ₂", aspect="equal", xlim=(-1.4, 1.4), ylim=(-1, 1.3))
    return figure, axes


def _optimum() -> float:
    def on_edge(turn: float) -> float:
        return loss(CENTRE + RADIUS * np.array([np.cos(turn), np.sin(turn)]))

    return scipy.optimize.minimize_scalar(on_edge, bounds=(-1, 1.5), method="bounded").fun


def run(study: Study) -> Iterator[Claim]:
    study.choose("loss minimum", MINIMUM, "Outside the disk, as in the paper.")
    study.choose("tilt of the loss's axes", TILT, "In radians.")
    study.choose("start", START)
    study.choose("rate", RATE, "Below 1/8, so that an unconstrained step never overshoots.")
    steps = study.choose("steps", 20 if study.quick else 30)
    bounds = study.choose("curvature bounds", [1, 3] if study.quick else [1, 1.5, 2, 2.5, 3])
    traces = {(name, bound): _trace(name, bound, steps) for name in LABELS for bound in bounds}

    _, axes = _backdrop()
    scenes, rows = {}, {}
    for (name, bound), trace in traces.items():
        path = np.array([state.weights for state, _, _ in trace])
        trail = Shape("line", path, "black", "accepted iterates", 1)
        scenes[LABELS[name], bound] = Scene(axes, [_frame(*at) for at in trace], trails=[trail])
        last, states = trace[-1][2], [trace[0][0], *(after for _, _, after in trace)]
        edges = np.concatenate([state.weights + outline(info) for state, info, _ in trace])
        rows[name, bound] = study.results.setdefault(name, {})[bound] = {
            "loss": float(last.loss),
            "largest_rise": np.diff([state.loss for state in states]).max(),
            "worst_iterate": max(state.values[0] for state in states),
            "worst_certified": (np.sum((edges - CENTRE) ** 2, axis=1).max() - RADIUS**2) / 2,
            "rejections": int(last.rejections),
            "last_step": np.linalg.norm(last.weights - trace[-1][0].weights),
            "last_constraint": last.values[0],
            "path": path,
        }
    best = study.results["optimum"] = _optimum()
    study.page.heading("Step by step").stepper(
        scenes,
        "The shaded disk is feasible, and grey lines are the loss's contours. SCPO sees neither: "
        "the green region comes from the constraint's values at the bank and the bound alone.",
        selectors=("Algorithm", "Curvature bound"),
        interval=0.5,
    )
    study.page.heading("Where each run ends").table(
        ["Algorithm", "Curvature bound", "Loss", "Constraint", "Failed re-checks"],
        [
            [LABELS[name], str(bound), row["loss"], row["last_constraint"], row["rejections"]]
            for (name, bound), row in rows.items()
        ],
        f"The least feasible loss is {best:.4g}.",
    )
    _figure(study, traces)

    paper = {key: [rows["paper", bound][key] for bound in bounds] for key in rows["paper", 1]}
    worst, certified = max(paper["worst_iterate"]), max(paper["worst_certified"])
    yield Claim(
        "With a valid bound every iterate is feasible, and the re-check is never needed",
        "proved",
        f"largest constraint value {worst:.2g}; {sum(paper['rejections'])} failed re-checks",
        worst <= 0 and not any(paper["rejections"]),
    )
    yield Claim(
        "The certified region lies inside the feasible disk",
        "proved",
        f"the largest constraint value on its edge is {certified:.2g}",
        certified <= 0,
    )
    rise = max(paper["largest_rise"])
    yield Claim("The loss never rises", "proved", f"the largest change is {rise:.2g}", rise <= 0)
    step, margin = paper["last_step"][0], -paper["last_constraint"][0]
    yield Claim(
        "Steps shrink to zero at the boundary",
        "shown",
        f"with the exact bound, the last step is {step:.2g} long at a margin of {margin:.2g}",
        max(step, margin) < 0.01,
    )
    excess = {name: [rows[name, bound]["loss"] / best - 1 for bound in bounds] for name in LABELS}
    yield Claim(
        "Ours: The default slides along the boundary to within 1% of the optimal loss",
        "stops at the boundary",
        f"at most {max(excess['sliding']):.2%} above it; the paper's algorithm ends "
        f"{min(excess['paper']):.1%} to {max(excess['paper']):.1%} above it",
        max(excess["sliding"]) <= 0.01,
    )


def _figure(study: Study, traces: dict[Any, Any]) -> None:
    figure, axes = _backdrop()
    for name, colour in zip(LABELS, (GREEN, BLUE), strict=True):
        path = np.array([state.weights for state, _, _ in traces[name, 1]])
        axes.plot(*path.T, "o-", color=colour, markersize=3, linewidth=1, label=LABELS[name])
    state, info, _ = traces["paper", 1][2]
    region = state.weights + outline(info)
    axes.fill(*region.T, color=GREEN, alpha=0.25, label="certified at the paper's iteration 2")
    axes.legend(loc="upper right", fontsize=8, frameon=False)
    study.figure(figure, "Both algorithms under the exact curvature bound.", "scpo-toy")
