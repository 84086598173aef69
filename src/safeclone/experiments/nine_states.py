"""Interleaved and fused training of one network at nine states of the race track."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes

from safeclone import seeds
from safeclone.batching import batched
from safeclone.experiments import nine_states_problem as nine
from safeclone.experiments import toys
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.nine_states_problem import BAND, LIMITS, OFFSET, PROBLEM, NineStates
from safeclone.methods import Budget, Fused, Interleaved, Method, diagnose
from safeclone.methods.diagnostics import rms
from safeclone.report.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from safeclone.report.page import Frame, Scene, Shape, subplots
from safeclone.tasks.racing.track_drawing import draw_track

TITLE = "Nine states that share one network"
INTERLEAVED = "interleaved"
FUSED = {"fused, λ = 1": 1, "fused, λ = 10": 10}
COLOURS = dict(zip([INTERLEAVED, *FUSED], (BLUE, ORANGE, PURPLE), strict=True))
# A continuation may pass the band by this much, in metres, and still count as inside.
SLACK = 1e-3

Runs = dict[str, dict[str, Any]]
_outputs = jax.jit(PROBLEM.outputs)
_project = jax.jit(PROBLEM.project)
_to_world = batched(lambda state: jax.numpy.stack(nine.TRACK.to_world(*state[3:])[:2]))


def run(study: Study) -> Iterator[Claim]:
    signals = "Of vx, vy, yaw rate, s, e_y, e_psi, and both actions as fractions of their limits."
    study.choose("race line: squared weights", nine.LINE_WEIGHTS, signals)
    study.choose("tracking LQR: squared weights", nine.TRACKING_WEIGHTS, signals)
    study.choose("perturbation", nine.PERTURBATION, "Uniform within ± these.")
    study.choose("label's distance from v*", nine.LABEL_GAP, "Other perturbations are redrawn.")
    line = nine.RaceLine(*study.cached("race line", nine.race_line))
    states = nine.nine_states(line)
    lessons, best = states.lessons, states.best

    hidden = study.choose("hidden units", 128, "One ReLU layer.")
    params = toys.random_layers(seeds.stream(0, "weights"), (lessons.inputs.shape[1], hidden, 2))
    kernel = _kernel(params, lessons)
    runs = _train(study, params, states, float(np.linalg.norm(kernel, 2)))

    excess = {
        name: np.array([_excess(states.follow(i, action)) for i, action in enumerate(actions)])
        for name, actions in _last_actions(states, runs).items()
    }
    study.results |= {
        "race_line_defect": line.defect,
        "labels": lessons.label * LIMITS,
        "optimum": best * LIMITS,
        "polygons": [nine.polygon(lessons, index) * LIMITS for index in range(len(best))],
        "past_the_band": excess,
        "runs": runs,
    }
    _draw(study, states, runs)
    _tabulate(study, runs, excess)

    leaving = {name: int((values > SLACK).sum()) for name, values in excess.items()}
    yield Claim(
        "Each label drives the car out of the band, and no v* does",
        "9 and 0 of 9",
        f"{leaving['label']} and {leaving['v*']} of 9",
        (leaving["label"], leaving["v*"]) == (9, 0),
    )
    # Column j is how a safety step that corrects state j alone moves each action.
    moves = np.einsum("iajb,jb->ija", kernel.reshape(9, 2, 9, 2), best - lessons.label)
    moves = np.linalg.norm(moves, axis=2)
    weakest = (moves / moves.diagonal()).min()
    yield Claim(
        "A safety step at one state moves every action",
        "all nine",
        f"each by at least {weakest:.0%} of the corrected action's move",
        weakest > 0.01,
    )
    ours, gap = runs[INTERLEAVED], rms(lessons.label - best)
    yield Claim(
        "Interleaving ends at v*, to within 5% of the labels' distance, and keeps the band",
        "shown, with no figure",
        f"{ours['distance'][-1] / gap:.1%}, with {leaving[INTERLEAVED]} of 9 leaving the band",
        ours["distance"][-1] < 0.05 * gap and not leaving[INTERLEAVED],
    )
    found, predicted = np.transpose([(runs[n]["outside"][-1], runs[n]["bias"]) for n in FUSED])
    yield Claim(
        "Fused training settles outside the safe sets, at distance ‖∇ℓ‖/λ",
        f"{predicted[0]:.3g} and {predicted[1]:.3g} at λ = 1 and 10, by its formula",
        f"{found[0]:.3g} and {found[1]:.3g}",
        np.allclose(found, predicted, rtol=0.1),
    )


def _kernel(params: toys.Layers, lessons: nine.Lessons) -> np.ndarray:
    """The tangent kernel, scaled as a step on a mean over the states sees it."""
    flat, unravel = ravel_pytree(params)
    jacobian = jax.jit(jax.jacrev(lambda flat: _outputs(unravel(flat), lessons).ravel()))(flat)
    return np.asarray(jacobian) @ np.asarray(jacobian).T / len(lessons.inputs)


def _train(study: Study, params: toys.Layers, states: NineStates, norm: float) -> Runs:
    iterations = study.choose("iterations", 60 if study.quick else 1500)
    unit = "Plain steps, in units of 1/‖H‖ for the first weights' tangent kernel H."
    first, last = study.choose("learning rate", (1.0, 0.05), f"{unit} It decays geometrically.")
    safety_rate = study.choose("safety rate", 0.9, unit) / norm
    budget = Budget(study.choose("budget c", 1, "Fused training takes K steps of η/(1 + λ)."))
    rates = np.geomspace(first, last, iterations) / norm
    shown = {0, *np.geomspace(1, iterations, 12 if study.quick else 60).round().astype(int)}
    lessons, plain = states.lessons, optax.identity()

    def once(method: Method, weight: float) -> dict[str, Any]:
        run = enumerate(toys.iterate(method, params, lessons, rates))
        kept = [state for iteration, state in run if iteration in shown]
        actions = np.array([_outputs(state.params, lessons) for state in kept])
        targets = np.array([_project(each, lessons) for each in actions])
        gradient = np.einsum("sab,sb->sa", lessons.hessian, actions[-1] - lessons.label)
        found = {
            "iterations": sorted(shown),
            "steps": np.array([state.gradient_steps for state in kept]),
            "actions": actions,
            "targets": targets,
            "outside": [rms(errors) for errors in actions - targets],
            "distance": [rms(errors) for errors in actions - states.best],
        }
        if weight:
            return found | {"bias": rms(gradient) / weight}
        check = diagnose(PROBLEM, kept[-1].params, lessons, lessons, loss_gradient=gradient)
        return found | {"diagnostics": check}

    methods: dict[str, Method] = {
        INTERLEAVED: Interleaved(PROBLEM, plain, budget, safety_rate=safety_rate),
        **{name: Fused(PROBLEM, plain, budget, w, normalise=True) for name, w in FUSED.items()},
    }
    return {
        name: study.cached(name, partial(once, method, FUSED.get(name, 0)))
        for name, method in methods.items()
    }


def _last_actions(states: NineStates, runs: Runs) -> dict[str, np.ndarray]:
    ends = {name: run["actions"][-1] for name, run in runs.items()}
    return {"label": states.lessons.label, "v*": states.best, **ends}


def _excess(continuation: np.ndarray) -> float:
    return float(abs(continuation[:, OFFSET]).max() - BAND)


def _tabulate(study: Study, runs: Runs, excess: dict[str, np.ndarray]) -> None:
    study.page.heading("Where each method ends").table(
        ["Method", "Gradient steps", "To the safe sets", "‖∇ℓ‖/λ", "To v*"],
        [
            [name, run["steps"][-1], run["outside"][-1], run.get("bias"), run["distance"][-1]]
            for name, run in runs.items()
        ],
        "RMS over the states, with actions as fractions of their limits.",
    ).table(
        ["First action", *(f"State {number}" for number in range(1, 10))],
        [[name, *(f"{1000 * value:z.1f}" for value in values)] for name, values in excess.items()],
        f"How far each continuation passes the band, in mm. Up to {1000 * SLACK:g} mm counts as "
        "inside. The model is linear, and the network never drives.",
    ).text(f"After interleaving: {runs[INTERLEAVED]['diagnostics']['verdict']}")


def _draw(study: Study, states: NineStates, runs: Runs) -> None:
    count = len(states.best)
    figure, track = subplots(size=(4.8, 4.8))
    _draw_track(track, states)
    colours = {"label": RED, "v*": "k", **COLOURS}
    for name, actions in _last_actions(states, runs).items():
        for index, action in enumerate(actions):
            path = _to_world(states.follow(index, action)).T
            style = {"linewidth": 0.8, "linestyle": ":" if name == "v*" else "-"}
            track.plot(*path, color=colours[name], label=None if index else name, **style)
    figure.legend(loc="outside upper center", ncols=3, fontsize=8)
    study.page.heading("The nine states")
    study.figure(figure, "Two seconds after each first action.", "nine-states-track")

    figure, windows = subplots(3, 3, size=(4.8, 4.8))
    for index, window in enumerate(windows.flat):
        _draw_window(window, states, index)
        window.tick_params(labelsize=6)
        for name, run in runs.items():
            path = (run["actions"][:, index] * LIMITS).T
            window.plot(*path, color=COLOURS[name], lw=0.8, marker="o", ms=3, markevery=[-1])
    figure.supxlabel("acceleration (m/s²)", fontsize=9)
    figure.supylabel("steering (rad)", fontsize=9)
    caption = "Safe first actions (green), the label ✕, v* ◯ with its cost level, and each path."
    study.figure(figure, caption, "nine-states-actions")

    scenes = {i + 1: _scene(states, runs, i) for i in range(1 if study.quick else count)}
    study.page.heading("Training, step by step").stepper(
        scenes,
        "Frames are spaced logarithmically. Distances are RMS over all nine states.",
        selectors=("State",),
    )


def _scene(states: NineStates, runs: Runs, index: int) -> Scene:
    _, (track, window) = subplots(1, 2, size=(7.5, 3.6))
    _draw_track(track, states)
    _draw_window(window, states, index)
    window.set(xlabel="acceleration (m/s²)", ylabel="steering (rad)")

    def continuation(action: np.ndarray, colour: str, label: str = "") -> Shape:
        path = _to_world(states.follow(index, action))
        return Shape("line", path, colour, label, size=1.1, dashed=bool(label), axes=track)

    frames = []
    for at, iteration in enumerate(runs[INTERLEAVED]["iterations"]):
        shapes, readout = [], {"Iteration": iteration}
        for name, run in runs.items():
            action, target = run["actions"][at, index], run["targets"][at, index]
            shapes += [
                continuation(action, COLOURS[name]),
                Shape("points", target * LIMITS, GREEN, "projection", size=4),
                Shape("points", action * LIMITS, COLOURS[name], size=6),
            ]
            readout[f"{name}: to the sets"] = f"{run['outside'][at]:.4f}"
            readout[f"{name}: to v*"] = f"{run['distance'][at]:.4f}"
        frames.append(Frame(shapes, readout))
    fixed = [
        continuation(states.lessons.label[index], RED, "label"),
        continuation(states.best[index], "k", "v*"),
    ]
    trails = [
        Shape("line", run["actions"][:, index] * LIMITS, COLOURS[name], name)
        for name, run in runs.items()
    ]
    return Scene(window, frames, fixed, trails)


def _draw_track(axes: Axes, states: NineStates) -> None:
    draw_track(axes, nine.TRACK)
    edge = np.zeros((300, 6))
    edge[:, nine.PROGRESS] = np.linspace(0, nine.TRACK.length, len(edge))
    for side in (-BAND, BAND):
        edge[:, OFFSET] = side
        axes.plot(*_to_world(edge).T, color=GREEN, linewidth=0.5)
    line = states.tracker.line.points[:, :6]
    axes.plot(*_to_world(np.r_[line, line[:1]]).T, color=GREY, linewidth=0.8)
    for number, (x, y) in enumerate(_to_world(line[states.steps] + states.deviations), 1):
        disc = {"boxstyle": "circle,pad=0.15", "facecolor": "w", "linewidth": 0.5}
        axes.text(x, y, str(number), ha="center", va="center", fontsize=7, bbox=disc)


def _draw_window(axes: Axes, states: NineStates, index: int) -> None:
    """One state's actions, zoomed to its label and v*."""
    label, best = states.lessons.label[index], states.best[index]
    root = np.linalg.cholesky(states.lessons.hessian[index])
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.linalg.norm((best - label) @ root) * np.c_[np.cos(angles), np.sin(angles)]
    axes.fill(*(nine.polygon(states.lessons, index) * LIMITS).T, color=GREEN, alpha=0.2)
    axes.plot(*((label + circle @ np.linalg.inv(root)) * LIMITS).T, "--", color=GREY, lw=0.7)
    axes.plot(*label * LIMITS, "x", color=RED)
    axes.plot(*best * LIMITS, "o", color="k", mfc="none", ms=8)
    reach = 1.1 * np.linalg.norm(best - label) * np.array([[-1], [1]])
    across, up = (((label + best) / 2 + reach) * LIMITS).T
    axes.set(title=f"State {index + 1}", xlim=across, ylim=up)
    axes.locator_params(nbins=3)
