"""A double integrator whose expert, a saturated LQR, knows nothing of the state limits."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import safeclone as sc

DT, POSITION, SPEED = 0.1, 5.0, 1.5
A, B = np.array([[1, DT], [0, 1]], np.float32), np.array([[DT**2 / 2], [DT]], np.float32)
Q, R = np.diag([1.0, 1.0]).astype(np.float32), 0.1


def constraints(state: Array) -> dict[str, Array]:
    return {"position": jnp.abs(state[0]) - POSITION, "speed": jnp.abs(state[1]) - SPEED}


def task() -> sc.Task:
    """From far starts the expert passes the speed limit for a few steps."""
    gain, _ = sc.lqr(A, B, Q, R)
    system = sc.System(
        step=lambda state, action: A @ state + B @ action,
        constraints=constraints,
        action_limits=([-1], [1]),
        starts=([-4.4, -0.8], [4.4, 0.8]),
        operating_range=([-POSITION, -SPEED], [POSITION, SPEED]),
        states=[sc.Signal("position", "m"), sc.Signal("speed", "m/s")],
        actions=[sc.Signal("accel", "m/s^2")],
        dt=DT,
    )
    return sc.Task(
        system,
        name="double-integrator",
        expert=lambda state: -gain @ state,
        cost=lambda state, action: state @ Q @ state + R * action[0] ** 2,
        steps=100,
        horizon=25,
    )
