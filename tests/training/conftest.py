import pytest

import safeclone as sc


@pytest.fixture(scope="session")
def task():
    return sc.tasks.load("double-integrator")


@pytest.fixture(scope="session")
def small():
    return {
        "hidden": [32, 32],
        "rounds": 5,
        "iterations": 500,
        "episodes": 32,
        "new_safety_states": 400,
        "candidates": 12,
        "backup_steps": 300,
        "mining_episodes": 256,
        "validation_episodes": 64,
    }


@pytest.fixture(scope="session")
def fit(small):
    def run(task, data=None, **changes):
        trainer = sc.Trainer(task, sc.Settings(**{**small, **changes}), data)
        state = trainer.init()
        while not trainer.done(state):
            state = trainer.step(state)
        return trainer.policy(state), trainer.summary(state)

    return run
