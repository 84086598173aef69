"""The closed loop: one batched rollout for networks, experts, exported code and black boxes."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from safeclone import seeds
from safeclone.errors import InputError, unknown
from safeclone.system import Action, Params, State, System

Controller = Callable[[Float[np.ndarray, "episodes n"]], Float[np.ndarray, "episodes m"]]


@dataclass(frozen=True)
class Disturbance:
    """What differs from the nominal system during an episode.

    Attributes:
        action_noise: SD of Gaussian noise on each clipped action, as a fraction of half its
            range. The sum is clipped again.
        sensor_noise: SD of Gaussian noise on the state that the controller sees, as a multiple
            of `System.step_change`.
        delay: steps between choosing an action and applying it. The first is held until then.
        scale: factors on the system's `params`.
    """

    action_noise: float = 0.0
    sensor_noise: float = 0.0
    delay: int = 0
    scale: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(value >= 0 for value in (self.action_noise, self.sensor_noise, self.delay)):
            raise InputError(f"Noise and delay cannot be negative: {self}.")

    def params(self, system: System) -> Params:
        """The system's parameters under this disturbance."""
        for name in self.scale.keys() - system.params.keys():
            raise unknown("parameter", name, system.params)
        return {name: np.float32(v * self.scale.get(name, 1)) for name, v in system.params.items()}


NOMINAL = Disturbance()


@dataclass(frozen=True)
class Trajectories:
    """Episodes of equal length. They run on after a violation; `alive` masks that part."""

    states: Float[np.ndarray, "episodes steps+1 n"]
    actions: Float[np.ndarray, "episodes steps m"]
    constraints: Float[np.ndarray, "episodes steps+1 constraints"]
    """At most 0 where safe, and infinite where the state or the value is not finite."""

    @property
    def alive(self) -> Bool[np.ndarray, "episodes steps+1"]:
        """Whether this state and all before it are safe."""
        return np.logical_and.accumulate((self.constraints <= 0).all(axis=2), axis=1)

    @property
    def violating(self) -> Bool[np.ndarray, " episodes"]:
        """Whether any state of the episode is unsafe."""
        return np.asarray((self.constraints > 0).any(axis=(1, 2)))

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, episodes: Any) -> "Trajectories":
        return Trajectories(
            self.states[episodes], self.actions[episodes], self.constraints[episodes]
        )


def rollout(
    system: System,
    controller: Controller,
    starts: Float[np.ndarray, "episodes n"],
    steps: int,
    disturbance: Disturbance = NOMINAL,
    rng: np.random.Generator | None = None,
) -> Trajectories:
    """Drive the plant from each start. `controller` is called once a step with every episode."""
    rng = rng or seeds.stream("rollout")
    params = disturbance.params(system)
    state = np.asarray(starts, np.float32)
    states = np.empty((steps + 1, *state.shape), np.float32)
    actions = np.empty((steps, len(state), len(system.actions)), np.float32)
    chosen: deque[np.ndarray] = deque(maxlen=disturbance.delay + 1)

    def noisy(values: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        return values + deviation * rng.standard_normal(values.shape, np.float32)

    states[0] = state
    for t in range(steps):
        if disturbance.sensor_noise:
            state = noisy(state, disturbance.sensor_noise * system.step_change)
        chosen.append(np.clip(controller(state), system.low, system.high))
        action = chosen[0]
        if disturbance.action_noise:
            action = noisy(action, disturbance.action_noise * (system.high - system.low) / 2)
        actions[t] = action.clip(system.low, system.high)
        states[t + 1] = state = system.advance(params, states[t], actions[t])

    values = system.constraint_values(states.reshape(-1, states.shape[2]))
    values = values.reshape(steps + 1, len(state), len(system.constraint_names))
    values[np.isnan(values) | ~np.isfinite(states).all(axis=2, keepdims=True)] = np.inf
    return Trajectories(*(array.swapaxes(0, 1) for array in (states, actions, values)))


def predict(
    system: System,
    act: Callable[[State], Action],
    state: State,
    steps: int,
    params: Params,
    first: Action | None = None,
) -> tuple[Float[Array, "steps n"], Float[Array, "steps m"]]:
    """Roll the *model* forward inside JAX, differentiably: the states reached, and the actions.

    `first`, if given, takes the place of the first action.
    """

    def advance(state: State, index: Array) -> tuple[State, tuple[State, Action]]:
        action = act(state) if first is None else jnp.where(index == 0, first, act(state))
        state = system.model(state, action, params)
        return state, (state, action)

    return jax.lax.scan(advance, state, jnp.arange(steps))[1]
