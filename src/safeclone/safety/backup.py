"""Learn a backup controller from the model, by gradient descent through short rollouts."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from safeclone import seeds
from safeclone.batching import compiled
from safeclone.network import Network, Weights, mlp, network_of
from safeclone.rollout import predict
from safeclone.system import Action, Params, State, System
from safeclone.task import Task
from safeclone.traces import remembered

HIDDEN = (32, 32)
BATCH = 64
STEPS = 2000
RATE = 2e-3
"""Five times this loses unstable systems, such as a cart and pole, for most seeds."""
ROOM = 4.0
"""The backup gains little from margins beyond this, in units of `System.limit_change`."""

Backup = Callable[[State], Action]
Preference = Callable[[Weights, Float[Array, "steps n"], Any], Array]


def scenarios(system: System, robust: bool = True) -> list[Params]:
    """The nominal parameters, then the corners of the declared uncertainty."""
    ranges = system.uncertainty if robust else {}
    found: list[Params] = [system.params]
    for corner in product(*ranges.values()):
        params = {**system.params, **dict(zip(ranges, map(np.float32, corner), strict=True))}
        if params not in found:
            found.append(params)
    return found


def excess_of(task: Task) -> Callable[[Float[Array, "steps n"]], Float[Array, " values"]]:
    """A function of a rollout: every limit along it in units of margin, then the terminal ones."""
    limits, unit = task.system.limits, task.system.limit_change[None]

    def excess(states: Array) -> Array:
        final = jax.tree.leaves(task.terminal(states[-1])) if task.terminal else []
        return jnp.concatenate([(jax.vmap(limits)(states) / unit).ravel(), *map(jnp.ravel, final)])

    return excess


def as_backup(task: Task, weights: Weights) -> Backup:
    """Learned weights as a controller. It is a pytree, so new weights cause no new trace."""
    return Partial(_actor(network_of(task.system)), weights)


@lru_cache(maxsize=8)
def _actor(network: Network) -> Callable[[Weights, State], Action]:
    return lambda weights, state: network.system.from_unit(
        jnp.tanh(mlp(weights, network.encode(state)))
    )


def initial_weights(task: Task, seed: int) -> Weights:
    """Where learning begins."""
    return network_of(task.system).init(seeds.stream(seed, "backup"), HIDDEN)


def lesson(
    task: Task, seed: int, steps: int, preference: Preference | None = None, data: Any = None
) -> Callable[[], Weights]:
    """A call that learns weights to keep the worst margin over the horizon as large as they can.

    The tracing is done here, so the call leaves the interpreter free for another thread.
    `preference(weights, states, data)` is added to each rollout's loss.
    """
    system, rng = task.system, seeds.stream(seed, "backup starts")
    pool = np.concatenate([system.sample_range(rng, 28672), system.sample_starts(rng, 4096)])
    cases = jax.tree.map(lambda *values: np.array(values), *scenarios(system))
    picks = rng.integers(len(scenarios(system)), size=len(pool))
    drawn = rng.permutation(pool), jax.tree.map(lambda values: values[picks], cases)
    batches = jax.tree.map(lambda rows: rows.reshape(-1, BATCH, *rows.shape[1:]), drawn)
    given = initial_weights(task, seed), batches, steps, data
    lowered = _learner(task, preference).lower(*given)
    # By way of NumPy, or JAX would tell these weights from the first ones and compile again.
    return lambda: jax.device_put(jax.device_get(lowered.compile()(*given)))


@lru_cache(maxsize=8)
def _learner(task: Task, preference: Preference | None) -> jax.stages.Wrapped:
    excess = excess_of(task)
    optimizer = optax.chain(
        optax.zero_nans(), optax.clip(1e6), optax.clip_by_global_norm(1.0), optax.scale_by_adam()
    )

    def loss(weights: Weights, start: State, params: Params, data: Any) -> Array:
        states, _ = predict(task.system, as_backup(task, weights), start, task.horizon, params)
        values = excess(states)
        worst = jax.nn.logsumexp(2 * values) / 2
        # The logarithm keeps starts that nothing can save from drowning out the others.
        danger = jnp.log1p(jax.nn.softplus(worst + 1)) + 0.3 * jnp.mean(
            jnp.log1p(jax.nn.softplus(values + ROOM))
        )
        return danger if preference is None else danger + preference(weights, states, data)

    def essence(weights: Weights, batches: Any, _: Array, data: Any) -> Any:
        start, params = jax.tree.map(lambda rows: rows[0, 0], batches)
        after = task.system.model(start, as_backup(task, weights)(start), params)
        states = jnp.tile(after, (task.horizon, 1))
        return excess(states), preference and preference(weights, states, data)

    def learn(weights: Weights, batches: Any, steps: Array, data: Any) -> Weights:
        def update(index: Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
            weights, state = carry
            batch = jax.tree.map(lambda rows: rows[index % len(rows)], batches)
            gradient = jax.grad(
                lambda weights: jax.vmap(partial(loss, weights, data=data))(*batch).mean()
            )(weights)
            step, state = optimizer.update(gradient, state)
            rate = RATE * jnp.minimum(1, 1.5 * (1 - index / steps))
            return optax.tree.add_scale(weights, -rate, step), state

        return jax.lax.fori_loop(0, steps, update, (weights, optimizer.init(weights)))[0]

    return compiled(remembered(learn, essence))


def learn_backup(task: Task, seed: int = 0, steps: int = STEPS) -> Backup:
    """A backup for `task`. The filter checks it by simulation, so a poor one is only cautious."""
    return as_backup(task, lesson(task, seed, steps)())
