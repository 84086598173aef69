"""The double integrator's 20-step plans, and two networks that learn them from cost gradients."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, PyTree

from safeclone import seeds
from safeclone.experiments import toys
from safeclone.methods import Method, Problem
from safeclone.methods.diagnostics import rms
from safeclone.rollout import rollout
from safeclone.safety.convex import project_polytope
from safeclone.system import System

HORIZON = 20
DT = 0.1
STATE_LIMITS = np.array([4.0, 1.5])
INPUT_LIMIT = 3.0
TIGHTENING = 0.05
OVERSHOOT = 0.01
STATE_WEIGHTS = (1.0, 0.1)
INPUT_WEIGHT = 0.1
EPISODE_STEPS = 60

_A, _B = np.array([[1, DT], [0, 1]]), np.array([DT**2 / 2, DT])
# The states that a plan v reaches from x, stacked, are _FREE @ x + _FORCED @ v.
_POWERS = np.array([np.linalg.matrix_power(_A, k) for k in range(HORIZON + 1)])
_FREE = _POWERS[1:].reshape(-1, 2)
_FORCED = np.column_stack(
    [np.r_[np.zeros(2 * k), (_POWERS[: HORIZON - k] @ _B).ravel()] for k in range(HORIZON)]
)
_WEIGHTED = _FORCED.T * np.tile(STATE_WEIGHTS, HORIZON)
HESSIAN = _WEIGHTED @ _FORCED + INPUT_WEIGHT * np.eye(HORIZON)
FACES = np.vstack([np.eye(HORIZON), _FORCED])


class Plans(NamedTuple):
    """All that a learner is told about each state. The constrained optimum is not among it."""

    inputs: Any
    """What the network is fed."""
    free: Any
    """The unconstrained plan. Up to a constant, a plan v costs ½ (v - free)ᵀ H (v - free)."""
    upper: Any
    lower: Any


def plans(states: np.ndarray) -> Plans:
    """The planning problem at each state."""
    room = np.r_[np.full(HORIZON, INPUT_LIMIT), np.tile((1 - TIGHTENING) * STATE_LIMITS, HORIZON)]
    drift = np.hstack([np.zeros((len(states), HORIZON)), states @ _FREE.T])
    free = -states @ np.linalg.solve(HESSIAN, _WEIGHTED @ _FREE).T
    return Plans(states / STATE_LIMITS, free, room - drift, -room - drift)


class Sample(NamedTuple):
    """States that have a feasible plan, and v* at each, which is for scoring alone."""

    states: np.ndarray
    best: np.ndarray


def sample(rng: np.random.Generator, count: int) -> Sample:
    """`count` states, uniform over the part of the state bounds that has a feasible plan."""
    states = rng.uniform(-STATE_LIMITS, STATE_LIMITS, (2 * count, 2))
    _, free, upper, lower = plans(states)
    best = toys.optimum(HESSIAN, free, FACES, upper, lower)
    kept = np.flatnonzero(np.isfinite(best).all(axis=1))[:count]
    return Sample(states[kept], best[kept])


def _problem(act: Callable[[PyTree, Array], Array]) -> Problem:
    return Problem(
        loss=lambda params, batch: toys.quadratic(HESSIAN, act(params, batch.inputs) - batch.free),
        outputs=lambda params, batch: act(params, batch.inputs),
        project=lambda outputs, batch: project_polytope(outputs, FACES, batch.upper, batch.lower),
    )


DENSE = _problem(lambda layers, inputs: INPUT_LIMIT * toys.network(layers, inputs))
WHITENED = _problem(lambda weights, features: features @ weights)
_dense = jax.jit(DENSE.outputs)


class Dense:
    """A ReLU network that is trained whole, on minibatches."""

    def __init__(self, seed: int, hidden: tuple[int, ...], batch: int) -> None:
        self.params = toys.random_layers(seeds.stream(seed, "weights"), (2, *hidden, HORIZON))
        self.seed, self.batch = seed, batch

    def train(self, method: Method, states: np.ndarray, rates: np.ndarray) -> "Trained":
        minibatch = seeds.stream(self.seed, "minibatches"), self.batch
        (end,) = deque(toys.iterate(method, self.params, plans(states), rates, minibatch), 1)

        def plan(states: np.ndarray) -> np.ndarray:
            return np.asarray(_dense(end.params, Plans(states / STATE_LIMITS, None, None, None)))

        return Trained(plan, int(end.gradient_steps), end.params, plans(states))


class Whitened:
    """One fixed, random hidden layer, and an output layer that is trained on every state at once.

    The hidden layer's outputs are whitened over the training states. A plain gradient step is
    then a least-squares step, so the tangent kernel is close to an orthogonal projection and
    distorts only what the network cannot represent. Like the problem, the network is odd.
    """

    def __init__(self, seed: int, width: int, ridge: float) -> None:
        rng = seeds.stream(seed, "features")
        angles = rng.uniform(0, 2 * np.pi, width)
        self.slopes = np.stack([np.cos(angles), np.sin(angles)])
        self.offsets = np.sum(self.slopes * rng.uniform(-1, 1, (2, width)), axis=0)
        self.ridge = ridge

    def hidden(self, states: np.ndarray) -> np.ndarray:
        """The inputs, and units that saturate: each is the difference of two ReLUs."""
        inputs = states / STATE_LIMITS
        reach = abs(self.offsets)
        return np.hstack([inputs, np.clip(inputs @ self.slopes, -reach, reach)])

    def train(self, method: Method, states: np.ndarray, rates: np.ndarray) -> "Trained":
        hidden = self.hidden(states)
        gram = hidden.T @ hidden / len(states)
        root = np.linalg.cholesky(gram + self.ridge * np.eye(len(gram)))
        features = scipy.linalg.solve_triangular(root, hidden.T, lower=True).T
        data = plans(states)._replace(inputs=features)
        start = np.zeros((len(gram), HORIZON), np.float32)
        (end,) = deque(toys.iterate(method, start, data, rates), 1)
        weights = scipy.linalg.solve_triangular(root.T, end.params)
        return Trained(
            lambda states: self.hidden(states) @ weights, int(end.gradient_steps), end.params, data
        )


class Trained(NamedTuple):
    """A network's plans for a batch of states, and what `diagnose` needs to know of it."""

    plan: Callable[[np.ndarray], np.ndarray]
    steps: int
    params: PyTree
    data: Plans


@cache
def _system() -> System:
    return System(
        step=lambda state, action: _A @ state + _B * action,
        constraints=lambda state: abs(state) - STATE_LIMITS,
        action_limits=(-INPUT_LIMIT, INPUT_LIMIT),
        starts=(-STATE_LIMITS, STATE_LIMITS),
        dt=DT,
    )


def score(trained: Trained, training: Sample, unseen: Sample) -> dict[str, Any]:
    """Distances to v*, and episodes in which each step applies a fresh plan's first input.

    `violating` counts episodes that leave the true limits, and `overshooting` those that pass the
    tightened ones, which the plans are held to, by more than `OVERSHOOT`.
    """
    episodes = rollout(
        _system(), lambda states: trained.plan(states)[:, :1], unseen.states, EPISODE_STEPS
    )
    peaks = abs(episodes.states[:, 1:] / STATE_LIMITS).max(axis=(1, 2))
    return {
        "steps": trained.steps,
        "distance": rms(trained.plan(training.states) - training.best),
        "distance_unseen": rms(trained.plan(unseen.states) - unseen.best),
        "violating": int(np.sum(~(peaks <= 1))),
        "overshooting": int(np.sum(~(peaks <= (1 - TIGHTENING) * (1 + OVERSHOOT)))),
        "episodes": len(peaks),
    }
