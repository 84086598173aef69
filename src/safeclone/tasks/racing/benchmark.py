"""The racing task: the benchmark's car and track by default, or any others."""

from importlib.resources import as_file, files
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from safeclone.batching import batched
from safeclone.errors import InputError
from safeclone.experts import MPC
from safeclone.rollout import Disturbance, Trajectories
from safeclone.system import State, System
from safeclone.tables import read_table
from safeclone.task import Bank, Metric, Task
from safeclone.tasks.racing import mpcc, pose, preview
from safeclone.tasks.racing.car import DT, GRAVITY, Car
from safeclone.tasks.racing.track import Track, l_shaped
from safeclone.tasks.racing.track_drawing import draw_track

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SLIPPERY = 0.9
HORIZON = 20


def racing(car: Car | None = None, track: Track | None = None) -> Task:
    """Drive `car` round `track` as fast as the MPCC does, and stay on it."""
    is_benchmark = track is None and car in (None, Car())
    car, track = car or Car(), track or l_shaped()
    usable = track.narrowed(car.half_width)
    room = float(min(usable.left.min(), usable.right.min()))
    if room <= 0:
        raise InputError(
            f"The car is {2 * car.half_width:g} m wide, and does not fit the track's narrowest "
            'part. Choose another car in the settings file: [task] car = "f1tenth".'
        )
    # The benchmark's figures, for other cars and tracks, in proportion to their speed and size.
    fast, wide = car.speed_limit / 4, room / 0.55
    reach = car.speed_limit * (1.25 if is_benchmark else 2.0)
    speeds = preview.speed_profile(track, car)
    safe_speed = preview.look_ahead(track, speeds, np.zeros(1), max(512, len(speeds)))
    fastest_start = min(2.5 * fast**0.5, 0.85 * speeds.min())
    # Bends are a small part of a long track, and get more of the operating range.
    attention = np.cumsum(
        [0, *(track.lengths * (1 if is_benchmark else speeds**-3))], dtype=np.float32
    )
    # On a wide track, one step moves the car across too little of it to size a margin by.
    edge_unit = float(np.median(usable.left + usable.right)) / 12
    # A car that cannot stop within the horizon would enter bends too fast, and brake inside them.
    long_braking = car.speed_limit / car.max_brake > HORIZON * DT
    servo = [0.0] if car.steer_lag else []

    def constraints(state: State) -> dict[str, Array]:
        vx, _, _, s, e_y, e_psi = state[:6]
        left, right = usable.widths(s)
        return {
            "left edge": e_y - left,
            "right edge": -e_y - right,
            "moving": 0.25 - vx,
            "facing forward": jnp.abs(e_psi) - np.pi / 2,
        }

    def too_fast(state: State) -> Array:
        """In steps of full braking."""
        return (state[0] - safe_speed(state[3])[0]) / (car.max_brake * DT)

    def speeding(state: State) -> dict[str, Array]:
        limit = {"speed limit": state[0] - (car.speed_limit + car.max_accel * DT / 2)}
        return limit | ({"braking distance": too_fast(state) - 1} if long_braking else {})

    def starts(key: PRNGKeyArray) -> State:
        low = jnp.array([0.5, 0, 0, 0, -0.3 * wide, -0.2, *servo])
        high = jnp.array([fastest_start, 0, 0, track.length, 0.3 * wide, 0.2, *servo])
        return jax.random.uniform(key, low.shape, minval=low, maxval=high)

    def operating_range(key: PRNGKeyArray) -> State:
        unit = jax.random.uniform(key, (7,))
        signed = 2 * unit - 1
        s = jnp.interp(unit[3], attention / attention[-1], track.knots[:, 0].astype(np.float32))
        top = jnp.minimum(
            (1.05 if long_braking else 1.3) * safe_speed(s)[0], 1.025 * car.speed_limit
        )
        vx = 0.5 + (top - 0.5) * jnp.sqrt(unit[0])
        left, right = (0.91 * side for side in usable.widths(s))
        # What one step of full cornering can do to the heading sets the size of the upsets.
        spin = car.friction * GRAVITY / jnp.maximum(vx, 4.0)
        return jnp.stack([
            vx,
            0.1 * jnp.maximum(vx, 4.0) * signed[1] * 5 / max(car.tyre_stiffness, 5),
            track.frame(s)[3] * vx / 2 + 0.8 * spin * signed[2],
            s,
            unit[4] * (left + right) - right,
            0.4 * signed[5] * jnp.minimum(1, 4 * wide**0.5 / vx),
            *([0.5 * car.max_steer * signed[6]] if servo else []),
        ])  # fmt: skip

    system = System(
        step=car.plant(track),
        model=car.model(track),
        constraints=constraints,
        preferences=speeding if car.drive == "accel" or long_braking else None,
        action_limits=car.action_limits,
        starts=starts,
        operating_range=operating_range,
        states=car.states,
        actions=car.actions,
        params={"grip": 1.0},
        uncertainty={"grip": (SLIPPERY, 1.0)},
        margin_units=None if is_benchmark else {"left edge": edge_unit, "right edge": edge_unit},
        features=preview.features(track, reach, None if is_benchmark else speeds),
        dt=DT,
    )

    cost, terminal_cost = mpcc.costs(car, wide, None if is_benchmark else too_fast)
    to_world = batched(lambda state: jnp.stack(track.to_world(*state[3:6])[:2]), chunk=4096)

    def draw(axes: "Axes", episodes: Trajectories) -> np.ndarray:
        draw_track(axes, track)
        states = episodes.states
        return to_world(states.reshape(-1, states.shape[2])).reshape(*states.shape[:2], 2)

    slippery = Disturbance(scale={"grip": SLIPPERY})
    banks = {
        "slippery": Bank(
            episodes=4000,
            disturbance=slippery,
            description="The nominal starts, with 10% less grip.",
        )
    }
    if is_benchmark:
        with as_file(files(__package__) / "hard_starts.csv") as path:
            hard = read_table(path, system.states)
        description = "Fast, sliding starts that are off centre, each known to be recoverable."
        banks = {"hard": Bank(hard, steps=40, description=description), **banks}
    return Task(
        system,
        name="racing",
        # Elsewhere a sharp bend can enter the horizon at once, and takes longer to solve for.
        expert=MPC(cost, terminal_cost)
        if is_benchmark
        else MPC(cost, terminal_cost, stiffness=4, iterations=10),
        cost=cost,
        terminal_cost=terminal_cost,
        objective=lambda state, _, after: state[3] - after[3],
        steps=160 if is_benchmark else int(2.7 * np.sum(track.lengths / speeds) / DT) + 100,
        horizon=12 if is_benchmark else HORIZON,
        terminal=None if is_benchmark else lambda state: too_fast(state) / 2 - 1,
        banks=banks,
        metrics={
            "lap_time": Metric(lambda episodes: flying_lap(episodes, track.length), "s"),
            "top_speed": Metric(
                lambda episodes: episodes.states[:, :, 0].max(axis=1), "m/s", np.max
            ),
        },
        draw=draw,
        converters=pose.converters(track, car.states),
        notes=[f"Track repair: {repair}" for repair in track.repairs],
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
