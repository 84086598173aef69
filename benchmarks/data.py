"""Reading logs and tracks, and the speed of a CasADi model after its translation to JAX."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import casadi
import jax
import numpy as np
import polars as pl
from timing import Row, seconds

from safeclone import seeds
from safeclone.interop.casadi_model import from_casadi
from safeclone.interop.logs import load_log
from safeclone.system import System
from safeclone.tasks.racing.track_file import load_track

STATES, ACTIONS = ["vx", "vy", "yaw_rate", "s", "e_y", "e_psi"], ["accel", "steer"]


def log_rows(folder: Path) -> Iterator[Row]:
    system = System(
        step=lambda state, _: state,
        constraints=lambda state: state[0],
        action_limits=([-1, -1], [1, 1]),
        starts=([0] * 6, [1] * 6),
        states=STATES,
        actions=ACTIONS,
    )
    path = folder / "log.csv"
    for count in (1_000, 1_000_000):
        values = seeds.stream("data benchmark").uniform(-1, 1, (count, 9)).round(9)
        frame = pl.DataFrame(values, ["time", *STATES, *ACTIONS])
        frame.write_csv(path)
        ours = seconds(partial(load_log, path, system))
        peer = seconds(partial(np.loadtxt, path, delimiter=",", skiprows=1))
        yield f"CSV log, {count:,} rows of 9", f"{ours:.3f} s", f"numpy.loadtxt: {peer:.3f} s"
    for form, options in {
        "semicolons and decimal commas": {"separator": ";", "decimal_comma": True},
        "every cell in quotes": {"quote_style": "always"},
    }.items():
        frame.write_csv(path, **options)
        yield f"The same with {form}", f"{seconds(partial(load_log, path, system), 1):.2f} s", ""


def track_rows(folder: Path) -> Iterator[Row]:
    path = folder / "track.csv"
    for radius, width, petals in ((25, 1.1, 9), (600, 5.0, 7)):
        angle = np.linspace(0, 2 * np.pi, 1100, endpoint=False)
        points = radius * (1 + 0.3 * np.sin(petals * angle)) * np.exp(1j * angle)
        columns = np.column_stack(np.broadcast_arrays(points.real, points.imag, width, width))
        np.savetxt(path, columns, delimiter=",", header="x_m,y_m,w_tr_right_m,w_tr_left_m")
        track = load_track(path)
        what = f"Load a track of {track.length:,.0f} m with {len(track.repairs)} repairs"
        yield what, f"{seconds(partial(load_track, path)):.2f} s", ""


def casadi_rows() -> Iterator[Row]:
    x, u = casadi.SX.sym("x", 4), casadi.SX.sym("u", 2)
    slip = casadi.atan(casadi.tan(u[1]) / 2)
    velocity = x[3] * casadi.vertcat(casadi.cos(x[2] + slip), casadi.sin(x[2] + slip))
    rate = casadi.vertcat(velocity, x[3] * casadi.sin(slip) / 0.13, u[0])
    function = casadi.Function("bicycle", [x, u], [x + 0.05 * rate])
    for count in (100, 100_000):
        rng = seeds.stream("data benchmark", "casadi")
        given = [rng.uniform(-1, 1, (count, size)).astype(np.float32) for size in (4, 2)]
        start = time.perf_counter()
        compiled = jax.jit(jax.vmap(from_casadi(function))).lower(*given).compile()
        compiling = time.perf_counter() - start
        ours = seconds(lambda f=compiled, given=given: np.asarray(f(*given)), 9) / count
        peer = seconds(partial(function.map(count), *(casadi.DM(a.T) for a in given)), 9) / count
        yield (
            f"CasADi bicycle model in JAX, a state in a batch of {count:,}",
            f"{ours * 1e9:.0f} ns, after {compiling:.2f} s to compile",
            f"CasADi's own map, interpreted, in double precision: {peer * 1e9:.0f} ns",
        )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        yield from log_rows(Path(temporary))
        yield from track_rows(Path(temporary))
    yield from casadi_rows()
