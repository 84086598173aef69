"""Actuators that lag, are late or are slow. Each gives a new system with a longer state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.signals import Signal
from safeclone.system import Action, Params, State, Step, System

Actuator = Callable[[Array, Action], tuple[Action, Array]]
"""From the actuator's memory and a command, the action that is applied and the next memory."""


def with_lag(system: System, seconds: ArrayLike) -> System:
    """Each action follows its command with this time constant: one for all, or one each."""
    kept = np.exp(-system.dt / _positive(system, seconds, "seconds")).astype(np.float32)
    return _wrapped(system, ["applied"], lambda last, u: (u + kept * (last - u),) * 2)


def with_rate_limit(system: System, per_second: ArrayLike) -> System:
    """Each action moves toward its command by at most this much a second."""
    most = _positive(system, per_second, "per_second") * np.float32(system.dt)
    return _wrapped(
        system, ["limited"], lambda last, u: (jnp.clip(u, last - most, last + most),) * 2
    )


def with_delay(system: System, steps: int) -> System:
    """Each command is applied this many steps later. The policy sees those on their way."""
    if not (isinstance(steps, int) and 1 <= steps <= 100):
        raise InputError(f"steps must be a whole number from 1 to 100, not {steps!r}.")
    m = len(system.actions)
    names = [f"due_{step}" for step in range(steps)]
    return _wrapped(system, names, lambda queue, u: (queue[:m], jnp.concatenate([queue[m:], u])))


def _positive(system: System, values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values, np.float32)
    if array.shape not in ((), system.low.shape) or not (array > 0).all():
        raise InputError(f"{name} must be one positive number or one for each action: {array}.")
    return np.broadcast_to(array, system.low.shape)


def _wrapped(system: System, suffixes: list[str], actuator: Actuator) -> System:
    """The old state, then the memory. It starts at the action nearest to zero."""
    n = len(system.states)
    low, high = np.tile(system.low, len(suffixes)), np.tile(system.high, len(suffixes))

    def driven(step: Step, xp: Any) -> Step:
        def new_step(state: State, command: Action, params: Params) -> State:
            applied, memory = map(xp.asarray, actuator(state[n:], command))
            return xp.concatenate([step(state[:n], applied, params), memory])

        return new_step

    def named(names: tuple[str, ...], function: Callable[[State], Array]) -> Callable[[State], Any]:
        return lambda state: dict(zip(names, function(state[:n]), strict=True))

    def operating_range(key: PRNGKeyArray) -> State:
        first, second = jax.random.split(key)
        memory = jax.random.uniform(second, low.shape, minval=low, maxval=high)
        return jnp.concatenate([system.operating_range(first), memory])

    memory = [Signal(f"{a.name}_{suffix}", a.unit) for suffix in suffixes for a in system.actions]
    return System(
        step=driven(system.step, np if system.black_box else jnp),
        model=driven(system.model, jnp) if system.has_model else None,
        constraints=named(system.constraint_names, system.constraints),
        preferences=named(system.preference_names, system.preferences)
        if system.preference_names
        else None,
        action_limits=(system.low, system.high),
        starts=lambda key: jnp.concatenate([system.starts(key), np.clip(0, low, high)]),
        operating_range=operating_range,
        states=[*system.states, *memory],
        actions=system.actions,
        params={name: float(value) for name, value in system.params.items()},
        uncertainty=system.uncertainty,
        margin_units=system.margin_units,
        features=lambda state: jnp.concatenate([jnp.ravel(system.features(state[:n])), state[n:]]),
        black_box=system.black_box,
        dt=system.dt,
    )
