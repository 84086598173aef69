"""Gradient steps on the stored labels and safety states."""

from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone.batching import ONE_THREAD, in_chunks
from safeclone.methods import Budget, Cloning, Fused, Interleaved, Method, MethodState, PrimalDual
from safeclone.methods.base import Problem
from safeclone.network import Weights, mlp
from safeclone.safety.sets import Projection
from safeclone.training.settings import Settings
from safeclone.training.state import TrainState, take

BURST = 256
"""Iterations between two looks at which safety states need correcting."""
HUBER = 0.1
"""Beyond this error, a twentieth of an action's range, the imitation loss grows only linearly."""
_jit = eqx.filter_jit(compiler_options=ONE_THREAD)  # type: ignore[call-overload]


def imitation_loss(weights: Weights, batch: tuple[Array, Array]) -> Array:
    """The loss J. An output past the limit at which its label sits is right, once clipped."""
    inputs, labels = batch
    errors = mlp(weights, inputs) - labels
    errors = jnp.where((jnp.abs(labels) >= 1 - 1e-6) & (errors * labels > 0), 0, errors)
    return HUBER * jnp.mean(jnp.sum(jnp.sqrt(errors**2 + HUBER**2) - HUBER, axis=1))


@lru_cache(maxsize=8)
def problem_for(projection: Projection | None, reach: float = 0.0) -> Problem:
    """The network's problem, over safety rows of (input, safe set).

    A positive `reach` caps the distance to a target, so that a few states that are far from safe
    do not drown out the many that are nearly so.
    """

    def project(outputs: Array, rows: Any) -> Array:
        # It is the clipped action that is applied, so that is the one that must be safe.
        applied = outputs.clip(-1, 1)
        targets = applied if projection is None else projection(rows[1], applied)
        gap = jnp.where(targets == applied, 0, targets - outputs)
        share = jnp.minimum(1, reach / jnp.linalg.norm(gap, axis=1, keepdims=True)) if reach else 1
        return jnp.where(gap == 0, outputs, outputs + gap * share)

    return Problem(imitation_loss, lambda weights, rows: mlp(weights, rows[0]), project)


def build_method(settings: Settings, problem: Problem) -> Method:
    """The update rule that `settings` name."""
    if not settings.corrects:
        return Cloning(problem)
    shared: dict[str, Any] = {
        "budget": Budget(settings.safety_growth, settings.safety_steps),
        "safety_weight": settings.safety_weight,
    }
    if settings.method == "interleaved":
        return Interleaved(problem, refresh=settings.refresh, **shared)
    if settings.method == "fused":
        return Fused(problem, normalise=settings.normalise, **shared)
    return PrimalDual(problem, normalise=settings.normalise, dual_rate=settings.dual_rate, **shared)


def corrections(problem: Problem, weights: Weights, rows: Any) -> np.ndarray:
    """How far the output at each safety row is from its target."""
    return in_chunks(lambda rows: _distances(problem, weights, rows), rows, 2048)


@_jit
def _distances(problem: Problem, weights: Weights, rows: Any) -> Array:
    outputs = problem.outputs(weights, rows)
    targets = problem.project(outputs, rows)
    return jnp.linalg.norm(
        jnp.where(jnp.isnan(targets) | (outputs == targets), 0, outputs - targets), axis=1
    )


def fit(
    method: Method,
    start: TrainState,
    rates: np.ndarray,
    settings: Settings,
    logged: int,
    rng: np.random.Generator,
) -> tuple[MethodState, list[float]]:
    """An outer iteration for each of `rates`, and the total imitation loss of each burst.

    The first `logged` rows are a log's, and fill at least a quarter of each minibatch. Half of
    each safety minibatch is drawn from the states that need correcting now, unless the safety
    states are the labelled ones: then a block stays on its imitation minibatch, as in the paper.
    """
    state, labelled, guarded = start.method, start.labelled, start.guarded
    size, losses = int(labelled.size), []
    data = jax.device_put((labelled.rows, guarded.rows))
    dense = settings.corrects and settings.safety_states != "labelled"
    for at in range(0, len(rates), BURST):
        burst = rates[at : at + BURST]
        picks = rng.integers(size, size=(BURST, settings.batch), dtype=np.int32)
        if logged:
            quarter = picks[:, : settings.batch // 4]
            quarter[:] = rng.integers(logged, size=quarter.shape)
        safety = picks
        if dense:
            safety = rng.integers(max(int(guarded.size), 1), size=picks.shape, dtype=np.int32)
            distances = corrections(method.problem, state.params, guarded.filled)
            unsafe = np.flatnonzero(distances)
            if len(unsafe):
                half = safety[:, ::2]
                half[:] = rng.choice(unsafe, half.shape)
        padded = np.pad(burst, (0, BURST - len(burst))).astype(np.float32)
        counts = np.array([len(burst), dense, guarded.size], np.int32)
        state, loss = _burst(method, state, data, (picks, safety, padded), counts)
        losses.append(float(loss))
    return state, losses


@_jit
def _burst(
    method: Method,
    state: MethodState,
    data: Any,
    schedule: tuple[Any, Any, Any],
    counts: Any,
) -> tuple[MethodState, Array]:
    (picks, safety, rates), (iterations, dense, stored) = schedule, counts
    if hasattr(method, "safety_weight"):
        weight = jnp.where(stored > 0, method.safety_weight, 0)
        method = eqx.tree_at(lambda method: method.safety_weight, method, weight)
    if isinstance(method, Interleaved):  # With no safety state, its blocks are left out.
        budget = jax.tree.map(lambda value: value * (stored > 0), method.budget)
        method = eqx.tree_at(lambda method: method.budget, method, budget)

    def iterate(index: Array, carry: tuple[MethodState, Array]) -> tuple[MethodState, Array]:
        def draw(step: Any) -> Any:
            return take(data[1], safety[(index + dense * 37 * step) % BURST])

        state, info = method.step(carry[0], take(data[0], picks[index]), draw, rates[index])
        return state, carry[1] + info.loss

    return jax.lax.fori_loop(0, iterations, iterate, (state, jnp.zeros(())))
