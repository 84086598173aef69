"""The closed loop: one batched rollout for networks, experts, exported code and black boxes."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from safeclone import seeds
from safeclone.batching import chunk_size, compiled, in_chunks
from safeclone.errors import InputError, unknown
from safeclone.fusion import fused, fused_both_ways
from safeclone.system import Action, Params, State, System

Controller = Callable[[Float[np.ndarray, "episodes n"]], Float[np.ndarray, "episodes m"]]
_BLOCK = 32
"""The most steps of a compiled call, so that no length of episode causes a new trace."""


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
    """Drive the plant from each start. `controller` is called once a step with every episode.

    A controller may instead offer `pure`, a JAX `Partial` of one state, as a `Policy` does. Then
    the loop is compiled with it, unless the plant is a black box or there is a delay.
    """
    rng = rng or seeds.stream("rollout")
    starts, params = np.asarray(starts, np.float32), disturbance.params(system)

    def draw(level: float, unit: Callable[[], np.ndarray], width: int) -> np.ndarray:
        if not level:
            return np.zeros((len(starts), 0, width), np.float32)
        # Whole eights, so that a seed gives the noise that stored results were measured with.
        shape = len(starts), -(-steps // 8) * 8, width
        return rng.standard_normal(shape, np.float32) * np.float32(level) * unit()

    noise = (
        draw(disturbance.sensor_noise, lambda: system.step_change, len(system.states)),
        draw(disturbance.action_noise, lambda: (system.high - system.low) / 2, len(system.low)),
    )
    pure = getattr(controller, "pure", None)
    if pure is None or system.black_box or disturbance.delay:
        act = _delayed(controller, disturbance.delay)
        advance = partial(system.advance, params)

        def block(_: int, state: np.ndarray, *noises: np.ndarray) -> Any:
            after, action = _step(system, act, advance, state, *(part[0] for part in noises))
            return after, (after[None], action[None])

        states, actions = _in_blocks(block, 1, steps, (starts, *noise))
    else:
        run = partial(_in_blocks, partial(_block(system), pure, params), _BLOCK, steps)
        states, actions = in_chunks(run, (starts, *noise), chunk_size(256))

    values = system.constraint_values(states.swapaxes(0, 1).reshape(-1, states.shape[2]))
    values = values.reshape(steps + 1, len(starts), len(system.constraint_names)).swapaxes(0, 1)
    if not np.isfinite(states).all():
        values[~np.isfinite(states).all(axis=2)] = np.inf
    values[np.isnan(values)] = np.inf
    return Trajectories(states, actions, values)


def _step(
    system: System, act: Callable[..., Any], advance: Callable[..., Any], state: Any, *noise: Any
) -> tuple[Any, Any]:
    """The next state and the applied action: for a NumPy batch, or for one state in JAX."""
    misread, jitter = noise
    action = act(state + misread)
    if action.shape != jitter.shape:  # One action would be broadcast to every episode.
        raise InputError(
            f"A controller maps a batch of states to a batch of actions. For shape "
            f"{state.shape} it must give {jitter.shape}, but gave {action.shape}."
        )
    action = (action.clip(system.low, system.high) + jitter).clip(system.low, system.high)
    return advance(state, action), action


def _in_blocks(
    block: Callable[..., Any], length: int, steps: int, rows: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The states and the actions, from calls that each take up to `length` steps.

    Time is the slowest axis in memory, which keeps copies whole and reductions over it quick.
    """
    state, *noises = rows
    states = np.empty((steps + 1, *state.shape), np.float32)
    actions = np.empty((steps, len(state), noises[1].shape[2]), np.float32)
    windows = [np.zeros((length, len(state), noise.shape[2]), np.float32) for noise in noises]
    states[0] = state
    for at in range(0, steps, length):
        count = min(length, steps - at)
        for window, noise in zip(windows, noises, strict=True):
            if noise.size:
                window[:count] = noise[:, at : at + count].swapaxes(0, 1)
        state, pieces = block(count, state, *windows)
        for whole, piece in zip((states[1:], actions), pieces, strict=True):
            whole[at : at + count] = np.asarray(piece)[:count]
    return states.swapaxes(0, 1), actions.swapaxes(0, 1)


@lru_cache(maxsize=8)
def _block(system: System) -> Callable[..., Any]:
    plant = fused(system.step)

    def block(
        act: Callable[[State], Action], params: Params, count: Array, state: Array, *noises: Array
    ) -> Any:
        step = jax.vmap(partial(_step, system, act, lambda x, u: plant(x, u, params)))

        def advance(index: Array, carry: Any) -> Any:
            state, (states, actions) = carry
            state, action = step(state, *(noise[index] for noise in noises))
            return state, (states.at[index].set(state), actions.at[index].set(action))

        return jax.lax.fori_loop(0, count, advance, (state, tuple(map(jnp.zeros_like, noises))))

    return compiled(block)


def _delayed(controller: Controller, delay: int) -> Controller:
    chosen: deque[np.ndarray] = deque(maxlen=delay + 1)

    def act(states: np.ndarray) -> np.ndarray:
        chosen.append(np.array(controller(states), np.float32))
        return chosen[0]

    return act


def predict(
    system: System,
    act: Callable[[State], Action],
    state: State,
    steps: int,
    params: Params,
    first: Action | None = None,
) -> tuple[Float[Array, "steps n"], Float[Array, "steps m"]]:
    """Roll the *model* forward inside JAX, for `jax.grad` too: the states reached, and the actions.

    `first`, if given, takes the place of the first action.
    """

    model = fused_both_ways(system.model)

    def advance(state: State, index: Array) -> tuple[State, tuple[State, Action]]:
        action = act(state) if first is None else jnp.where(index == 0, first, act(state))
        state = model(state, action, params)
        return state, (state, action)

    return jax.lax.scan(advance, state, jnp.arange(steps))[1]
