import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone import runs
from safeclone.errors import InputError
from safeclone.evaluation import Evidence
from safeclone.executor import InProcess
from safeclone.runs import sweeping
from safeclone.runs.sweep_results import Outcome

FRAGILE_TASK = """
import dataclasses, os, pathlib, signal
import ray, tiny_task

HERE = pathlib.Path(__file__).parent

def task(fragile):
    tiny = tiny_task.task()

    def expert(state):
        (HERE / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        begun = (HERE / "out/seed=0,task.fragile=true/checkpoints/000000002.safetensors").exists()
        if fragile and begun and not (HERE / "killed").exists():
            (HERE / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return tiny.expert(state)

    return dataclasses.replace(tiny, expert=expert)
"""


def policy_bytes(folder):
    return (folder / "policy.safetensors").read_bytes()


def test_a_sweep_outlives_a_failure_and_then_skips_what_is_finished(
    cli, run, task_file, settings_file, tmp_path, monkeypatch
):
    command = ["sweep", task_file, "--config", settings_file, "--out", tmp_path]
    status, out, _ = cli(*command, "--vary", "task.wall=0,1.0", "--workers", 1)
    assert status == 1
    header, failed, good = (line.split() for line in out.splitlines()[:3])
    assert header == ["task.wall", "finished", "nominal", "noisy", "cost"]
    assert failed == ["0", "0", "of", "1", "-", "-", "-"]
    assert good[:7] == ["1.0", "1", "of", "1", "0", "of", "200"]
    assert "already violate" in out
    assert "already violate" in (tmp_path / "report.html").read_text()
    assert policy_bytes(tmp_path / "seed=0,task.wall=1.0") == policy_bytes(run)

    monkeypatch.setattr("safeclone.executor.Processes", lambda _: InProcess())
    monkeypatch.setattr(sweeping, "train", lambda *_, **__: 1 / 0)
    status, out, _ = cli(*command, "--vary", "task.wall=1.0", "--seeds", "0-1", "--json")
    assert [entry["error"] for entry in json.loads(out)["runs"]] == [
        None,
        "ZeroDivisionError: division by zero",
    ]
    status, _, err = cli(*command, "--vary", "task.wall=1.0", "--set", "rounds=9")
    assert status == 2
    assert "rounds was 8 and is now 9" in err


def test_a_sweep_on_two_ray_nodes_completes_after_a_worker_is_killed(
    run, task_file, settings_file, tmp_path
):
    shutil.copy(task_file, tmp_path)
    (tmp_path / "fragile.py").write_text(FRAGILE_TASK)
    command = [sys.executable, "-m", "safeclone", "sweep", "fragile.py", "--out", "out"]
    command += ["--config", settings_file, "--vary", "task.fragile=true,false"]
    start = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    # Ray's sockets need a short path, and its token is kept out of the user's home.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with subprocess.Popen(start, env=env, stdin=-1, stdout=-1, text=True) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            done = subprocess.run(
                [*command, "--ray", address], cwd=tmp_path, env=env, stderr=-1, timeout=600
            )
    assert done.returncode == 0, done.stderr.decode()
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert [policy_bytes(each) for each in tmp_path.glob("out/seed=*")] == [policy_bytes(run)] * 2


def test_python_trains_every_combination_in_its_own_folder(run, task, tmp_path, monkeypatch):
    trained = []

    def train(_, config, out, **__):
        settings = config.settings
        trained.append((settings.method, settings.hidden, settings.seed, out.name))
        shutil.copytree(run, out)

    monkeypatch.setattr(sweeping, "train", train)
    grid = {"seed": range(2), "method": ["cloning", "fused"], "hidden": [[4, 4]]}
    result = runs.sweep(task, grid, tmp_path, executor=InProcess())
    assert [entry[:3] for entry in trained] == [
        (method, (4, 4), seed) for method in ("cloning", "fused") for seed in (0, 1)
    ]
    assert len({entry[3] for entry in trained}) == 4
    assert [row[:3] for row in result.table()] == [
        ["method", "hidden", "finished"],
        ["cloning", "[4, 4]", "2 of 2"],
        ["fused", "[4, 4]", "2 of 2"],
    ]


def test_the_table_gives_each_seeds_count_and_the_spread_of_a_metric(run, tmp_path):
    def outcome(name, seed, violating, cost, steps=10):
        data = json.loads((run / "metrics.json").read_text())
        data["measures"]["cost"]["value"] = cost
        evidence = Evidence.from_json(data | {"violating": violating, "steps": steps})
        return Outcome(Path(f"run{seed}"), {"name": name, "seed": seed}, evidence)

    outcomes = [outcome("<i>", 0, 3, 1.0), outcome("<i>", 1, 0, 3.0), outcome("<i>", 2, 200, None)]
    result = runs.Sweep(tmp_path, [*outcomes, outcome("b", 3, 0, 5.0, steps=20)])
    _, first, second = result.table()
    assert (first[2], first[4]) == ("3 / 0 / 200 of 200", "2 ± 1.4 (2 of 3 seeds)")
    assert second[4] == "5"
    [remark] = result.remarks()
    assert remark.startswith("run3 is not comparable with run0")
    result.save()
    assert "&lt;i&gt;" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--methods", "cloning,magic"], "'magic'"),
        (["--seeds", "a"], "whole numbers"),
        (["--seeds", "3-1"], "backwards"),
        (["--seeds", "0-99999999999"], "at most 10,000 runs"),
        (["--seeds", "1,1"], "twice"),
        (["--vary", "safety_weight=1,1.0"], "twice"),
        (["--vary", "round=1,2"], "Did you mean 'rounds'"),
        (["--vary", "task.wal=1,2"], "Did you mean 'wall'"),
        (["--vary", "rounds=1,2", "--set", "rounds=3"], "both set and varied"),
        (["--workers", "0"], "workers"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(cli, task_file, tmp_path, more, cause):
    status, _, err = cli("sweep", task_file, "--out", tmp_path / "out", *more)
    assert status == 2
    assert cause in err
    assert not (tmp_path / "out").exists()


def test_a_sweep_takes_over_no_other_folder(run, task):
    with pytest.raises(InputError, match="holds no sweep"):
        runs.sweep(task, {}, run)


@given(st.text(), st.text())
def test_folder_names_are_plain_and_differ_on_any_file_system(one, other):
    names = [sweeping.folder_name({"task.name": text}) for text in (one, other, one.upper())]
    assert all(name.isascii() and Path(name).name == name and len(name) < 128 for name in names)
    assert len({name.casefold() for name in names}) == len({one, other, one.upper()})
