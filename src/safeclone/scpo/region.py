"""The region that a bank certifies (Equation 29), and the projection onto it."""

from typing import NamedTuple

import daqp
import numpy as np
from jaxtyping import Float

_ROUNDS = 60  # of linearising; a curvature bound that is 2^k too large costs about k of them
_ROWS = 128  # constraints that join the program at a time, since few of thousands ever bind
_RIDGE = 1e-9  # keeps the program strictly convex when candidates are collinear


class Region(NamedTuple):
    """The coefficients ξ whose update Dξ provably keeps every constraint at or below 0:

        (1 − 1ᵀξ) g₀ + Gξ + ½ ℓ (ξᵀSξ + |ξ|ᵀ diag S) ≤ 0.

    The region is convex and holds ξ = 0, so a shortened update stays in it.

    Attributes:
        values: g₀, the constraints at the current weights.
        samples: G, with one column of constraint values for each candidate in D.
        gram: S = DᵀD. No candidate may be zero.
        curvature: ℓ, a bound on the norm of each constraint's Hessian.
        rounding: a bound on the rounding error in one evaluation of each constraint. The left
            side is raised by what that error can add, which the paper's exact arithmetic omits.
    """

    values: Float[np.ndarray, " constraints"]
    samples: Float[np.ndarray, "constraints candidates"]
    gram: Float[np.ndarray, "candidates candidates"]
    curvature: Float[np.ndarray, " constraints"]
    rounding: Float[np.ndarray, " constraints"]

    @property
    def changes(self) -> Float[np.ndarray, "constraints candidates"]:
        """What each candidate adds to each constraint."""
        return self.samples - self.values[:, None]

    @property
    def slack(self) -> Float[np.ndarray, " constraints"]:
        """How far each constraint may rise."""
        return np.maximum(-self.values - self.rounding, 0)

    def spread(self, coefficients: np.ndarray) -> np.ndarray:
        """½ (ξᵀSξ + |ξ|ᵀ diag S): times ℓ, the most that the interpolated values can be off."""
        square = ((coefficients @ self.gram) * coefficients).sum(axis=-1)
        return (square + np.abs(coefficients) @ self.gram.diagonal()) / 2

    def bound(self, coefficients: np.ndarray) -> np.ndarray:
        """The left side for one ξ or an array of them: at most 0 where ξ is certified."""
        rise = coefficients @ self.changes.T + self.spread(coefficients)[..., None] * self.curvature
        return rise + np.abs(coefficients).sum(axis=-1)[..., None] * self.rounding - self.slack


class Projection(NamedTuple):
    """The solution, and the Lagrange multiplier of each constraint."""

    coefficients: Float[np.ndarray, " candidates"]
    multipliers: Float[np.ndarray, " constraints"]


def project(
    region: Region,
    metric: Float[np.ndarray, "candidates candidates"],
    pull: Float[np.ndarray, " candidates"],
) -> Projection:
    """Minimise ½ ξᵀ metric ξ − pullᵀξ over the region.

    With `metric` = S and `pull` = Dᵀ raw, Dξ is the certified update nearest to the raw step,
    and is no longer than it. The answer is checked against the region and shortened until it
    holds, so a failure of the solver gives a smaller update, or zero, and never a wrong one.
    """
    size, count = len(pull), len(region.values)
    if not pull.any():
        return Projection(np.zeros(size), np.zeros(count))

    # In these units every candidate, the free minimiser and every constraint's row is of order 1.
    unit = 1 / np.sqrt(region.gram.diagonal())
    metric = metric * np.outer(unit, unit)
    metric = metric + _RIDGE * metric.diagonal().max() * np.eye(size)
    free = np.linalg.solve(metric, pull * unit)
    length, weight = np.linalg.norm(free), metric.diagonal().max()
    unit, metric = unit * length, metric / weight

    slopes = region.changes * unit
    kinks = np.outer(region.curvature / 2, region.gram.diagonal() * unit)
    kinks += np.outer(region.rounding, unit)
    gram = region.gram * np.outer(unit, unit) / length**2
    curvature = region.curvature * length**2
    scale = np.abs(slopes).max(axis=1) + kinks.max(axis=1)
    scale[scale == 0] = 1
    program = _Program(
        slopes / scale[:, None],
        kinks / scale[:, None],
        curvature / scale,
        region.slack / scale,
        gram,
    )
    point, multipliers = program.solve(metric, metric @ free / length)
    return Projection(
        program.stops(point).min() * point * unit, multipliers * weight * length**2 / scale
    )


class _Program(NamedTuple):
    """The constraints  slopes x + kinks |x| + ½ curvature xᵀ gram x ≤ slack."""

    slopes: np.ndarray
    kinks: np.ndarray
    curvature: np.ndarray
    slack: np.ndarray
    gram: np.ndarray

    def solve(self, metric: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton's method on the one quadratic that all constraints share.

        Each round linearises it and solves a quadratic program in x = p − n, with p, n ≥ 0.
        A term in pᵀn makes that program strictly convex, and vanishes at its solution.
        """
        size, count = len(pull), len(self.slack)
        split = np.hstack([np.eye(size), -np.eye(size)])
        overlap = np.linalg.eigvalsh(metric)[0] * np.roll(np.eye(2 * size), size, axis=0)
        point, multipliers = np.zeros(size), np.zeros(count)
        used = np.zeros(count, bool)
        used[np.argsort(self.slack)[:_ROWS]] = True
        for _ in range(_ROUNDS):
            tangent, stiffness = self.gram @ point, multipliers @ self.curvature
            curvature, kinks = self.curvature[used], self.kinks[used]
            rows = self.slopes[used] + np.outer(curvature, tangent)
            upper = self.slack[used] + curvature * (point @ tangent) / 2
            parts, _, status, info = daqp.solve(
                split.T @ (metric + stiffness * self.gram) @ split + (1 + stiffness) * overlap,
                -(pull + stiffness * tangent) @ split,
                np.hstack([kinks + rows, kinks - rows]),
                np.concatenate([np.full(2 * size, np.inf), upper]),
                np.concatenate([np.zeros(2 * size), np.full(len(upper), -np.inf)]),
                primal_tol=1e-11,
            )
            if status != 1 or not np.isfinite(parts).all():
                break
            move = split @ parts - point
            point = point + move
            multipliers[used] = np.maximum(info["lam"][2 * size :], 0)
            stops = np.where(used, 1, self.stops(point)) if count > _ROWS else np.ones(1)
            if missed := np.count_nonzero(stops < 1):
                used[np.argsort(stops)[: min(missed, _ROWS)]] = True
            elif move @ self.gram @ move <= 1e-8 * (point @ self.gram @ point):
                break
        return point, multipliers

    def stops(self, point: np.ndarray) -> np.ndarray:
        """For each constraint, the largest s up to 1 for which s · point meets it."""
        linear = self.slopes @ point + self.kinks @ np.abs(point) - 1e-10 * np.abs(point).sum()
        square = self.curvature * max(point @ self.gram @ point, 0) / 2
        root = np.sqrt(linear**2 + 4 * square * self.slack)
        with np.errstate(all="ignore"):
            ends = np.where(
                linear > 0, 2 * self.slack / (linear + root), (root - linear) / square / 2
            )
        return np.where(linear + square > self.slack, ends, 1)
