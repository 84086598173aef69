"""Exact Euclidean projections onto convex sets, for use as `Problem.project`.

Each takes points of shape `(batch, m)` and works under `jit` and `vmap`. Each argument that
describes the set is either shared by the batch or has a leading batch axis, so the set can depend
on the state. A point inside its set comes back bit for bit. An empty set, or a point that is not
finite, gives a row of NaN, which the methods read as "no target".
"""

from functools import partial
from typing import Any

import daqp
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from safeclone.errors import InputError

Points = Float[Array, "batch m"]

_NEWTON_STEPS = 16
# Relative to the size of the correction: what the solver aims for, and what is accepted.
_SOLVER_TOLERANCE = 1e-9
_RESIDUAL_TOLERANCE = 1e-6


def project_box(points: ArrayLike, low: ArrayLike, high: ArrayLike) -> Points:
    """Project onto `low <= x <= high`. A bound may be infinite."""
    points = _points(points)
    low, high = _spread(low, points.shape, "low"), _spread(high, points.shape, "high")
    return _or_nan(points, jnp.clip(points, low, high), (low <= high).all(axis=1))


def project_ball(points: ArrayLike, centre: ArrayLike, radius: ArrayLike) -> Points:
    """Project onto `‖x - centre‖ <= radius`."""
    points = _points(points)
    centre = _spread(centre, points.shape, "centre")
    radius = _spread(radius, points.shape[:1], "radius")[:, None]
    length = _length(points - centre)
    nearest = jnp.where(length <= radius, points, centre + (points - centre) / length * radius)
    return _or_nan(points, nearest, radius[:, 0] >= 0)


def project_ellipsoid(
    points: ArrayLike, centre: ArrayLike, radii: ArrayLike, axes: ArrayLike | None = None
) -> Points:
    """Project onto `‖axesᵀ (x - centre) / radii‖ <= 1`.

    Args:
        radii: the semi-axes. One that is 0 flattens the set.
        axes: an orthogonal matrix with the principal directions as columns; by default the
            identity. For `xᵀ S x <= 1`, take `values, axes = eigh(S)` and `radii = values**-0.5`.
    """
    points = _points(points)
    centre, radii = _spread(centre, points.shape, "centre"), _spread(radii, points.shape, "radii")
    valid = (radii >= 0).all(axis=1)
    local = points - centre
    if axes is not None:
        axes = _spread(axes, (*points.shape, points.shape[1]), "axes")
        gram = jnp.einsum("bji,bjk->bik", axes, axes, precision="highest")
        valid &= (abs(gram - jnp.eye(points.shape[1])[None]) < 1e-4).all(axis=(1, 2))
        local = jnp.einsum("bji,bj->bi", axes, local, precision="highest")
    inside = _length(jnp.where(local == 0, 0, local / radii)) <= 1
    local = _onto_surface(local, radii)
    if axes is not None:
        local = jnp.einsum("bij,bj->bi", axes, local, precision="highest")
    return _or_nan(points, jnp.where(inside, points, centre + local), valid)


def _onto_surface(local: Points, radii: Points) -> Points:
    """The nearest point is r² y / (r² + t), for the multiplier t at which it is on the surface.

    1 / ‖r y / (r² + t)‖ is concave in t and almost straight, so Newton's method rises to the
    root from any lower bound, and quickly.
    """
    tiny = jnp.finfo(local.dtype).tiny
    longest = radii.max(axis=1, keepdims=True)
    scale = jnp.where(longest > 0, longest, 1)
    squares, products = (radii / scale) ** 2, (radii / scale) * (local / scale)

    def newton(_: int, multiplier: Array) -> Array:
        shifted = jnp.maximum(squares + multiplier, tiny)
        unit = products / shifted
        squared = jnp.sum(unit**2, axis=1, keepdims=True)
        slope = jnp.sum(unit**2 / shifted, axis=1, keepdims=True)
        return multiplier + jnp.where(squared > 1, (jnp.sqrt(squared) - 1) * squared / slope, 0)

    lower_bound = jnp.maximum(abs(products) - squares, 0).max(axis=1, keepdims=True)
    multiplier = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, lower_bound)
    return radii * (products / jnp.maximum(squares + multiplier, tiny))


def project_polytope(
    points: ArrayLike, matrix: ArrayLike, upper: ArrayLike, lower: ArrayLike = -np.inf
) -> Points:
    """Project onto `lower <= matrix @ x <= upper`.

    Points outside are solved for on the host, in double precision, by DAQP's dual active-set
    method. An answer that then fails the optimality conditions is replaced by NaN. Rows may be
    repeated, parallel or zero, and an infinite bound pads a set that has fewer faces.
    """
    points, matrix = _points(points), jnp.asarray(matrix, float)
    count, size = points.shape
    if matrix.ndim < 2 or matrix.shape[-1] != size or matrix.shape[:-2] not in ((), (count,)):
        raise InputError(
            f"matrix must have shape (faces, {size}) or ({count}, faces, {size}), "
            f"not {matrix.shape}."
        )
    shape = (count, matrix.shape[-2])
    arguments = points, matrix, _spread(upper, shape, "upper"), _spread(lower, shape, "lower")
    result = jax.ShapeDtypeStruct(points.shape, points.dtype)
    # On a CPU, `pure_callback` hands the copying of large arguments to the thread pool that it is
    # itself running on, and with one core waits for ever. Reading the buffers copies nothing.
    return jax.lax.platform_dependent(
        *jax.lax.stop_gradient(arguments),
        cpu=buffer_callback(_polytope_in_place, result, vmap_method="sequential"),
        default=partial(jax.pure_callback, _polytope_on_host, result, vmap_method="sequential"),
    )


def _polytope_in_place(_context: object, out: Any, *arguments: Any) -> None:
    np.asarray(out)[...] = _polytope_on_host(*map(np.asarray, arguments))


@np.errstate(all="ignore")
def _polytope_on_host(*arguments: Any) -> np.ndarray:
    points, matrix, upper, lower = (np.asarray(argument).astype(float) for argument in arguments)
    # With unit normals, the point as the origin and the worst violation as the unit of length,
    # the solver's absolute tolerances mean the same at every scale.
    lengths = np.linalg.norm(matrix, axis=-1)
    blank = lengths == 0
    lengths[blank] = 1
    normals = matrix / lengths[..., None]
    heights = _times(normals, points)
    upper, lower = upper / lengths - heights, lower / lengths - heights
    worst = np.maximum(-upper, lower).max(axis=1, initial=0)
    empty = (lower > upper) | (blank & ((upper < 0) | (lower > 0)))
    valid = np.isfinite(worst) & np.isfinite(points).all(axis=1) & ~empty.any(axis=1)

    nearest = np.where(valid[:, None], points, np.nan)
    outside = valid & (worst > 0)
    unit = worst[outside, None]
    nearest[outside] += unit * _shortest(
        normals if normals.ndim == 2 else normals[outside],
        upper[outside] / unit,
        lower[outside] / unit,
    )
    return nearest.astype(arguments[0].dtype)


def _shortest(normals: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """For each row of the bounds, the shortest d with `lower <= normals @ d <= upper`."""
    (count, faces), size = upper.shape, normals.shape[-1]
    identity, zero, inequalities = np.eye(size), np.zeros(size), np.zeros(faces, np.intc)
    moves, multipliers = np.full((count, size), np.nan), np.zeros((count, faces))
    for row in range(count):
        own = normals if normals.ndim == 2 else normals[row]
        move, _, status, info = daqp.solve(
            identity, zero, own, upper[row], lower[row], inequalities, primal_tol=_SOLVER_TOLERANCE
        )
        if status > 0:
            moves[row], multipliers[row] = move, info["lam"]

    heights = _times(normals, moves)
    gaps = np.where(multipliers > 0, upper - heights, np.where(multipliers < 0, heights - lower, 0))
    stationarity = moves + _times(normals.swapaxes(-1, -2), multipliers)
    residuals = np.hstack([heights - upper, lower - heights, gaps, abs(stationarity)])
    optimal = residuals.max(axis=1) <= _RESIDUAL_TOLERANCE * np.linalg.norm(moves, axis=1)
    return np.where(optimal[:, None], moves, np.nan)


def _times(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return vectors @ matrix.T if matrix.ndim == 2 else np.einsum("bij,bj->bi", matrix, vectors)


def _points(points: ArrayLike) -> Points:
    points = jnp.asarray(points, float)
    if points.ndim != 2 or points.shape[1] == 0:
        raise InputError(f"points must have shape (batch, m), not {points.shape}.")
    return points


def _spread(value: ArrayLike, shape: tuple[int, ...], name: str) -> Array:
    value = jnp.asarray(value, float)
    try:
        return jnp.broadcast_to(value, shape)
    except ValueError:
        raise InputError(
            f"{name} must have shape {shape[1:]} or {shape}, not {value.shape}."
        ) from None


def _length(vectors: Points) -> Array:
    """Row norms, whose squares neither overflow nor underflow."""
    largest = jnp.maximum(abs(vectors).max(axis=1, keepdims=True), jnp.finfo(vectors.dtype).tiny)
    return largest * jnp.linalg.norm(vectors / largest, axis=1, keepdims=True)


def _or_nan(points: Points, nearest: Points, valid: Array) -> Points:
    valid &= jnp.isfinite(points).all(axis=1) & jnp.isfinite(nearest).all(axis=1)
    return jnp.where(valid[:, None], nearest, jnp.nan)
