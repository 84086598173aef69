"""The interleaving paper's affine toy: one state, two outputs and an ellipse of safe actions.

The output is v = L w for weights w, where L Lᵀ = H = [[1, h], [h, 1]]. A plain gradient step on
the weights then moves v along -H g, so the library's own update rules make the paper's recursions.
"""

from typing import NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from safeclone.batching import batched
from safeclone.experiments import toys
from safeclone.methods import Budget, Fused, Interleaved, Method, Problem
from safeclone.methods.diagnostics import distortion
from safeclone.safety.convex import project_ellipsoid

RADII = np.array([1.2, 0.9])
DEMONSTRATION = np.array([1.9, 0.5])
START = np.array([-0.4, -0.5])
FIRST_RATE, LAST_RATE = 0.2, 0.002

PROBLEM = Problem(
    loss=lambda weights, root: toys.quadratic(np.eye(2), weights @ root.T - DEMONSTRATION[None]),
    outputs=lambda weights, root: weights @ root.T,
    project=lambda outputs, _: project_ellipsoid(outputs, 0, RADII),
)
_nearest = batched(lambda point: PROBLEM.project(point[None], None)[0])
_PLAIN = optax.identity()


def nearest(points: ArrayLike) -> np.ndarray:
    """The projections of one point or of many."""
    return _nearest(np.reshape(points, (-1, 2)).astype(np.float32)).reshape(np.shape(points))


def outside(points: ArrayLike) -> np.ndarray:
    """Distances to the safe set."""
    return np.linalg.norm(np.asarray(points, np.float32) - nearest(points).astype(float), axis=-1)


def from_optimum(points: ArrayLike) -> np.ndarray:
    """Distances to v*."""
    return np.linalg.norm(np.asarray(points, float) - nearest(DEMONSTRATION), axis=-1)


class Path(NamedTuple):
    """The output and the gradient steps so far, before training and after each iteration."""

    points: np.ndarray
    steps: np.ndarray


class Toy(NamedTuple):
    """The toy at one coupling h."""

    coupling: float

    @property
    def kernel(self) -> np.ndarray:
        return np.array([[1, self.coupling], [self.coupling, 1]])

    @property
    def safety_rate(self) -> float:
        return 0.9 / (1 + self.coupling)

    @property
    def rates(self) -> np.ndarray:
        """The recipe's decaying learning rates, one for each iteration of its run."""
        length = round(80 * (1 + self.coupling) / (1 - self.coupling))
        return np.geomspace(FIRST_RATE, LAST_RATE, length, endpoint=False)

    def stability_limit(self, weight: float) -> float:
        """Fused training is stable at every rate below this."""
        return 2 / ((1 + weight) * (1 + self.coupling))

    def fused(self, weight: float, rates: np.ndarray, *, normalise: bool = False) -> Path:
        return self._run(Fused(PROBLEM, _PLAIN, safety_weight=weight, normalise=normalise), rates)

    def interleaved(
        self,
        rates: np.ndarray,
        *,
        refresh: bool = True,
        block: int | None = None,
        start: np.ndarray = START,
    ) -> Path:
        """With K_t = ⌈ln(t + 2)⌉, or else with `block` safety steps each iteration."""
        budget = Budget(growth=1) if block is None else Budget(constant=block)
        method = Interleaved(PROBLEM, _PLAIN, budget, safety_rate=self.safety_rate, refresh=refresh)
        return self._run(method, rates, start)

    def residuals(self, steps: int, *, refresh: bool) -> np.ndarray:
        """The distance to the target along one safety block that begins at the demonstration."""
        points = [
            self.interleaved(np.zeros(1), refresh=refresh, block=k, start=DEMONSTRATION).points[-1]
            for k in range(steps + 1)
        ]
        return outside(points) if refresh else from_optimum(points)

    def imitated(self, path: Path, rates: np.ndarray) -> np.ndarray:
        """Where each imitation step ends and its safety block begins."""
        before = path.points[:-1]
        return before - rates[:, None] * (before - DEMONSTRATION) @ self.kernel

    def tilts(self, path: Path, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """κ and κ_S of an interleaved run: the largest tilts up to each iteration.

        The outward normal is taken at both ends of each block that has something to correct.
        """

        def largest(moves: np.ndarray) -> np.ndarray:
            return np.maximum.accumulate([distortion(move, self.kernel @ move) for move in moves])

        begun = self.imitated(path, rates)
        active = (outside(begun) > 0)[:, None]
        ends = [largest(active * nearest(end) / RADII**2) for end in (begun, path.points[1:])]
        return largest(path.points[:-1] - DEMONSTRATION), np.maximum(*ends)

    def _run(self, method: Method, rates: np.ndarray, start: np.ndarray = START) -> Path:
        root = np.linalg.cholesky(self.kernel).astype(np.float32)
        weights = np.linalg.solve(root, start)[None].astype(np.float32)
        states = toys.iterate(method, weights, root, rates)
        visited, steps = zip(
            *jax.device_get([(state.params, state.gradient_steps) for state in states]), strict=True
        )
        points = np.concatenate(visited).astype(float)
        points[~(abs(points) < 1e30).all(axis=1)] = np.nan
        return Path(points @ root.T, np.array(steps))
