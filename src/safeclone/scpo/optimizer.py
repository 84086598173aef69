"""One step of SCPO: propose, evaluate the bank, project, backtrack and re-check."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from safeclone.errors import InputError
from safeclone.scpo.bank import NARROWEST, Bank, paper_bank, remembered, sliding_bank, weight_scale
from safeclone.scpo.problem import Problem, require_count
from safeclone.scpo.region import Projection, Region, project
from safeclone.scpo.state import State
from safeclone.scpo.weights import Vector

_ARMIJO = 1e-4  # the share of the first-order decrease that an update must achieve
_HALVINGS = 20
_RELAX = 0.5  # what is left of a curvature bound after a step that did not need it
_CAUTION = 1.25  # a bound is this many times the curvature that was seen


class Info(NamedTuple):
    """What happened in a step.

    Attributes:
        accepted: whether the weights changed.
        rejections: how many re-checks failed.
        raw: the proposed step, within the trust radius. None for the quadratic model.
        candidates: the bank, one row each, less those whose constraints were not finite.
        region: what they certify, under the final curvature bounds. None if there are none.
        coefficients: the projection ξ, before backtracking.
    """

    accepted: bool
    rejections: int
    raw: Vector | None
    candidates: np.ndarray
    region: Region | None
    coefficients: np.ndarray


def init(problem: Problem, batch: Any = None) -> State:
    """The state at the problem's start, which is refused unless it is feasible."""
    layout, values = problem.layout, problem.start_values
    _require_feasible(problem, values)
    loss, gradient = problem.gradient(layout.start, batch)
    if not (np.isfinite(loss) and np.isfinite(gradient).all()):
        raise InputError(f"The loss ({loss}) or its gradient is not finite at the start.")
    reach = min(0.1 * weight_scale(layout.start), problem.settings.trust_radius)
    weights = jax.tree.map(jnp.asarray, layout.weights(layout.start))
    size = problem.settings.bank_size
    return State(
        weights=layout.start,
        values=values,
        loss=np.asarray(loss),
        memory=np.zeros(_memory_shape(problem), np.float32),
        width=np.asarray(size if problem.settings.algorithm == "paper" else min(size, NARROWEST)),
        curvature=_given_curvature(problem),
        slopes=np.zeros_like(values),
        damping=np.asarray((np.linalg.norm(gradient) or 1.0) / reach),
        reach=np.asarray(reach),
        proposal=() if problem.proposal is None else problem.proposal.init(weights),
        steps=np.asarray(0),
        evaluations=np.asarray(1),
        rejections=np.asarray(0),
        stalls=np.asarray(0),
    )


def resumed(problem: Problem, state: State) -> State:
    """A state from an earlier run, which is refused unless it fits and is still feasible."""
    if np.shape(state.memory) != _memory_shape(problem) or len(state.values) != len(problem.names):
        raise InputError("The state has other weights, constraints or settings than the problem.")
    state = jax.tree.map(np.asarray, state)
    values = problem.check(state.weights)
    _require_feasible(problem, values)
    return state._replace(values=values, evaluations=np.asarray(state.evaluations + 1))


def _memory_shape(problem: Problem) -> tuple[int, int]:
    size = problem.settings.bank_size
    return size - 1 if problem.settings.algorithm == "paper" else size // 2, problem.layout.size


def _require_feasible(problem: Problem, values: np.ndarray) -> None:
    """Refuse a start with these constraint values if any is above 0, naming the worst."""
    violated = np.argsort(-values, kind="stable")[: np.count_nonzero(values > 0)]
    if len(violated):
        worst = ", ".join(
            f"{problem.names[i]} is {f'{values[i]:.6g}' if values[i] < np.inf else 'not finite'}"
            for i in violated[:5]
        )
        raise InputError(
            f"The start is infeasible: {worst} ({len(violated)} of {len(values)} values are not "
            "at most 0). SCPO keeps weights feasible, and cannot make them so."
        )


def step(
    problem: Problem, state: State, batch: Any = None, *, budget: int | None = None
) -> tuple[State, Info]:
    """One update, which is zero unless it lowers the loss and passes the re-check.

    `state` is left as it was, so it is still good if this raises. `budget` is the most
    evaluations of the constraints that the step may use.
    """
    settings = problem.settings
    budget = settings.bank_size + settings.retries + 1 if budget is None else budget
    require_count("budget", budget, 2)
    state = state._replace(weights=np.asarray(state.weights, np.float64))
    loss, gradient = problem.gradient(state.weights, batch)
    if not (np.isfinite(loss) and np.isfinite(gradient).all()):
        return _stalled(state, None)
    state = state._replace(loss=np.asarray(loss))
    if not gradient.any():
        return _stalled(state, None)

    raw, width = None, min(int(state.width), budget - 1)
    if problem.proposal is not None:
        raw, proposal = problem.propose(gradient, state.proposal, state.weights)
        state = state._replace(proposal=proposal)
        if not 0 < (length := np.linalg.norm(raw)) < np.inf:
            return _stalled(state, None)
        if gradient @ raw > -1e-3 * length * np.linalg.norm(gradient):  # momentum points uphill
            raw = -gradient * (length / np.linalg.norm(gradient))
        raw = raw * min(1, settings.trust_radius / length)
    if raw is not None and settings.algorithm == "paper":
        bank = paper_bank(problem, state, raw, width)
    else:
        bank = sliding_bank(problem, state, gradient, raw, min(width, len(gradient)), batch)

    bank = bank.select(bank.gram.diagonal() > 0)
    if not len(bank.candidates):
        return _stalled(state, raw)
    samples = problem.sample(state.weights, bank.candidates)
    state = state._replace(evaluations=np.asarray(state.evaluations + len(samples)))
    usable = np.isfinite(samples).all(axis=1)
    if not usable.any():
        return _stalled(state._replace(reach=np.asarray(state.reach / 10)), raw)
    bank = bank.select(usable)
    state, region = _region(problem, state, bank, samples[usable].T)
    tries = min(settings.retries + 1, budget - len(samples))
    return _descend(problem, state, bank, region, gradient, raw, batch, tries)


def _region(
    problem: Problem, state: State, bank: Bank, samples: np.ndarray
) -> tuple[State, Region]:
    gram, values = bank.gram, np.asarray(state.values, np.float64)
    # A bank that runs along a constraint hides its slope, so earlier banks have a say.
    slopes = (np.abs(samples - values[:, None]) / np.sqrt(gram.diagonal())).max(axis=1)
    slopes = np.maximum(slopes, 0.95 * state.slopes)
    rounding = problem.layout.epsilon * (np.abs(values) + slopes * weight_scale(state.weights))
    region = Region(values, samples, gram, np.asarray(state.curvature, np.float64), rounding)
    return state._replace(slopes=slopes), region


def _descend(
    problem: Problem,
    state: State,
    bank: Bank,
    region: Region,
    gradient: Vector,
    raw: Vector | None,
    batch: Any,
    tries: int,
) -> tuple[State, Info]:
    """Project, backtrack and re-check, tightening the bounds after each failure."""
    given, radius = _given_curvature(problem), problem.settings.trust_radius
    update, quality, rejections = np.zeros_like(gradient), 0.0, 0
    curvature = np.maximum(given, _RELAX**2 * region.curvature)
    for _ in range(tries):
        found = project(region, bank.metric, bank.pull)
        trial = _backtrack(problem, state, bank, found, gradient, batch, radius)
        if trial is None:
            break
        weights, loss, fraction = trial
        taken, values = fraction * found.coefficients, problem.check(weights)
        state = state._replace(evaluations=np.asarray(state.evaluations + 1))
        seen = _seen_curvature(region, taken, values)
        if (values <= 0).all():
            predicted = bank.pull @ taken - taken @ bank.metric @ taken / 2
            quality = fraction * (state.loss - loss) / predicted
            update = weights - state.weights
            estimate = seen if problem.settings.curvature is None else given
            curvature = np.maximum(_RELAX * region.curvature, estimate)
            state = state._replace(weights=weights, values=values, loss=np.asarray(loss))
            break
        rejections += 1
        curvature = np.maximum(region.curvature * np.where(values > 0, 2, 1), seen)
        region = region._replace(curvature=curvature)
        if np.isinf(values).any() or rejections > 2:  # no curvature explains it, so come closer
            radius = float(np.linalg.norm(weights - state.weights)) / 4

    accepted = bool(update.any())
    memory, width = remembered(problem, state, bank, region, found, update)
    factor = 1 / 3 if quality > 0.75 else 1 if quality > 0.25 else 3
    # Within these, the model's free minimiser is neither out of sight nor lost in rounding.
    unit = np.linalg.norm(gradient) / weight_scale(state.weights)
    state = state._replace(
        memory=memory,
        width=np.asarray(width),
        curvature=curvature,
        damping=np.asarray(np.clip(state.damping * factor, 1e-4 * unit, 1e6 * unit)),
        reach=np.asarray(np.linalg.norm(update) if accepted else state.reach / 2),
        steps=np.asarray(state.steps + 1),
        rejections=np.asarray(state.rejections + rejections),
        stalls=np.asarray(0 if accepted else state.stalls + 1),
    )
    return state, Info(accepted, rejections, raw, bank.candidates, region, found.coefficients)


def _backtrack(
    problem: Problem,
    state: State,
    bank: Bank,
    found: Projection,
    gradient: Vector,
    batch: Any,
    radius: float,
) -> tuple[Vector, float, float] | None:
    """Halve the update until Armijo's condition holds: the weights, their loss, the fraction."""
    update = found.coefficients @ bank.candidates
    slope, before = float(gradient @ update), float(state.loss)
    if not slope < 0:
        return None
    # A decrease within rounding could be a rise when the same loss is compiled another way.
    least = 4 * min(problem.layout.epsilon, 2.0**-23) * abs(before)
    fraction = min(1.0, radius / float(np.linalg.norm(update)))
    for _ in range(_HALVINGS):
        if -fraction * slope <= least:
            break
        weights = problem.layout.rounded(state.weights + fraction * update)
        loss = problem.loss(weights, batch)
        if -np.inf < loss < before - max(-_ARMIJO * fraction * slope, least):
            return weights, loss, fraction
        fraction /= 2
    return None


def _seen_curvature(region: Region, taken: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Bounds under which Equation 29 would have covered `values`, with room to spare."""
    error = values - region.values - region.changes @ taken
    error -= np.where(values <= 0, region.rounding * (1 + np.abs(taken).sum()), 0)
    return _CAUTION * np.where(np.isfinite(error), error.clip(0), 0) / region.spread(taken)


def _stalled(state: State, raw: Vector | None) -> tuple[State, Info]:
    state = state._replace(steps=np.asarray(state.steps + 1), stalls=np.asarray(state.stalls + 1))
    return state, Info(False, 0, raw, np.zeros((0, len(state.weights))), None, np.zeros(0))


def _given_curvature(problem: Problem) -> np.ndarray:
    given, count = problem.settings.curvature, len(problem.names)
    bounds = np.asarray(0 if given is None else given, np.float64).ravel()
    if len(bounds) not in (1, count):
        raise InputError(f"curvature has {len(bounds)} bounds for {count} constraints.")
    return bounds * np.ones(count)
