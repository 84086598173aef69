"""The frame that every experiment runs in, and its command."""

import importlib
import json
import re

import numpy as np
import pytest

from safeclone import experiments
from safeclone.cli import main
from safeclone.cli.reproduce import NAMES
from safeclone.errors import InputError
from safeclone.experiments import Claim, ellipse
from safeclone.experiments.base import conduct


class Counting:
    """An experiment of two parts, which can be stopped between them."""

    def __init__(self, size=2, stop=False):
        self.size, self.stop, self.computed = size, stop, []

    def __call__(self, study):
        size = study.choose("size", self.size, "<b>why</b>")
        for name in ("first", "../second"):
            study.results[name] = study.cached(name, lambda name=name: self.part(name, size))
            if self.stop:
                raise KeyboardInterrupt
        yield Claim("<script>small</script>", "2", str(size), np.bool_(size == 2))

    def part(self, name, size):
        self.computed.append(name)
        return {"values": np.arange(size), "missing": np.nan}


def run(folder, experiment, name="toy", quick=False):
    conduct(name, "Toy", experiment, folder, quick=quick)
    return experiment.computed


@pytest.mark.parametrize("name", experiments.NAMES)
def test_every_name_is_an_experiment(name):
    module = importlib.import_module(f"safeclone.experiments.{name.replace('-', '_')}")
    assert module.TITLE
    assert callable(module.run)


def test_the_help_lists_them_all():
    assert tuple(re.split(", | or ", NAMES.rstrip("."))) == experiments.NAMES


def test_results_are_strict_json_and_text_stays_text(tmp_path):
    run(tmp_path, Counting(3))
    written = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert written["claims"] == [
        {"claim": "<script>small</script>", "paper": "2", "ours": "3", "held": False}
    ]
    assert written["results"]["first"] == {"values": [0, 1, 2], "missing": None}
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;small" in page
    assert "<b>why" not in page


def test_a_stopped_run_resumes_with_the_same_results(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "stopped", Counting(stop=True))
    assert run(tmp_path / "stopped", Counting()) == ["../second"]
    run(tmp_path / "whole", Counting())
    assert len({path.read_text() for path in tmp_path.glob("*/results.json")}) == 1


def test_damaged_and_stale_parts_are_made_again(tmp_path):
    run(tmp_path, Counting())
    (tmp_path / "parts" / "first.npz").write_bytes(b"PK")
    assert run(tmp_path, Counting()) == ["first"]
    assert run(tmp_path, Counting(3)) == ["first", "../second"]


@pytest.mark.parametrize("other", [{"name": "other"}, {"quick": True}])
def test_other_results_are_not_overwritten(tmp_path, other):
    run(tmp_path, Counting())
    with pytest.raises(InputError, match="would overwrite"):
        run(tmp_path, Counting(), **other)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(InputError, match="Another experiment is running"):
        conduct("toy", "Toy", lambda _: run(tmp_path, Counting()), tmp_path, quick=False)


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setenv("SAFECLONE_CACHE", "off")
    monkeypatch.setattr(ellipse, "run", Counting(3))
    return lambda name, out: main(["reproduce", name, "--out", str(out), "--quick"])


def test_the_command_reports_a_claim_that_failed(command, tmp_path, capsys):
    assert command("ellipse", tmp_path) == 0
    printed = capsys.readouterr()
    assert "NOT held" in printed.out
    assert "Running first" in printed.err


@pytest.mark.parametrize(
    ("name", "out", "words"),
    [
        ("elipse", "new", "Did you mean 'ellipse'"),
        ("ellipse", ".", "holds other files"),
        ("ellipse", "notes.txt", "Cannot write"),
    ],
)
def test_bad_input_is_named(command, tmp_path, capsys, name, out, words):
    (tmp_path / "notes.txt").write_text("mine")
    assert command(name, tmp_path / out) == 2
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
