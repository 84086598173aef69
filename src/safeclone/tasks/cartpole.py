"""Bring a cart to the middle of its rail, with limits on its position and its pole's angle."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import safeclone as sc

CART, POLE, HALF_LENGTH, GRAVITY = 1.0, 0.1, 0.5, 9.81
RAIL, TILT, FORCE, DT = 1.5, 0.3, 10.0, 0.05
STATES = [
    sc.Signal("position", "m"),
    sc.Signal("velocity", "m/s"),
    sc.Signal("angle", "rad"),
    sc.Signal("angular_velocity", "rad/s"),
]
STATE_WEIGHTS, FORCE_WEIGHT = np.array([10.0, 0.5, 1.0, 0.1], np.float32), 0.02


def derivative(state: Array, action: Array, params: sc.Params) -> Array:
    """The frictionless cart and uniform pole of Barto, Sutton and Anderson (1983)."""
    _, velocity, angle, spin = state
    sin, cos = sc.fastmath.sin(angle), sc.fastmath.cos(angle)
    mass = params["cart_mass"] + POLE
    push = (action[0] + POLE * HALF_LENGTH * spin**2 * sin) / mass
    turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE * cos**2 / mass))
    return jnp.stack([velocity, push - POLE * HALF_LENGTH * turn * cos / mass, spin, turn])


def constraints(state: Array) -> dict[str, Array]:
    position, _, angle, _ = state
    return {
        "left end": -position - RAIL,
        "right end": position - RAIL,
        "tilt left": -angle - TILT,
        "tilt right": angle - TILT,
    }


def task() -> sc.Task:
    """The expert is the built-in MPC, with the LQR's cost-to-go as its terminal cost."""
    start, wide = np.array([1.2, 0.2, 0.05, 0.1]), np.array([1.4, 1.8, 0.26, 1.2])
    system = sc.System(
        step=sc.discretize(derivative, DT, substeps=2),
        model=sc.discretize(derivative, DT, order=3),
        constraints=constraints,
        action_limits=([-FORCE], [FORCE]),
        starts=(-start, start),
        operating_range=(-wide, wide),
        states=STATES,
        actions=[sc.Signal("force", "N")],
        params={"cart_mass": CART},
        dt=DT,
    )
    a, b = jax.jit(jax.jacfwd(system.model, (0, 1)))(np.zeros(4), np.zeros(1), system.params)
    _, to_go = sc.lqr(a, b, np.diag(STATE_WEIGHTS), FORCE_WEIGHT)
    hard = sc.read_table(Path(__file__).with_name("cartpole_hard_starts.csv"), STATES)
    return sc.Task(
        system,
        name="cartpole",
        cost=lambda state, action: (
            jnp.sum(STATE_WEIGHTS * state**2) + FORCE_WEIGHT * action[0] ** 2
        ),
        terminal_cost=lambda state: state @ to_go.astype(np.float32) @ state,
        steps=80,
        horizon=25,
        banks={"hard": sc.Bank(hard, description="Recoverable starts that head for a limit.")},
    )
