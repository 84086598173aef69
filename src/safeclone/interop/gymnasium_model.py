"""A Gymnasium environment as a black-box plant."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safeclone.errors import InputError
from safeclone.interop.extras import require


def gymnasium_step(
    env: Any,
    *,
    get_state: Callable[[Any], Any] | None = None,
    set_state: Callable[[Any, np.ndarray], None] | None = None,
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`step(state, action)` for `System(step=..., black_box=True, model=...)`.

    Each call writes the state into `env`, steps it and reads the state back, so the state must
    hold all that the environment remembers. Observations, rewards and endings are not used.

    Args:
        get_state, set_state: `get_state(env.unwrapped)` and `set_state(env.unwrapped, state)`.
            By default they use its attribute `state`, as the classic-control environments do.
    """
    space = env.action_space
    if not isinstance(space, require("gymnasium").spaces.Box):
        raise InputError(f"Actions must be continuous (a Box), but this environment has {space}.")
    if (get_state is None) != (set_state is None):
        raise InputError("Give both get_state and set_state, or neither.")
    env.reset(seed=0)
    inner = env.unwrapped
    if get_state is None and getattr(inner, "state", None) is None:
        raise InputError(f"{inner} has no attribute `state`. Give get_state and set_state.")
    get = get_state or (lambda inner: inner.state)
    put = set_state or (lambda inner, state: setattr(inner, "state", state))
    sizes = np.size(get(inner)), int(np.prod(space.shape))

    def step(state: np.ndarray, action: np.ndarray) -> np.ndarray:
        if (np.size(state), np.size(action)) != sizes:
            raise InputError(
                f"{inner} has {sizes[0]} states and {sizes[1]} actions, but the system has "
                f"{np.size(state)} and {np.size(action)}."
            )
        if not (np.isfinite(state).all() and np.isfinite(action).all()):
            return np.full(sizes[0], np.nan)
        put(inner, np.array(state, np.float64))
        _, _, terminated, truncated, _ = env.step(
            np.array(action, space.dtype).reshape(space.shape)
        )
        following = np.array(get(inner), np.float64).ravel()
        if terminated or truncated:
            env.reset()
        return following

    return step
