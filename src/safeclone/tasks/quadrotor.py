"""Fly a quadrotor past a pillar to a goal, within limits on its tilt and speed.

The goal and the pillar differ in each episode, so they are signals of the state that never change.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import safeclone as sc

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MASS, INERTIA, GRAVITY, DT = 1.0, np.array([0.01, 0.01, 0.02], np.float32), 9.81, 0.05
TILT, SPEED = 0.5, 2.0
HOVER = np.array([MASS * GRAVITY, 0, 0, 0], np.float32)
REACH = np.array([6.0, 0.3, 0.3, 0.1], np.float32)
STATES = [
    sc.Signal(name, unit)
    for names, unit in (
        ("x y z", "m"),
        ("vx vy vz", "m/s"),
        ("roll pitch yaw", "rad"),
        ("p q r", "rad/s"),
        ("goal_x goal_y goal_z pillar_x pillar_y pillar_radius", "m"),
    )
    for name in names.split()
]
ACTIONS = [sc.Signal("thrust", "N"), *(sc.Signal(f"torque_{axis}", "N m") for axis in "xyz")]
STATE_WEIGHTS = np.repeat(np.array([1.0, 0.2, 0.5, 0.02], np.float32), 3)
ACTION_WEIGHTS = 0.5 / REACH**2


def derivative(body: Array, action: Array, params: sc.Params) -> Array:
    """A rigid body with Z-Y-X Euler angles."""
    _, _, _, vx, vy, vz, roll, pitch, yaw, p, q, r = body
    (sr, sp, sy), (cr, cp, cy) = (
        [function(angle) for angle in (roll, pitch, yaw)]
        for function in (sc.fastmath.sin, sc.fastmath.cos)
    )
    lift, turn = action[0] / params["mass"], (q * sr + r * cr) / cp
    jx, jy, jz = INERTIA
    return jnp.stack([
        vx, vy, vz,
        lift * (cr * sp * cy + sr * sy), lift * (cr * sp * sy - sr * cy), lift * cr * cp - GRAVITY,
        p + turn * sp, q * cr - r * sr, turn,
        (action[1] + (jy - jz) * q * r) / jx,
        (action[2] + (jz - jx) * p * r) / jy,
        (action[3] + (jx - jy) * p * q) / jz,
    ])  # fmt: skip


def stepper(order: int) -> sc.Step:
    move = sc.discretize(derivative, DT, order=order)
    return lambda state, action, params: jnp.concatenate(
        [move(state[:12], action, params), state[12:]]
    )


def length(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector**2) + 1e-6)


def constraints(state: Array) -> dict[str, Array]:
    return {
        "pillar": state[17] - length(state[15:17] - state[:2]),
        "speed": length(state[3:6]) - SPEED,
        "roll": jnp.abs(state[6]) - TILT,
        "pitch": jnp.abs(state[7]) - TILT,
    }


def error(state: Array) -> Array:
    """From hovering at the goal."""
    return jnp.concatenate([state[:3] - state[12:15], state[3:12]])


def features(state: Array) -> Array:
    """The error, and the pillar's direction and closeness, which fade when it is far."""
    toward = state[15:17] - state[:2]
    near = 1 / (1 + 2 * jnp.maximum(length(toward) - state[17], 0))
    direction = toward / length(toward)
    across = direction[0] * (state[13] - state[1]) - direction[1] * (state[12] - state[0])
    return jnp.concatenate(
        [error(state), near * direction, jnp.stack([near, state[17], jnp.tanh(2 * across) * near])]
    )


def starts(key: PRNGKeyArray) -> Array:
    """Near hover, 3 to 4 m from the goal, with the pillar on or beside the straight line."""
    u = jax.random.uniform(key, (18,), minval=-1.0)
    body = u[:12] * np.repeat(np.array([0.5, 0.2, 0.05, 0.1], np.float32), 3)
    ahead, distance = 3.5 + 0.5 * u[12], 1.75 + 0.25 * u[15]
    goal = body[:3] + jnp.stack([ahead, 0.4 * ahead * u[13], 0.5 * u[14]])
    line = (goal - body[:3])[:2] / length((goal - body[:3])[:2])
    pillar = body[:2] + distance * line + 0.6 * u[16] * jnp.stack([-line[1], line[0]])
    return jnp.concatenate([body, goal, pillar, 0.4 + 0.1 * u[17:]])


def operating_range(key: PRNGKeyArray) -> Array:
    """Anywhere along such a flight, moving fast and tilted."""
    first, second = jax.random.split(key)
    state, u = starts(first), jax.random.uniform(second, (13,), minval=-1.0)
    spread = np.array([0.3, 0.9, 0.4, 1.1, 1.0, 0.6, 0.42, 0.42, 0.3, 2.0, 2.0, 0.5], np.float32)
    along = state[:3] + (0.5 + 0.5 * u[12]) * (state[12:15] - state[:3])
    middle = jnp.concatenate([along, jnp.array([0.7]), jnp.zeros(8)])
    return jnp.concatenate([middle + spread * u[:12], state[12:]])


def draw(axes: "Axes", episodes: sc.Trajectories) -> np.ndarray:
    """From above, with each episode's pillar at the origin and scaled to a radius of 1."""
    outline = np.exp(1j * np.linspace(0, 2 * np.pi, 100))
    axes.fill(outline.real, outline.imag, color="0.85")
    axes.set(aspect="equal", xlabel="x (pillar radii)", ylabel="y (pillar radii)")
    states = episodes.states
    return (states[:, :, :2] - states[:, :, 15:17]) / states[:, :, 17:]


def task() -> sc.Task:
    """The expert is the built-in MPC, with the LQR's cost-to-go as its terminal cost."""
    system = sc.System(
        step=stepper(order=4),
        model=stepper(order=2),
        constraints=constraints,
        action_limits=(HOVER - REACH, HOVER + REACH),
        starts=starts,
        operating_range=operating_range,
        states=STATES,
        actions=ACTIONS,
        params={"mass": MASS},
        features=features,
        dt=DT,
    )
    a, b = jax.jit(jax.jacfwd(system.model, (0, 1)))(np.zeros(18), HOVER, system.params)
    _, to_go = sc.lqr(a[:12, :12], b[:12], np.diag(STATE_WEIGHTS), np.diag(ACTION_WEIGHTS))

    def cost(state: Array, action: Array) -> Array:
        effort = jnp.sum(ACTION_WEIGHTS * (action - HOVER) ** 2)
        return jnp.sum(STATE_WEIGHTS * error(state) ** 2) + effort

    hard = sc.read_table(Path(__file__).with_name("quadrotor_hard_starts.csv"), STATES)
    return sc.Task(
        system,
        name="quadrotor",
        cost=cost,
        terminal_cost=lambda state: error(state) @ to_go.astype(np.float32) @ error(state),
        steps=80,
        horizon=20,
        banks={"hard": sc.Bank(hard, description="Recoverable starts that head for a limit.")},
        draw=draw,
    )
