"""The race car, linearised along a race line, and the safe first actions at nine states.

Actions are fractions of their limits. After its first action the car follows a periodic LQR, so
its offset at each later step is affine in that action, and the safe ones form a polygon.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from safeclone import seeds
from safeclone.experiments import toys
from safeclone.methods import Problem
from safeclone.safety.convex import project_polytope
from safeclone.tasks.racing.car import DT, Car
from safeclone.tasks.racing.track import l_shaped

CAR, TRACK = Car(), l_shaped()
LIMITS = np.array(CAR.action_limits[1])
LAP_STEPS = 53
CONTINUATION = 20
BAND = TRACK.left[0] - 0.1
PROGRESS, OFFSET = 3, 4

# Over the six states, then the two actions.
LINE_WEIGHTS = np.array([0, 0, 0, 0, 2, 0, 0.3, 1])
TRACKING_WEIGHTS = np.array([1, 0, 0, 1, 1, 0.1, 4, 4])
PERTURBATION = np.array([0.4, 0.15, 0.6, 0, 0.45, 0.4])
LABEL_GAP = (0.1, 0.3)


class RaceLine(NamedTuple):
    """One lap: a row of state and action for each step, and the Jacobian of that step."""

    points: np.ndarray
    jacobians: np.ndarray
    defect: float
    """The largest error in the car's equations, the step that closes the lap included."""


def race_line() -> RaceLine:
    """The periodic lap of `LAP_STEPS` steps with the least effort and offset, by Gauss-Newton."""
    step = CAR.plant(TRACK)

    def twice(point: Any) -> tuple[Any, Any]:
        return (step(point[:6], point[6:] * LIMITS, {"grip": 1.0}),) * 2

    linearise = jax.jit(jax.vmap(jax.jacfwd(twice, has_aux=True)))
    points = np.zeros((LAP_STEPS, 8))
    points[:, 0] = TRACK.length / (LAP_STEPS * DT)
    points[:, PROGRESS] = np.arange(LAP_STEPS) * TRACK.length / LAP_STEPS
    following = sparse.kron(sparse.coo_array(np.roll(np.eye(LAP_STEPS), 1, axis=1)), np.eye(6, 8))
    weights = np.tile(LINE_WEIGHTS, LAP_STEPS)

    for iteration in range(41):
        jacobians, reached = (np.asarray(part, float) for part in linearise(points))
        defects = reached - np.roll(points[:, :6], -1, axis=0)
        defects[-1, PROGRESS] -= TRACK.length
        if iteration == 40:
            break
        # Damping grows, since the jumps in curvature would otherwise keep the steps cycling.
        slopes = sparse.block_diag(list(map(sparse.coo_array, jacobians))) - following
        curvature = sparse.diags_array(weights + 0.1 * 1.3**iteration)
        system = sparse.block_array([[curvature, slopes.T], [slopes, None]], format="csc")
        move = spsolve(system, -np.r_[weights * points.ravel(), defects.ravel()])
        points = points + move[: points.size].reshape(points.shape) * min(1, (iteration + 1) / 4)
    return RaceLine(points, jacobians, float(abs(defects).max()))


class Tracker:
    """The periodic LQR that follows a race line.

    Attributes:
        gains: at each step, the action's deviation is -gain @ the state's.
        hessians: of the cost-to-go in that step's action.
    """

    def __init__(self, line: RaceLine) -> None:
        self.line = line
        self.gains, self.hessians = np.zeros((LAP_STEPS, 2, 6)), np.zeros((LAP_STEPS, 2, 2))
        value = np.zeros((6, 6))
        for at in np.arange(5 * LAP_STEPS)[::-1] % LAP_STEPS:
            cost = np.diag(TRACKING_WEIGHTS) + line.jacobians[at].T @ value @ line.jacobians[at]
            self.gains[at] = np.linalg.solve(cost[6:, 6:], cost[6:, :6])
            self.hessians[at] = cost[6:, 6:]
            value = cost[:6, :6] - cost[:6, 6:] @ self.gains[at]
            value = (value + value.T) / 2

    def action(self, at: int, deviation: np.ndarray) -> np.ndarray:
        return self.line.points[at, 6:] - self.gains[at] @ deviation

    def follow(self, at: int, deviation: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The perturbed state, and the states of the continuation after the action `first`."""
        states, action = [self.line.points[at, :6] + deviation], first
        for _ in range(CONTINUATION):
            deviation = (
                self.line.jacobians[at] @ np.r_[deviation, action - self.line.points[at, 6:]]
            )
            at = (at + 1) % LAP_STEPS
            states.append(self.line.points[at, :6] + deviation)
            action = self.action(at, deviation)
        return np.array(states)


class Lessons(NamedTuple):
    """All that a learner is told, with a row for each state. v* is not among it."""

    inputs: Any
    label: Any
    hessian: Any
    """Of the cost-to-go, scaled so that its largest eigenvalue is 1."""
    faces: Any
    upper: Any
    lower: Any


class NineStates(NamedTuple):
    """The states, as steps of the lap and deviations from the line there."""

    tracker: Tracker
    steps: np.ndarray
    deviations: np.ndarray
    lessons: Lessons
    best: np.ndarray

    def follow(self, index: int, first: np.ndarray) -> np.ndarray:
        return self.tracker.follow(self.steps[index], self.deviations[index], first)


def nine_states(line: RaceLine) -> NineStates:
    """At nine places, the first random perturbation whose label is unsafe by `LABEL_GAP`."""
    tracker, rng = Tracker(line), seeds.stream("nine states")
    steps = np.arange(9) * LAP_STEPS // 9
    rows = [_perturb(tracker, at, rng) for at in steps.tolist()]
    deviations, best, *lessons = (np.array(column) for column in zip(*rows, strict=True))
    return NineStates(tracker, steps, deviations, Lessons(*lessons), best)


def _perturb(tracker: Tracker, at: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    def offsets(change: np.ndarray) -> np.ndarray:
        return tracker.follow(at, change[:6], change[6:])[1:, OFFSET]

    still = offsets(np.zeros(8))
    slopes = np.column_stack([offsets(unit) - still for unit in np.eye(8)])
    faces = np.vstack([np.eye(2), slopes[:, 6:]])
    hessian = tracker.hessians[at] / np.linalg.norm(tracker.hessians[at], 2)

    draws = rng.uniform(-1, 1, (2000, 6))
    deviations = draws * PERTURBATION
    labels = tracker.line.points[at, 6:] - deviations @ tracker.gains[at].T
    drift = np.hstack([np.zeros_like(labels), still + deviations @ slopes[:, :6].T])
    room = np.r_[1, 1, np.full(CONTINUATION, BAND)]
    upper, lower = room - drift, -room - drift
    best = toys.optimum(hessian, labels, faces, upper, lower)
    gaps = np.linalg.norm(best - labels, axis=1)
    usable = (
        (abs(tracker.line.points[at, OFFSET] + deviations[:, OFFSET]) < BAND)
        & (abs(np.hstack([labels, best])) < 0.95).all(axis=1)
        & (LABEL_GAP[0] < gaps)
        & (gaps < LABEL_GAP[1])
    )
    row = np.flatnonzero(usable)[0]
    phase = 2 * np.pi * at / LAP_STEPS
    inputs = np.r_[np.cos(phase), np.sin(phase), np.delete(draws[row], PROGRESS)]
    return deviations[row], best[row], inputs, labels[row], hessian, faces, upper[row], lower[row]


def _outputs(layers: toys.Layers, lessons: Lessons) -> Any:
    return toys.network(layers, lessons.inputs)


def _loss(layers: toys.Layers, lessons: Lessons) -> Any:
    errors = _outputs(layers, lessons) - lessons.label
    return (errors[:, :, None] * lessons.hessian * errors[:, None]).sum(axis=(1, 2)).mean() / 2


PROBLEM = Problem(
    loss=_loss,
    outputs=_outputs,
    project=lambda actions, at: project_polytope(actions, at.faces, at.upper, at.lower),
)


def polygon(lessons: Lessons, index: int) -> np.ndarray:
    """The corners of one state's safe set, in order around it."""
    faces = np.vstack([lessons.faces[index], -lessons.faces[index]])
    bounds = np.r_[lessons.upper[index], -lessons.lower[index]]
    pairs = np.transpose(np.triu_indices(len(faces), 1))
    pairs = pairs[abs(np.linalg.det(faces[pairs])) > 1e-12]
    crossings = np.linalg.solve(faces[pairs], bounds[pairs][..., None])[..., 0]
    corners = crossings[(crossings @ faces.T <= bounds + 1e-9).all(axis=1)]
    across, up = (corners - corners.mean(axis=0)).T
    return corners[np.argsort(np.arctan2(up, across))]
