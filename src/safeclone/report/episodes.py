"""Episodes as pictures and replays: on the task's own scene, or as signals over time."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from safeclone.errors import InputError
from safeclone.evaluation.measures import closest_approach, first_violation
from safeclone.evaluation.tally import join
from safeclone.report.figures import BLUE, GREY, ORANGE, RED, short, subplots
from safeclone.report.stepper import Frame, Scene, Shape
from safeclone.report.wording import labelled
from safeclone.rollout import Trajectories
from safeclone.task import Task

_MAX_POINTS, _MAX_FRAMES = 400, 200
_MAX_READOUTS = 12
_AROUND = 4  # Steps on each side of a near miss that are marked.


def overview(task: Task, typical: Trajectories, worst: Trajectories) -> Figure:
    """Safe episodes in blue, near misses in orange, and violations in red up to a cross."""
    if task.draw is None:
        count = min(len(task.system.states) + len(task.system.actions), 4)
        figure, grid = subplots(count, size=(4.4, 0.5 + 0.95 * count), sharex=True, squeeze=False)
        panels = list(grid[:, 0])
    else:
        figure, axes = subplots(size=(4.4, 3.5))
        panels = [axes]
    episodes = join(typical, worst)
    ends, violating = first_violation(episodes), episodes.violating
    misses = {
        index: closest_approach(task.system, episodes[[index]])[0]
        for index in range(len(typical), len(episodes))
        if not violating[index]
    }
    for axes, paths in zip(panels, _paths(task, panels, episodes), strict=True):
        whole = [path[_thinned(end, _MAX_POINTS)] for path, end in zip(paths, ends, strict=True)]
        failed = [whole[index] for index in np.flatnonzero(violating)]
        _lines(axes, [whole[index] for index in np.flatnonzero(~violating)], BLUE, 0.45, 0.6)
        near = [paths[i, max(at - _AROUND, 0) : at + _AROUND + 1] for i, at in misses.items()]
        _lines(axes, near, ORANGE, 0.9, 1.1)
        _lines(axes, failed, RED, 0.7, 0.9)
        dots = [paths[index, at] for index, at in misses.items()]
        crosses = [point for path in failed for point in _visible(path)[-1:]]
        axes.plot(*np.reshape(dots, (-1, 2)).T, "o", color=ORANGE, markersize=3.5, zorder=4)
        axes.plot(*np.reshape(crosses, (-1, 2)).T, "x", color=RED, markeredgewidth=1.6, zorder=5)
        axes.autoscale_view()
    if (aspect := panels[0].get_aspect()) != "auto":  # A wide scene would float in blank space.
        figure.set_figheight(np.clip(0.6 + 3.8 * aspect * panels[0].get_data_ratio(), 1.6, 3.5))
    return figure


def replay(task: Task, episode: Trajectories) -> Scene:
    """One episode up to its first violation, above the margin of its tightest constraint."""
    system = task.system
    count = 1 if task.draw is not None else min(len(system.states), 3)
    figure, grid = subplots(count + 1, size=(5.8, 5.0), height_ratios=[3.6 / count] * count + [1])
    *panels, below = grid
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.13, right=0.97, top=0.99, bottom=0.09, hspace=0.3)

    moment, tightest = closest_approach(system, episode)
    name, margins = system.constraint_names[tightest], -episode.constraints[0, :, tightest]
    steps = _thinned(first_violation(episode)[0], _MAX_FRAMES)
    paths = [path[0] for path in _paths(task, panels, episode)]
    paths.append(np.stack([np.arange(len(margins)) * system.dt, margins], axis=1))
    below.axhline(0, color=RED, linewidth=0.8)
    below.set(xlabel="time (s)", ylabel="margin", ymargin=0.15)
    if task.draw is None:
        for axes in panels:
            axes.set(xlabel="", ymargin=0.12)
    views = list(zip(grid, paths, strict=True))
    for axes, path in views:
        axes.update_datalim(_visible(path[steps]))
        axes.autoscale_view()
        axes.locator_params(nbins=4)

    violates = bool(episode.violating[0])
    mark = (RED, "violation") if violates else (ORANGE, "nearest miss")
    frames = []
    for step in steps:
        readout = {"time (s)": step * system.dt, f"margin: {name}": margins[step]}
        values = [*zip(system.states, episode.states[0, step], strict=True)][:_MAX_READOUTS]
        last = step == episode.actions.shape[1] or (violates and step == steps[-1])
        actions = [None] * len(system.actions) if last else episode.actions[0, step]
        values += [*zip(system.actions, actions, strict=True)][:_MAX_READOUTS]
        readout |= {labelled(signal): value for signal, value in values}
        colour = RED if violates and step == steps[-1] else BLUE
        frames.append(Frame([Shape("points", p[step], colour, axes=a) for a, p in views], readout))
    fixed = [Shape("line", p[steps], (GREY, 0.35), size=1, axes=a) for a, p in views]
    fixed += [Shape("points", p[moment], (mark[0], 0.4), mark[1], 14, axes=a) for a, p in views]
    trails = [Shape("line", p[steps], BLUE, "path so far", axes=a) for a, p in views]
    return Scene(below, frames, fixed, trails)


def _lines(axes: Axes, paths: list[np.ndarray], colour: str, alpha: float, width: float) -> None:
    lines = [_visible(path) for path in paths]
    axes.add_collection(LineCollection(lines, colors=colour, alpha=alpha, linewidths=width))


def _paths(task: Task, panels: Sequence[Axes], episodes: Trajectories) -> list[np.ndarray]:
    """Prepare each panel, and give the episodes' paths in it as `(episodes, steps + 1, 2)`."""
    expected = (*episodes.states.shape[:2], 2)
    if task.draw is not None:
        paths = np.asarray(task.draw(panels[0], _frozen(episodes)), np.float64)
        if paths.shape != expected:
            raise InputError(f"The task's draw must return shape {expected}, not {paths.shape}.")
        return [paths]
    held = np.concatenate([episodes.actions, episodes.actions[:, -1:]], axis=1)
    columns = np.concatenate([episodes.states, held], axis=2)
    time = np.broadcast_to(np.arange(expected[1]) * task.system.dt, expected[:2])
    for axes, signal in zip(panels, (*task.system.states, *task.system.actions), strict=False):
        axes.set_ylabel(short(labelled(signal), 16))
        axes.locator_params(nbins=4)
    panels[-1].set_xlabel("time (s)")
    return [np.stack([time, columns[:, :, index]], axis=2) for index in range(len(panels))]


def _frozen(episodes: Trajectories) -> Trajectories:
    """Episodes that stand still from their first violation, so that no crash is drawn."""
    rows = np.arange(len(episodes))[:, None]
    ends = first_violation(episodes)[:, None]
    ends = np.maximum(ends - ~np.isfinite(episodes.states[rows, ends]).all(axis=2), 0)
    steps = np.minimum(np.arange(episodes.states.shape[1])[None, :], ends)
    return Trajectories(episodes.states[rows, steps], episodes.actions, episodes.constraints)


def _thinned(last: int, limit: int) -> np.ndarray:
    """At most `limit` + 1 steps from 0 to `last`, with both ends."""
    return np.linspace(0, last, min(last, limit) + 1).round().astype(int)


def _visible(points: np.ndarray) -> np.ndarray:
    return points[np.isfinite(points).all(axis=1)]
