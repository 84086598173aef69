"""The commands that read a finished run."""

import json
import shutil

import pytest

from safeclone import runs, tasks


@pytest.fixture
def evaluate(cli, run, task_file, task, monkeypatch):
    monkeypatch.setattr(tasks, "load", lambda *_: task)  # Its functions are already compiled.
    return lambda *more, folder=run: cli("evaluate", folder, "--task", task_file, *more)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("engine", ["jax", "onnx", "c"])
def test_each_engine_repeats_the_runs_own_figures(evaluate, run, engine):
    stored = json.loads((run / "metrics.json").read_text())
    result = json.loads(evaluate("--engine", engine, "--json").out)
    assert result["engine"] == engine
    for key in ("episodes", "violating", "violation_upper_95", "cost"):
        assert result[key] == pytest.approx(stored[key], rel=1e-5)


def test_the_onnx_engine_runs_the_file_in_the_folder(evaluate, copy):
    (copy / "policy.onnx").write_bytes(b"not a model")
    status, _, err = evaluate("--engine", "onnx", folder=copy)
    assert status == 2
    assert "policy.onnx" in err


def test_the_filter_saves_a_reckless_policy_and_says_how_often(evaluate, run, tmp_path):
    policy = runs.Result.read(run).policy
    reckless = policy.with_weights({name: 0 * w + 3 for name, w in policy.weights.items()})
    reckless.save(file := tmp_path / "policy.safetensors")
    bare = json.loads(evaluate("--json", folder=file).out)
    filtered = json.loads(evaluate("--json", "--filter", "--engine", "c", folder=file).out)
    assert bare["violating"] > 0 == filtered["violating"]
    assert 0 < filtered["filter"]["corrected"] < 1
    assert "filter mean correction" in evaluate("--filter", folder=file).out


def test_starts_sizes_and_disturbances_are_applied(evaluate, tmp_path):
    (starts := tmp_path / "starts.csv").write_text("Position\n0.0\n0.5\n1.5\n")
    result = json.loads(evaluate("--starts", starts, "--steps", 4, "--json").out)
    assert (result["episodes"], result["steps"], result["violating"]) == (3, 4, 1)
    result = json.loads(evaluate("--episodes", 50, "--scale", "gain=8", "--json").out)
    assert result["episodes"] == 50
    assert result["violating"] > 0
    assert "delay 2" in evaluate("--bank", "noisy", "--delay", 2).out


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--bank", "nosy"], "Did you mean 'noisy'"),
        (["--bank", "noisy", "--starts", "a.csv"], "not both"),
        (["--starts", "missing.csv"], "missing.csv"),
        (["--episodes", "0"], "episodes"),
        (["--steps", "1000000000"], "steps"),
        (["--action-noise", "nan"], "--action-noise"),
        (["--scale", "gian=2"], "Did you mean 'gain'"),
        (["--scale", "gain=big"], "a number"),
        (["--engine", "fortran"], "fortran"),
    ],
)
def test_bad_options_are_named(evaluate, more, cause):
    status, out, err = evaluate(*more)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("name", ["policy.safetensors", "run.json", "config.toml"])
@pytest.mark.parametrize("content", [None, b"\x00\xff", b"[]"])
def test_a_missing_or_damaged_file_is_named(cli, copy, task_file, name, content):
    (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
    own = [] if name == "run.json" else ["--task", task_file]
    status, _, err = cli("evaluate", copy, *own)
    assert status == 2
    assert name in err


@pytest.mark.parametrize("field", ["task_file", "built_in", "track"])
def test_a_run_folder_never_causes_an_import(cli, copy, monkeypatch, field):
    (copy / "mine.py").write_text("open('imported', 'w').close()\n")
    edit(copy / "run.json", **{field: str(copy / "mine.py")})
    monkeypatch.chdir(copy)
    status, _, err = cli("evaluate", copy)
    assert status == 2
    assert ("--task" if field == "task_file" else field) in err
    assert not (copy / "imported").exists()


def test_another_task_is_refused_and_an_edited_one_noted(cli, run, task_file, tmp_path):
    (other := tmp_path / "other.py").write_text(task_file.read_text().replace("speed", "force"))
    status, _, err = cli("evaluate", run, "--task", other)
    assert status == 2
    assert "differs from the file" in err
    assert "['speed'], but the task has ['force']" in err


def test_export_writes_c_and_needs_no_task(cli, run, tmp_path):
    status, out, _ = cli("export", run, "--c", tmp_path)
    assert status == 0
    assert str(tmp_path / "policy.c") in out.splitlines()
    assert (
        "int policy_act(const float *state, float *action)" in (tmp_path / "policy.h").read_text()
    )
    assert cli("export", tmp_path / "missing", "--c", tmp_path).status == 2


def test_compare_shows_each_run_and_what_is_not_comparable(cli, run, copy, tmp_path):
    edit(copy / "metrics.json", violating=17, steps=11)
    (copy / "config.toml").write_text("a_later_setting = 5\n")
    status, out, _ = cli("compare", run, copy, "--out", page := tmp_path / "page.html")
    assert status == 0
    assert "17 of 200" in out
    assert f"copy is not comparable with {run.name}" in out
    assert "a_later_setting" in page.read_text()
    assert json.loads(cli("compare", run, copy, "--json").out)["runs"]["copy"]["violating"] == 17
    assert "already exists" in cli("compare", run, copy, "--out", page).err
    assert cli("compare", run, tmp_path / "missing").status == 2
