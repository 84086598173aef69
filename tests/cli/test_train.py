import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from safeclone import runs
from safeclone.errors import InputError
from safeclone.runs.folder import locked


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_help_lists_the_commands_and_loads_nothing_heavy():
    script = (
        "import sys; from safeclone.cli import main; main(['--help'])\n"
        "print({'jax', 'numpy', 'pydantic', 'matplotlib', 'rich'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.endswith("set()\n")
    for command in ("train", "evaluate", "compare", "export", "sweep", "track", "reproduce"):
        assert f"\n  {command} " in out


def test_a_run_leaves_its_files_and_a_summary(run, finished, settings_file):
    fixed = {"policy.safetensors", "policy.onnx", "config.toml", "metrics.json", "report.html"}
    assert fixed <= {path.name for path in run.iterdir()}
    assert not (run / "checkpoints").exists()
    assert runs.Config.read(run / "config.toml") == runs.Config.read(settings_file)
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["episodes"], metrics["violating"]) == (200, 0)
    assert metrics["violation_upper_95"] == pytest.approx(1 - 0.05 ** (1 / 200))
    assert metrics["expert"]["expert"]["violating"] > 0
    printed = finished["printed"]
    assert "0 of 200 episodes violate (at most 1.5%" in printed.out
    assert "report.html" in printed.out
    assert "round 8: loss" in printed.err


def test_tensorboard_gets_every_round(run):
    [file] = (run / "tensorboard").iterdir()
    data, losses = file.read_bytes(), {}
    while data:  # A record is a length, its checksum, the event, and that one's checksum.
        [length] = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "loss")
    history = runs.Result.read(run).summary["history"]
    assert losses == pytest.approx({row["round"]: row["loss"] for row in history})


def test_python_gives_the_same_policy_and_writes_nothing(
    run, task, settings_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    seen = []
    result = runs.train(task, settings_file, progress=seen.append)
    stored = runs.Result.read(run)
    np.testing.assert_equal(result.policy.weights, stored.policy.weights)
    assert result.safety.to_json() == stored.safety.to_json()
    assert [now.round for now in seen if now.stage == "training"] == list(range(9))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["racnig"], "Did you mean 'racing'"),
        (["missing.py"], "no task file"),
        (["TASK", "--method", "magic"], "'interleaved'"),
        (["TASK", "--seed", "-1"], "seed = -1"),
        (["TASK", "--set", "round=3"], "Did you mean 'rounds'"),
        (["TASK", "--set", "rounds"], "NAME=VALUE"),
        (["TASK", "--set", "task.wal=2"], "Did you mean 'wall'"),
        (["TASK", "--set", "task.wall=0"], "already violate"),
        (["TASK", "--config", "missing.toml"], "missing.toml"),
        (["TASK", "--data", "missing.csv"], "missing.csv"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(cli, task_file, tmp_path, arguments, cause):
    arguments = [task_file if word == "TASK" else word for word in arguments]
    status, out, err = cli("train", *arguments, "--out", tmp_path / "run")
    assert (status, out) == (2, "")
    assert cause in err
    assert not (tmp_path / "run").exists()


def test_nothing_is_overwritten(cli, run, task_file, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    before = contents(run), contents(tmp_path)
    for out, more, cause in [
        (run, [], "add --resume"),
        (tmp_path, [], "not empty"),
        (tmp_path, ["--resume"], "not empty"),
        (tmp_path / "thesis.tex", [], "is a file"),
    ]:
        status, _, err = cli("train", task_file, "--out", out, *more)
        assert status == 2
        assert cause in err
    assert cli("train", task_file, "--out", run, "--resume").status == 0
    assert (contents(run), contents(tmp_path)) == before


def test_a_second_writer_is_refused(task, tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="Another process"):
        runs.train(task, out=tmp_path)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--seed", "3"], "seed was 0 and is now 3"),
        (["--method", "fused"], 'method was "interleaved" and is now "fused"'),
        (["--set", "task.wall=2"], "task.wall was unset and is now 2"),
        (["--data", "log.csv"], "the data has changed"),
    ],
)
def test_resuming_names_what_changed(cli, run, task_file, tmp_path, monkeypatch, more, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("position,speed\n0,1\n0.2,1\n")
    status, _, err = cli("train", task_file, "--out", run, "--resume", *more)
    assert status == 2
    assert cause in err


def test_resuming_notices_an_edited_task(cli, run, task_file, tmp_path):
    edited = tmp_path / task_file.name
    edited.write_text(task_file.read_text().replace("x[0] - wall", "x[0] - 2 * wall"))
    status, _, err = cli("train", edited, "--out", run, "--resume")
    assert status == 2
    assert "the task file has changed" in err
    assert "constraints have changed" in err


def test_a_fine_tuning_is_not_resumed_as_training(cli, run, task_file, tmp_path):
    start = runs.Run.open(run)
    manifest = start.manifest.model_copy(update={"command": "finetune"})
    assert runs.Run.create(tmp_path, manifest, start.copies()).config == start.config
    status, _, err = cli("train", task_file, "--out", tmp_path, "--resume")
    assert status == 2
    assert "made by `finetune`" in err
