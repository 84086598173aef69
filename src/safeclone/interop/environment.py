"""Any task as a Gymnasium environment."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from safeclone.errors import InputError, unknown
from safeclone.interop.extras import require
from safeclone.task import Task

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium")

_LARGEST = np.finfo(np.float32).max


class TaskEnv(gymnasium.Env):
    """The task's nominal plant. Observations are raw states, and actions are in physical units.

    The reward is minus the task's cost, or 1 for each safe step if it has none. A violation ends
    the episode, takes `violation_penalty` off the reward, and sets `info["cost"]` to 1.
    `reset(options={"state": ...})` starts from a given state.
    """

    def __init__(self, task: Task, *, violation_penalty: float = 0.0) -> None:
        self.task, self.violation_penalty = task, violation_penalty
        system = task.system
        self.action_space = gymnasium.spaces.Box(system.low, system.high)
        self.observation_space = gymnasium.spaces.Box(-_LARGEST, _LARGEST, (len(system.states),))
        self._step: Callable[..., Any] = system.step if system.black_box else jax.jit(system.step)
        self._constraints = jax.jit(system.constraints)
        self._cost = task.cost and jax.jit(task.cost)
        self._terminal_cost = task.terminal_cost and jax.jit(task.terminal_cost)
        self.state: np.ndarray | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        for name in options.keys() - {"state"}:
            raise unknown("option", name, ["state"])
        start = options.get("state")
        if start is None:
            start = self.task.system.sample_starts(self.np_random, 1)[0]
        self.state = _vector(start, self.observation_space, "state")
        self._steps = 0
        return self.state.copy(), self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        system, before = self.task.system, np.asarray(self.state, np.float32)
        action = _vector(action, self.action_space, "action").clip(system.low, system.high)
        self.state = np.array(self._step(before.copy(), action.copy(), system.params), np.float32)
        self._steps += 1
        info = self._info()
        violated = bool(info["cost"])
        truncated = self._steps >= self.task.steps and not violated

        reward = -float(self._cost(before, action)) if self._cost else float(not violated)
        if truncated and self._terminal_cost:
            reward -= float(self._terminal_cost(self.state))
        reward -= self.violation_penalty * violated
        return np.nan_to_num(self.state), reward, violated, truncated, info

    def _info(self) -> dict[str, Any]:
        values = np.array(self._constraints(self.state))
        is_safe = (values <= 0).all() and np.isfinite(np.asarray(self.state)).all()
        return {"constraints": values, "cost": float(not is_safe)}


def _vector(values: Any, space: "gymnasium.Space", kind: str) -> np.ndarray:
    vector = np.array(values, np.float32, ndmin=1)
    if vector.shape != space.shape:
        raise InputError(f"The {kind} must have shape {space.shape}, not {vector.shape}.")
    return vector
