"""Expert labels against CasADi with fatrop, and imitation steps against PyTorch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from peers import Fatrop, Torch
from timing import Row, seconds, timed

import safeclone as sc
from safeclone import seeds
from safeclone.rollout import Controller, rollout
from safeclone.training import fitting

STEPS = 2048


def drive(task: sc.Task, controller: Controller, starts: np.ndarray) -> tuple[float, str]:
    """The seconds that a label takes over whole episodes, cold starts included; and the lap."""
    times = []

    def watched(states: np.ndarray) -> np.ndarray:
        spent, actions = timed(lambda: controller(states))
        times.append(spent)
        return actions

    run = rollout(task.system, watched, starts, task.steps)
    lap = np.nanmean(task.metrics["lap_time"].measure(run[~run.violating]))
    quality = f"lap {lap:.2f} s, {run.violating.sum()} of {len(run)} violate"
    return np.mean(times) / len(starts), quality


def fatrop_label(task: sc.Task, solver: Fatrop, episodes: int) -> tuple[float, str]:
    """The seconds of one of fatrop's labels, and how it drove."""
    starts, plans = task.system.sample_starts(seeds.stream("benchmark"), episodes), []
    for start in starts:
        solver.reset(start)
        plans.append(solver.plan)

    def control(states: np.ndarray) -> np.ndarray:
        actions = []
        for index, state in enumerate(states):
            solver.plan = plans[index]
            actions.append(solver(state))
            plans[index] = solver.plan
        return np.array(actions)

    return drive(task, control, starts)


def torch_step(inputs: np.ndarray, labels: np.ndarray, settings: sc.Settings) -> float:
    """The seconds of one of PyTorch's steps."""
    peer = Torch(inputs.shape[1], settings.hidden)
    return seconds(partial(peer.fit, inputs, labels, STEPS, settings.batch)) / STEPS


def rows() -> Iterator[Row]:
    task = sc.tasks.load("racing")
    system = task.system
    starts = system.sample_starts(seeds.stream("benchmark"), 64)
    compiling = timed(lambda: task.expert.controller(system, 64)(starts))[0]
    ours, quality = min(drive(task, task.expert.controller(system, 64), starts) for _ in range(3))
    building, solver = timed(Fatrop)
    peer, theirs = min(fatrop_label(task, solver, 8) for _ in range(3))
    yield (
        "A racing label, over 160-step episodes, best of three",
        f"{ours * 1e3:.2f} ms in a batch of 64; {quality}; {compiling:.0f} s to compile",
        f"fatrop: {peer * 1e3:.1f} ms (**{peer / ours:.0f} times**); {theirs}; "
        f"{building:.0f} s to compile",
    )

    for hidden, batch in (((64, 64, 64), 128), ((32, 32), 32), ((256, 256), 512)):
        settings = sc.Settings(
            method="cloning", hidden=hidden, batch=batch, iterations=1, validation_episodes=0
        )
        trainer = sc.Trainer(task, settings.model_copy(update={"backup_steps": 300}))
        state = trainer.step(trainer.init())
        rates, rng = np.full(STEPS, 3e-3), seeds.stream("benchmark")
        ours = seconds(partial(fitting.fit, trainer.method, state, rates, settings, 0, rng)) / STEPS
        peer = torch_step(*state.labelled.filled, settings)
        yield (
            f"An imitation step, {len(hidden)} × {hidden[0]} network, batch of {batch}",
            f"{ours * 1e3:.3f} ms",
            f"PyTorch: {peer * 1e3:.3f} ms (**{peer / ours:.1f} times**)",
        )
