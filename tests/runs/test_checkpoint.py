import errno
import os
import random
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from safeclone.errors import InputError, RunError
from safeclone.runs import checkpoint
from safeclone.runs.folder import is_vacant, locked, read_json, write_json


def tree(rows=3):
    weights = {"w": jnp.ones((2, 2))}
    return {
        "weights": weights,
        "optimiser": optax.adam(1e-3).init(weights),
        "data": np.arange(2.0 * rows).reshape(2, rows).T,
        "key": jax.random.key(rows),
        "numbers": (rows, 0.1, True, np.float32(rows), np.array(rows), None),
    }


def test_every_kind_of_leaf_comes_back_as_it_was(tmp_path):
    checkpoint.save(tmp_path / "state", tree(5))
    loaded = checkpoint.load(tmp_path / "state", like=tree(0))
    for got, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree(5)), strict=True):
        assert type(got) is type(expected)
        assert getattr(got, "dtype", None) == getattr(expected, "dtype", None)
        assert np.shape(got) == np.shape(expected)
        assert np.all(got == expected)


@given(
    arrays.arrays(
        st.sampled_from(["f4", "f8", "i4", "i8", "u1", "?"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_array_survives_bit_for_bit(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "array"
    checkpoint.save(path, [array])
    [loaded] = checkpoint.load(path, [0])
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-1], lambda b: b[:-1] + b"\x07"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_loads(tmp_path, damage):
    for step in (8, 9, 10):
        checkpoint.record(tmp_path, step, tree(step))
    older, newest = sorted((tmp_path / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(InputError, match=f"{newest.name} is damaged.*resume from {older.name}"):
        checkpoint.latest(tmp_path, tree())
    newest.unlink()
    assert checkpoint.latest(tmp_path, tree())["numbers"][0] == 9


def test_a_checkpoint_of_another_structure_is_refused(tmp_path):
    checkpoint.save(tmp_path / "state", {"a": 1})
    with pytest.raises(InputError, match="another kind of state"):
        checkpoint.load(tmp_path / "state", {"b": 1})


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoint.record(tmp_path, 1, tree(1))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left on device"):
        checkpoint.record(tmp_path, 2, tree(2))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert checkpoint.latest(tmp_path, tree())["numbers"][0] == 1


def test_a_writer_killed_at_any_moment_leaves_a_whole_file_and_no_lock(tmp_path):
    script = (
        "import itertools, pathlib, sys\n"
        "from safeclone.atomic import write_atomically\n"
        "from safeclone.runs.folder import locked\n"
        "with locked(folder := pathlib.Path(sys.argv[1])):\n"
        "    for i in itertools.count():\n"
        "        write_atomically(folder / 'file', bytes([i % 256]) * 2**21)\n"
        "        print(flush=True)\n"
    )
    moments = random.Random(0)
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=-1) as writer:
            try:
                assert writer.stdout.readline()
                with pytest.raises(InputError, match="Another process"), locked(tmp_path):
                    pass
                time.sleep(moments.uniform(0, 0.03))
            finally:
                writer.kill()
        content = (tmp_path / "file").read_bytes()
        assert content == content[:1] * 2**21
    with locked(tmp_path):
        (tmp_path / "file").unlink()
        assert is_vacant(tmp_path)
        assert not list(tmp_path.glob(".partial*"))


def test_json_is_strict(tmp_path):
    write_json(tmp_path / "a.json", {"lap": np.float32("nan"), "values": np.array([1, np.inf])})
    assert read_json(tmp_path / "a.json") == {"lap": None, "values": [1, None]}
