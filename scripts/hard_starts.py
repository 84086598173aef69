"""Write a task's hard bank: `python scripts/hard_starts.py cartpole FILE.csv`.

A start is drawn from the operating range. It is *hard* if holding the middle action breaks a
constraint within `SOON` steps. It is *recoverable* if a witness keeps every limit with
room to spare for a whole episode on the plant. The witness is a backup that no training run uses.
"""

import sys

import numpy as np

from safeclone import seeds, tasks
from safeclone.batching import batched
from safeclone.rollout import rollout
from safeclone.safety import learn_backup

COUNT = 2000
SOON = 4
ROOM = 0.7
"""In units of `System.limit_change`. The racing bank's 5 cm is about as much."""


def main(name: str, path: str) -> None:
    task = tasks.load(name)
    system = task.system
    starts = system.sample_range(seeds.stream("evaluation", "hard"), 20 * COUNT).round(3)
    middle = (system.low + system.high) / 2
    idle = rollout(system, lambda x: np.tile(middle, (len(x), 1)), starts, SOON)
    starts = starts[idle.violating]
    witness = batched(learn_backup(task, seed=2**31, steps=4000))
    room = -rollout(system, witness, starts, task.steps).constraints / system.limit_change
    kept = starts[room.min(axis=(1, 2)) >= ROOM]
    print(f"{len(starts):,} hard starts, of which {len(kept):,} are recoverable")
    header = ",".join(signal.name for signal in system.states)
    np.savetxt(path, kept[:COUNT], "%.3f", ",", header=header, comments="")


if __name__ == "__main__":
    main(*sys.argv[1:])
