"""A cart between two walls, whose stopping distance is known, and controllers for it."""

import jax.numpy as jnp
import numpy as np

from safeclone.policy import Policy
from safeclone.signals import Signal
from safeclone.system import System
from safeclone.task import Metric, Task

DT = 0.1


def step(state, action, params):
    push = params["gain"] * action[0]
    return state + DT * jnp.array([state[1] + DT * push / 2, push])


def system(**changes):
    settings = {
        "step": step,
        "constraints": lambda x: {"right wall": x[0] - 1, "left wall": -1 - x[0]},
        "action_limits": (-1, 1),
        "starts": ([-0.5, -0.3], [0.5, 0.3]),
        "operating_range": ([-1, -1.2], [1, 1.2]),
        "states": [Signal("position", "m"), Signal("speed", "m/s")],
        "actions": ["push"],
        "params": {"gain": 1.0},
        "dt": DT,
    }
    return System(**settings | changes)


TASK = Task(
    system(),
    name="cart",
    steps=30,
    cost=lambda state, action: state[0] ** 2,
    metrics={"final_offset": Metric(lambda episodes: np.abs(episodes.states[:, -1, 0]), "m")},
)


def gentle(states):
    """Safe from every nominal start, but it brakes too late from some others."""
    return -0.5 * states[:, :1] - states[:, 1:]


def brake(states):
    """No controller stops sooner."""
    return -states[:, 1:] / DT


def coast(states):
    return np.zeros((len(states), 1), np.float32)


def can_stop(states):
    """Whether full braking stops the cart at least a centimetre before the wall."""
    position, speed = states.T
    return np.abs(position + speed * np.abs(speed) / 2) <= 0.99


def policy(system):
    """`gentle` as a `Policy`."""
    return Policy.trace(
        lambda gains, state: -gains @ state,
        np.array([[0.5, 1.0]], np.float32),
        states=system.states,
        actions=system.actions,
        low=system.low,
        high=system.high,
    )
