"""One tiny task, one finished run of it, and one compile cache for every process."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from safeclone import tasks
from safeclone.cli import main

HERE = Path(__file__).parent


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Ran(status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def cli():
    return run_command


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return jax.config.jax_compilation_cache_dir or str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="module", autouse=True)
def shared_cache(cache_folder):
    wanted = {
        "jax_compilation_cache_dir": cache_folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in wanted}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in wanted.items():
            patch.setenv(name.upper(), str(value))
        apply(wanted)
        yield
        apply(before)


@pytest.fixture(scope="session")
def task_file():
    return HERE / "tiny_task.py"


@pytest.fixture(scope="session")
def settings_file():
    return HERE / "tiny.toml"


@pytest.fixture(scope="session")
def task(task_file):
    return tasks.load(str(task_file))


@pytest.fixture(scope="session")
def finished():
    return {}


@pytest.fixture
def run(finished, tmp_path_factory, task_file, settings_file):
    """The folder of an uninterrupted run, trained once. Tests must not change it."""
    if not finished:
        with contextlib.chdir(place := tmp_path_factory.mktemp("work")):
            ran = run_command("train", task_file, "--config", settings_file, "--tensorboard")
        assert ran.status == 0, ran.err
        finished.update(folder=place / "runs" / "tiny_task-1", printed=ran)
    return finished["folder"]
