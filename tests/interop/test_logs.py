import json
import sys

import gymnasium
import minari
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from safeclone.errors import InputError
from safeclone.interop.logs import load_log, read_log
from safeclone.system import System

SYSTEM = System(
    step=lambda x, u: x,
    constraints=lambda x: x[0] - 1,
    action_limits=([-100], [100]),
    starts=([0, 0], [1, 1]),
    states=["x", "v"],
    actions=["force"],
)


def episode(steps, extra=0, first=0):
    """Each action equals the x of its state, so a shifted label shows."""
    x = first + np.arange(steps + extra, dtype=float)
    return np.stack([x, -x], axis=1), x[:steps, None]


def assert_aligned(source, rows):
    states, actions = load_log(source, SYSTEM)
    assert (states.shape, states.dtype, actions.dtype) == ((rows, 2), np.float32, np.float32)
    np.testing.assert_array_equal(states, np.hstack([actions, -actions]))


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 1), st.integers(0, 50)), min_size=1))
def test_labels_never_shift(episodes):
    states, actions = zip(*(episode(*shape) for shape in episodes), strict=True)
    assert_aligned((states, actions), sum(steps for steps, _, _ in episodes))


@pytest.mark.parametrize("extra", [0, 1])
def test_arrays_and_npz(tmp_path, extra):
    states, actions = episode(5, extra)
    assert_aligned((states.tolist(), actions[:, 0]), 5)
    for arrays, rows in [
        ({"states": states, "actions": actions}, 5),
        ({"obs": np.stack([states] * 3), "acts": np.stack([actions] * 3)}, 15),
        ({"Force": actions, "V": states[:, 1], "X": states[:, 0]}, 5),
    ]:
        np.savez(tmp_path / "log.npz", **arrays)
        assert_aligned(tmp_path / "log.npz", rows)
        assert_aligned(arrays, rows)


def test_data_frames():
    assert_aligned(
        pl.DataFrame({"v": [-1, -2], "force": [1, 2], "x": [1, 2], "who": ["a", "b"]}), 2
    )


def test_csv_rows_that_are_dropped_or_clipped_are_counted(tmp_path, caplog):
    path = tmp_path / "log.csv"
    path.write_text("force,t,V,X\n1,0,-1,1\n2,1,1e300,2\n150,2,-100,100\n4,3,-4,4\n,4,-5,5\n")
    assert_aligned(path, 3)
    assert "2 of 5 rows have a missing or non-finite v, force (line 3; line 6)" in caplog.text
    assert "1 of 5 rows have an action beyond its limits (line 4)" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (episode(5, extra=2), "7 states and 5 actions"),
        ((np.zeros((5, 3)), np.zeros(5)), r"shape \(steps, 2\) for x, v"),
        ((np.zeros((2, 5, 2)), np.zeros((3, 5, 1))), "not in 2 episodes"),
        (([], []), "no actions"),
        ((np.zeros((2, 2)), ["a", "b"]), "real numbers"),
        ((np.full((4, 2), np.nan), np.zeros(4)), "4 of 4 rows"),
        ((np.zeros((4, 2)), np.full(4, 500)), "Check the units"),
        ((np.zeros((3, 2)), [np.nan, 1, 2]), "Move the actions up"),
        ({"x": [1], "force": [1]}, "no column for v"),
        (7, "A log is a path"),
        ("absent.npz", "Cannot read"),
    ],
)
def test_bad_logs_are_named(source, message):
    with pytest.raises(InputError, match=message):
        read_log(source, SYSTEM)


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "log.npz", states=np.array([{}], object), actions=[0])
    with pytest.raises(InputError, match="plain arrays"):
        read_log(tmp_path / "log.npz", SYSTEM)


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            observations=states,
            actions=actions,
            rewards=[0.0] * len(actions),
            terminations=[False] * len(actions),
            truncations=[False] * len(actions),
        )
        for states, actions in (episode(4, 1), episode(3, 1, first=20))
    ]
    spaces = {"observation_space": (2,), "action_space": (1,)}
    spaces = {key: gymnasium.spaces.Box(-99, 99, shape, float) for key, shape in spaces.items()}
    with pytest.warns(UserWarning, match="None"):
        return minari.create_dataset_from_buffers("cart/demo-v0", buffers, **spaces)


def test_minari_by_object_folder_and_id(data_set, tmp_path):
    for source in (data_set, tmp_path / "cart/demo-v0", "minari:cart/demo-v0"):
        assert_aligned(source, 7)
    with pytest.raises(InputError, match="no Minari data set"):
        read_log("minari:cart/other-v0", SYSTEM)


def test_minari_never_makes_an_environment(data_set, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(gymnasium, "make", made.append)
    path = tmp_path / "cart/demo-v0/data/metadata.json"
    metadata = json.loads(path.read_text()) | {"env_spec": gymnasium.spec("Pendulum-v1").to_json()}
    path.write_text(json.dumps(metadata))
    assert_aligned(path.parent, 7)
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="would run"):
        read_log(path.parent, SYSTEM)
    assert not made


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(InputError, match=r"safeclone\[minari\]"):
        read_log("minari:cart/demo-v0", SYSTEM)
