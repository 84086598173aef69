"""The racing task: the benchmark's car and track by default, or any others."""

from importlib.resources import files
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from safeclone.experts.mpc import MPC
from safeclone.rollout import Disturbance, Trajectories
from safeclone.system import Action, State, System
from safeclone.task import Bank, Metric, Task
from safeclone.tasks.racing import preview
from safeclone.tasks.racing.car import DT, Car
from safeclone.tasks.racing.track import Track, l_shaped
import os
P=lambda n,d: type(d)(os.environ.get(n,d))

def racing(car: Car | None = None, track: Track | None = None) -> Task:
    car, track = car or Car(), track or l_shaped()

    def constraints(state: State) -> dict[str, Array]:
        vx, _, _, s, e_y, e_psi = state[:6]
        left, right = track.widths(s)
        return {
            "left edge": e_y + car.half_width - left,
            "right edge": car.half_width - e_y - right,
            "moving": 0.25 - vx,
            "facing forward": jnp.abs(e_psi) - np.pi / 2,
        }

    def operating_range(key: PRNGKeyArray) -> State:
        low = jnp.array([0.5, -0.4, -2.0, 0, -0.5, -0.4])
        high = jnp.array([4.1, 0.4, 2.0, track.length, 0.5, 0.4])
        unit = jax.random.uniform(key, (6,))
        state = low + (high - low) * unit.at[0].set(jnp.sqrt(unit[0]))
        return state.at[2].add(track.frame(state[3])[3] * state[0] / 2)

    system = System(
        step=car.plant(track),
        model=car.model(track),
        constraints=constraints,
        preferences=lambda state: {"speed limit": state[0] - 1.025 * car.speed_limit},
        action_limits=car.action_limits,
        starts=([0.5, 0, 0, 0, -0.3, -0.2], [2.5, 0, 0, track.length, 0.3, 0.2]),
        operating_range=operating_range,
        states=car.states,
        actions=car.actions,
        params={"grip": 1.0},
        uncertainty={"grip": (P("GRIP",0.9), 1.0)},
        features=preview.features(track, car, P("REACH",5.0)),
        dt=DT,
    )

    def cost(x: State, u: Action) -> Array:
        iv=1/jnp.maximum(x[0],1.)
        f=u[1]-(x[1]+.13*x[2])*iv; r=(x[1]-.13*x[2])*iv
        return .004*u[0]**2+.02*u[1]**2+P("WS",2.)*(f**2+r**2)+.01*x[4]**2

    def terminal_cost(x: State) -> Array:
        return -x[3]+.3*(x[4]**2+x[5]**2)

    return Task(
        system,
        name="racing",
        expert=MPC(cost, terminal_cost, margin=P("MM",1.0), stiffness=P("MS",1.0), iterations=P("MI",3)),
        cost=cost,
        terminal_cost=terminal_cost,
        steps=160,
        horizon=P("H",12),
        banks={"slippery": Bank(disturbance=Disturbance(scale={"grip": 0.9}))},
        metrics={
            "lap_time": Metric(lambda episodes: flying_lap(episodes, track.length), "s"),
            "top_speed": Metric(lambda episodes: episodes.states[:, :, 0].max(axis=1), "m/s", np.max),
        },
    )


def flying_lap(episodes: Trajectories, length: float) -> np.ndarray:
    """Seconds from one track length after the start to two; NaN if the lap is not finished."""
    progress = episodes.states[:, :, 3] - episodes.states[:, :1, 3]
    rows = np.arange(len(progress))

    def first_at(distance: float) -> np.ndarray:
        step = (progress >= distance).argmax(axis=1)
        before, after = progress[rows, step - 1], progress[rows, step]
        past = (after - distance) / np.where(step > 0, after - before, np.nan)
        return (step - past) * DT

    return first_at(2 * length) - first_at(length)
