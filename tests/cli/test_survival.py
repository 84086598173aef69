"""However a run is cut short, it resumes to the weights of one that was not."""

import errno
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from safeclone import runs
from safeclone.errors import InputError, RunError
from safeclone.policy import Policy
from safeclone.runs.publishing import save_policy
from safeclone.training import Trainer

# The command line, in a process that gets a signal as it writes a file whose name ends as given:
# either some seconds later, or at once with the file half written.
DOOMED = """
import os, signal, sys, threading
from safeclone.cli import main

name, number, delay = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
timer = threading.Timer(delay, os.kill, (os.getpid(), number))

def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(name) and not timer.ident:
        if not delay:
            os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2)
            os.kill(os.getpid(), number)
        timer.start()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(hook)
sys.exit(main(sys.argv[4:]))
"""


def weights(folder):
    return Policy.load(folder / "policy.safetensors").weights


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/[0-9]*"))


def test_kills_and_ctrl_c_do_not_change_the_result(cli, run, task_file, settings_file, tmp_path):
    command = ["train", task_file, "--config", settings_file, "--out", tmp_path, "--resume"]
    moments = random.Random(0)

    def cut_short(name, number=signal.SIGKILL, delay=0):
        doom = [sys.executable, "-c", DOOMED, name, str(int(number)), str(delay)]
        done = subprocess.run([*doom, *command], stderr=subprocess.PIPE, text=True)
        assert done.returncode == (130 if number == signal.SIGINT else -number), done.stderr
        assert delay or list(tmp_path.rglob(f"*.partial-*{name}*"))
        return done.stderr

    cut_short("config.toml")
    cut_short("000000002.safetensors")
    assert [path.name for path in checkpoints(tmp_path)] == ["000000001.safetensors"]

    said = cut_short("000000002.safetensors", signal.SIGINT, 0.001)
    assert "--resume" in said
    assert "Traceback" not in said
    assert cli("evaluate", tmp_path, "--task", task_file).status == 0

    for _ in range(2):
        cut_short(".safetensors", delay=moments.uniform(0.001, 0.05))
    cut_short("policy.safetensors")
    assert weights(tmp_path)

    # The folder's own settings stand in for those that are not given.
    assert cli("train", task_file, "--out", tmp_path, "--resume").status == 0
    for name in ("policy.safetensors", "policy.onnx", "metrics.json", "training.json"):
        assert (tmp_path / name).read_bytes() == (run / name).read_bytes(), name
    assert not list(tmp_path.rglob("*.partial*"))


def test_a_full_disk_and_a_truncated_checkpoint_leave_the_last_good_one(
    run, task, settings_file, tmp_path, monkeypatch
):
    write, full = Path.write_bytes, []

    def fill(path, content):
        if full or path.name.endswith("000000004.safetensors"):
            full.append(write(path, content[:10]))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        with pytest.raises(RunError, match=r"000000004.safetensors: No space left"):
            runs.train(task, settings_file, out=tmp_path)
        with pytest.raises(RunError, match=r"/policy.safetensors: No space left"):
            save_policy(tmp_path, runs.Result.read(run).policy)
    assert not list(tmp_path.rglob("*.partial*"))

    older, newest = checkpoints(tmp_path)
    os.truncate(newest, newest.stat().st_size // 2)
    with pytest.raises(InputError, match=f"{newest.name} is damaged.*from {older.name}"):
        runs.train(task, out=tmp_path, resume=True)
    newest.unlink()
    seen = []
    result = runs.train(task, out=tmp_path, resume=True, progress=seen.append)
    assert next(now.round for now in seen if now.stage == "training") == 2
    np.testing.assert_equal(result.policy.weights, weights(run))


def test_divergence_stops_with_its_cause_and_keeps_the_best_policy(
    task, settings_file, tmp_path, monkeypatch
):
    step, good = Trainer.step, []

    def poisoned(trainer, state):
        if state.round == 2:
            good.append(trainer.policy(state))
            inputs, labels = state.labelled.rows
            state = state._replace(labelled=state.labelled._replace(rows=(inputs, labels * np.nan)))
        return step(trainer, state)

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(RunError, match=r"(?s)diverged in round 3.*best policy up to round 2"):
        runs.train(task, settings_file, out=tmp_path)
    np.testing.assert_equal(weights(tmp_path), good[0].weights)

    broken = good[0].with_weights({name: w * np.nan for name, w in good[0].weights.items()})
    with pytest.raises(RunError, match="No policy was replaced"):
        save_policy(tmp_path, broken)
    np.testing.assert_equal(weights(tmp_path), good[0].weights)


def test_a_run_keeps_its_log_for_resuming(task, settings_file, tmp_path):
    def stop(now):
        if now.stage == "training":
            raise KeyboardInterrupt

    log = np.linspace(-1, 0.9, 40)[:, None], np.linspace(2, -1, 40)[:, None]
    with pytest.raises(KeyboardInterrupt):
        runs.train(task, settings_file, data=log, out=tmp_path, progress=stop)
    with pytest.raises(KeyboardInterrupt):
        runs.train(task, out=tmp_path, resume=True, progress=stop)
    with pytest.raises(InputError, match="the data has changed"):
        runs.train(task, data=(log[0], -log[1]), out=tmp_path, resume=True)


def test_a_task_files_objects_are_finalised_when_the_command_ends(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\n"
        "class Simulator:\n"
        "    def __del__(self, mark=os.mkdir):\n"
        "        mark('closed')\n"
        "simulator = Simulator()\n"
        "def task():\n"
        "    raise ValueError('not yet')\n"
    )
    ran = subprocess.run([sys.executable, "-m", "safeclone", "train", "mine.py"], cwd=tmp_path)
    assert (ran.returncode, (tmp_path / "closed").exists()) == (2, True)
