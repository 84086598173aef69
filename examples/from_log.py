"""Cruise control from a log, with no expert.

python examples/from_log.py drive.csv
safeclone train examples/from_log.py --data drive.csv
"""

import sys

import jax.numpy as jnp
import numpy as np

import safeclone as sc
from safeclone.rollout import rollout

DT, GAP = 0.2, 5.0


def task():
    system = sc.System(
        step=lambda x, u: x + DT * jnp.array([-x[1], u[0]]),
        constraints=lambda x: {"gap": GAP - x[0]},
        action_limits=(-4, 2),
        starts=([20, -2], [40, 6]),
        operating_range=([GAP, -4], [45, 10]),
        states=[sc.Signal("gap", "m"), sc.Signal("closing_speed", "m/s")],
        actions=[sc.Signal("accel", "m/s^2")],
        dt=DT,
    )
    return sc.Task(system, name="cruise", steps=80, horizon=15)


def write_log(path):
    """A simulated driver stands in for a real log. It brakes late, and often gets too close."""
    system = task().system
    starts = system.sample_starts(np.random.default_rng(0), 20)
    run = rollout(system, lambda x: 0.3 * (x[:, :1] - 8) - 0.5 * x[:, 1:], starts, 80)
    rows = np.concatenate([run.states[:, :-1], run.actions], axis=2).reshape(-1, 3)
    np.savetxt(path, rows, "%.4f", ",", header="gap,closing_speed,accel", comments="")
    print(f"{run.violating.sum()} of the {len(run)} logged drives get too close.")


if __name__ == "__main__":
    write_log(sys.argv[1])
