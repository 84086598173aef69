"""Tests are stricter than production, and repeat exactly."""

import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

import safeclone as sc
from safeclone.runs.cache import enable_compile_cache

# Most of the tests' time is spent compiling.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "ci",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ci")


def pytest_configure(config):
    """One compile cache, which is not the user's, for this run and every process that it starts."""
    if not hasattr(config, "workerinput") and "SAFECLONE_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        os.environ["SAFECLONE_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)
    enable_compile_cache()


@pytest.fixture(scope="module")
def exact_products():
    """For tests whose own reference would lose digits on a GPU."""
    with jax.default_matmul_precision("highest"):
        yield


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
