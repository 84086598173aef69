"""Candidate updates, and the objective by which their combination is chosen.

The paper's bank holds only steps that the loss asked for. Once they all push on a constraint,
no combination of them is certified, and the update is zero for good. The sliding bank differs:

- Candidates are orthogonal and short, so that |ξ|ᵀ diag S all but vanishes from Equation 29.
- It remembers the normals of the active constraints, as far as earlier banks revealed them, and
  tries some new directions every step. The normals sharpen, and updates slide along them.
- It is as wide as the active constraints need, and no wider.
- It minimises a damped quadratic model of the loss over the region. Given an optimiser's raw
  step instead, it projects in a metric for which that step is steepest descent, so that the
  projected step descends too.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from safeclone import seeds
from safeclone.scpo.problem import Problem
from safeclone.scpo.region import Projection, Region
from safeclone.scpo.state import State
from safeclone.scpo.weights import Vector

_PROBE = 0.01  # a candidate's length, as a fraction of the expected update's
_RECENT = 6  # how many of the latest updates a sliding bank holds at most
_COLLINEAR = 0.999  # the cosine at which the paper's bank drops an old update for the raw step
NARROWEST, _PER_ACTIVE = 8, 5  # a sliding bank's width, and what each active constraint adds


class Bank(NamedTuple):
    """The rows of `candidates` are D's columns; the update minimises ½ ξᵀ metric ξ − pullᵀξ."""

    candidates: Float[np.ndarray, "candidates weights"]
    gram: Float[np.ndarray, "candidates candidates"]
    metric: Float[np.ndarray, "candidates candidates"]
    pull: Float[np.ndarray, " candidates"]

    def select(self, keep: Any) -> "Bank":
        """The bank of the candidates where `keep` is true."""
        if keep.all():
            return self
        both = np.ix_(keep, keep)
        return Bank(self.candidates[keep], self.gram[both], self.metric[both], self.pull[keep])


def paper_bank(problem: Problem, state: State, raw: Vector, width: int) -> Bank:
    """The latest updates, oldest first, and then the raw step."""
    old = state.memory[: width - 1][::-1]
    old = old[np.abs(old @ raw) < _COLLINEAR * np.linalg.norm(old, axis=1) * np.linalg.norm(raw)]
    candidates = np.array([_representable(problem, state, row) for row in (*old, raw)])
    gram = candidates @ candidates.T
    return Bank(candidates, gram, gram, candidates @ raw)


def sliding_bank(
    problem: Problem, state: State, gradient: Vector, raw: Vector | None, width: int, batch: Any
) -> Bank:
    """Orthogonal probes along the raw step, the gradient, the memory and new directions.

    New directions are products of the loss's Hessian with earlier ones, which lie where the
    weights matter; random ones fill in when those run out. Without a raw step, the same products
    give the quadratic model of the loss.
    """
    layout, rng = problem.layout, seeds.stream(problem.settings.seed, "scpo", int(state.steps))
    # Any shorter, and the differences that a probe measures would drown in rounding.
    shortest = max(
        4 * np.sqrt(layout.epsilon) * weight_scale(state.weights),
        30 * layout.epsilon * float(np.linalg.norm(state.weights)),
    )
    length = max(_PROBE * float(state.reach), shortest)
    memory = [row for row in state.memory if row.any()][: max(width // 2 - 1, 0)]
    first = deque([*([] if raw is None else [raw]), -gradient, *memory[:1]])
    last = deque(memory[1:])
    # A random direction tells about the normals only when the weights are few.
    random = min(0.35, 100 / layout.size) * width
    # The basis need only be roughly orthogonal, since S is measured on the candidates.
    basis = np.empty((width, layout.size), np.float32)
    candidates, bends = np.empty(basis.shape), np.empty(basis.shape)
    count = bent = 0

    def bend() -> Vector:
        nonlocal bent
        moved = problem.gradient(state.weights + candidates[bent], batch)[1]
        change = np.subtract(moved, gradient, out=bends[bent])
        change[~np.isfinite(change)] = 0
        bent += 1
        return change

    while count < width:
        if first:
            direction = first.popleft()
        elif count + len(last) >= width:
            direction = last.popleft()
        elif bent < count and count + len(last) + random < width:
            direction = bend()
        else:
            direction = rng.standard_normal(layout.size, np.float32)
        if _extend(basis, count, direction):
            candidates[count] = _representable(problem, state, length * basis[count])
            count += 1

    gram, pull = candidates @ candidates.T, -(candidates @ gradient)
    if raw is not None:
        # One BFGS update of the identity, after which the metric maps `raw` to the pull.
        along, gain = candidates @ raw, -gradient @ raw
        across = gain / (raw @ raw) * (gram - np.outer(along, along) / (raw @ raw))
        return Bank(candidates, gram, across + np.outer(pull, pull) / gain, pull)
    while bent < width:
        bend()
    hessian = bends @ candidates.T
    roots, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return Bank(candidates, gram, (axes * np.abs(roots)) @ axes.T + state.damping * gram, pull)


def remembered(
    problem: Problem, state: State, bank: Bank, region: Region, found: Projection, update: Vector
) -> tuple[np.ndarray, int]:
    """The next step's memory, and the width of its bank."""
    memory, most = state.memory, problem.settings.bank_size
    latest = [update] if update.any() else []
    if problem.settings.algorithm == "paper":
        return np.array([*latest, *memory][: len(memory)]).reshape(memory.shape), most
    slopes = np.linalg.norm(region.changes / np.sqrt(region.gram.diagonal()), axis=1)
    near = np.flatnonzero(region.slack < slopes * np.linalg.norm(update))
    near = np.union1d(near, np.flatnonzero(found.multipliers * slopes))
    near = near[np.argsort(region.slack[near] / slopes[near])][: len(memory)]
    normals = (region.changes[near] / region.gram.diagonal()) @ bank.candidates
    recent = [*latest, *memory][: min(_RECENT, max(int(state.width) // 8, 1))]
    memory = np.zeros_like(memory)
    for row, direction in zip(memory, [*recent, *normals], strict=False):
        row[:] = direction / (np.linalg.norm(direction) or 1)
    active = int(np.count_nonzero(found.multipliers))
    wanted = NARROWEST + _PER_ACTIVE * active if latest else 2 * int(state.width)
    return memory, min(max(wanted, int(state.width) - 1), most)


def weight_scale(weights: Vector) -> float:
    """The size against which a change of the weights counts as small."""
    return max(float(np.sqrt(np.mean(weights**2))), 1.0)


def _extend(basis: np.ndarray, count: int, direction: Vector) -> bool:
    """Set row `count` to the part of `direction` that is across the rows before it, if any is."""
    row, before = basis[count], basis[:count]
    np.divide(direction, np.linalg.norm(direction) or 1, out=row)
    row -= (before @ row) @ before
    if (left := np.linalg.norm(row)) < 0.1:  # So much cancelled that rounding could tilt the rest.
        row -= (before @ row) @ before
        left = np.linalg.norm(row)
    row /= left or 1
    return bool(left > 1e-4)


def _representable(problem: Problem, state: State, update: Vector) -> Vector:
    return problem.layout.rounded(state.weights + update) - state.weights
