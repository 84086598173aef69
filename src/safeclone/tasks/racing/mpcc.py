"""Model predictive contouring control: the racing costs, for the built-in MPC.

In the track's frame the contouring error is `e_y` and there is no lag error, so the controller
maximises `s`. The weights are ours. They were chosen on the benchmark, and follow the speed and
the width elsewhere.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from safeclone.system import Action, State
from safeclone.tasks.racing.car import Car


def costs(
    car: Car, wide: float, too_fast: Callable[[State], Array] | None
) -> tuple[Callable[[State, Action], Array], Callable[[State], Array]]:
    """The cost of a step and of the last state.

    Args:
        wide: the room on the track, as a multiple of the benchmark's.
        too_fast: by how much a state is too fast to brake for the bends beyond the horizon.
    """

    def cost(state: State, action: Action) -> Array:
        vx, vy, yaw_rate, _, e_y, _ = state[:6]
        inverse = 1 / jnp.maximum(vx, 1.0)
        front = action[1] - (vy + car.front * yaw_rate) * inverse
        rear = (vy - car.rear * yaw_rate) * inverse
        push = car.demand(action[0], vx) / car.max_brake
        effort = 0.016 * push**2 + 0.02 * action[1] ** 2
        # Without a price on slip, plans ride the tyres' peak, where the linearisation is poor.
        return effort + 2 * (front**2 + rear**2) + 0.01 * (e_y / wide) ** 2

    def terminal_cost(state: State) -> Array:
        progress = state[3] * (4 / car.speed_limit)
        total = 0.3 * ((state[4] / wide) ** 2 + state[5] ** 2) - progress
        return total + (0.5 * jnp.maximum(too_fast(state), 0) ** 2 if too_fast else 0)

    return cost, terminal_cost
