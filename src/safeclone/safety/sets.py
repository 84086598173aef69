"""Safe action sets that are computed once for a state, and projected onto many times."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from safeclone.batching import batched, in_chunks
from safeclone.task import Task

Units = Float[np.ndarray, "batch m"]
States = Float[np.ndarray, "batch n"]
Projection = Callable[[Any, Float[Array, "batch m"]], Float[Array, "batch m"]]


class SafeSets(ABC):
    """What training knows of safety. Actions are on the scale of `System.to_unit`.

    Attributes:
        projection: `projection(sets, actions)` gives the nearest safe actions, in JAX. A safe
            action comes back untouched, and an empty set gives NaN.
    """

    projection: Projection

    @abstractmethod
    def slack(self, states: States, actions: Units) -> Float[np.ndarray, " batch"]:
        """How far each action is inside its set, negative outside. Cheaper than `build`."""

    @abstractmethod
    def build(self, states: States, actions: Units) -> tuple[Any, Bool[np.ndarray, " batch"]]:
        """Each state's set, as a pytree of rows, and whether it holds any action.

        `actions` say where the set should be most accurate.
        """

    @abstractmethod
    def recoverable(self, states: States, margin: float = 0.0) -> Bool[np.ndarray, " batch"]:
        """Whether each state is safe now and is known to stay so, with `margin` to spare."""

    def corrected(self, states: States, actions: Units) -> Units:
        """The actions, with each unsafe one replaced by its projection if it has one."""
        unsafe = np.flatnonzero(self.slack(states, actions) < 0)
        sets, feasible = self.build(states[unsafe], actions[unsafe])
        targets = in_chunks(lambda rows: self.projection(*rows), (sets, actions[unsafe]), 512)
        actions = actions.copy()
        actions[unsafe[feasible]] = targets[feasible]
        return actions


class UserProjection(SafeSets):
    """The sets that `Task.project` stands for."""

    def __init__(self, task: Task) -> None:
        self.system = task.system
        self.projection, self._targets = _user_kernels(task)

    def slack(self, states: States, actions: Units) -> np.ndarray:
        distance = np.linalg.norm(self._targets(states, actions) - actions, axis=1)
        return np.nan_to_num(-distance, nan=-np.inf)

    def build(self, states: States, actions: Units) -> tuple[Any, np.ndarray]:
        return states, np.isfinite(self.slack(states, actions))

    def recoverable(self, states: States, margin: float = 0.0) -> np.ndarray:
        middle = np.zeros((len(states), len(self.system.actions)), np.float32)
        safe = (self.system.constraint_values(states) <= 0).all(axis=1)
        return safe & self.build(states, middle)[1]


@lru_cache(maxsize=8)
def _user_kernels(task: Task) -> tuple[Projection, Callable[..., np.ndarray]]:
    project, system = task.project, task.system
    assert project is not None

    def nearest(state: Array, unit: Array) -> Array:
        action = system.from_unit(unit)
        target = project(state, action)
        return jnp.where(jnp.all(target == action), unit, system.to_unit(target))

    return jax.jit(jax.vmap(nearest)), batched(nearest)


class SampledSet(NamedTuple):
    """Where f(u) = Σ wᵢ‖u - pᵢ‖ + a·u + b is at least 0, for simulated candidates pᵢ.

    f passes through the candidates' slacks. It is exact where the slack is affine in the action,
    in any dimension, and it can describe a set that is not convex.
    """

    points: Float[np.ndarray, "batch m candidates"]
    slacks: Float[np.ndarray, "batch candidates"]
    weights: Float[np.ndarray, "batch candidates"]
    affine: Float[np.ndarray, "batch m+1"]

    @classmethod
    def fit(
        cls, points: Float[np.ndarray, "batch candidates m"], slacks: np.ndarray
    ) -> "SampledSet":
        """Interpolate `slacks`, with a little smoothing for candidates that coincide."""
        batch, count, m = points.shape
        tail = np.concatenate([points, np.ones((batch, count, 1))], axis=2)
        matrix = np.zeros((batch, count + m + 1, count + m + 1))
        matrix[:, :count, :count] = np.sqrt(squared_distances(points, points))
        matrix[:, :count, count:], matrix[:, count:, :count] = tail, tail.swapaxes(1, 2)
        matrix += np.diag([-1e-5] * count + [1e-7] * (m + 1))[None]
        sides = np.pad(slacks, ((0, 0), (0, m + 1)))[:, :, None]
        solved = np.linalg.solve(matrix, sides)[:, :, 0].astype(np.float32)
        return cls(points.swapaxes(1, 2), slacks, solved[:, :count], solved[:, count:])


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between all pairs of points, for a batch of two point clouds."""
    total: Any = 0
    for axis in range(first.shape[2]):
        total = total + (first[:, :, None, axis] - second[:, None, :, axis]) ** 2
    return total


@jax.jit
def project_sampled(sets: SampledSet, actions: Float[Array, "batch m"]) -> Float[Array, "batch m"]:
    """Project onto cached sets; NaN where a set is empty.

    Two answers are tried, and the nearer one that is safe wins: a Newton step on f, and the
    point where f crosses zero on the way to the nearest safe candidate.
    """
    return jax.vmap(_project_one)(sets, actions)


def _project_one(cached: Any, action: Array) -> Array:
    def evaluate(point: Array) -> tuple[Array, Array, Array]:
        offsets = [point[i] - cached.points[i] for i in range(len(point))]
        distances = jnp.sqrt(sum(offset * offset for offset in offsets) + 1e-12)
        value = jnp.sum(cached.weights * distances) + jnp.sum(cached.affine[:-1] * point)
        pulls = cached.weights / jnp.maximum(distances, 0.05)
        slope = jnp.stack([jnp.sum(pulls * offset) for offset in offsets]) + cached.affine[:-1]
        return value + cached.affine[-1], slope, distances

    value, slope, distances = evaluate(action)
    distances = jnp.where(cached.slacks >= 0, distances, jnp.inf)
    nearest = jnp.argmin(distances)
    spare = cached.slacks[nearest]
    crossing = action + (cached.points[:, nearest] - action) * (value / (value - spare - 1e-12))

    slope = jnp.where((jnp.abs(action) >= 1) & (action * slope > 0), 0, slope)
    newton = jnp.clip(action - slope * (value / (jnp.sum(slope**2) + 1e-12)), -1, 1)
    better = (evaluate(newton)[0] >= 0.2 * value) & (
        jnp.sum((newton - action) ** 2) < jnp.sum((crossing - action) ** 2)
    )
    target = jnp.where(value >= 0, action, jnp.where(better, newton, crossing))
    return jnp.where(spare >= 0, target, jnp.nan)
