"""A cart on a line, whose expert would like to stop beyond the wall."""

import jax.numpy as jnp
import numpy as np

import safeclone as sc


def task(wall=1.0):
    system = sc.System(
        step=lambda x, u, params: x + params["gain"] * u,
        constraints=lambda x: {"wall": x[0] - wall},
        action_limits=([-1.0], [1.0]),
        starts=([-1.0], [0.9]),
        states=[sc.Signal("position", "m")],
        actions=["speed"],
        params={"gain": 0.2},
    )
    return sc.Task(
        system,
        expert=lambda x: np.tanh(3 * (1.3 - x)),
        cost=lambda x, u: (x[0] - 1.3) ** 2,
        backup=lambda x: jnp.full(1, -0.5),
        name="tiny",
        steps=10,
        horizon=2,
        banks={"nominal": sc.Bank(episodes=200)},
    )
