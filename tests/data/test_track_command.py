import json

import numpy as np
import pytest
from matplotlib.image import imread
from track_shapes import figure_of_eight, oval, polygon, write_track

from safeclone.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("points", "direction"),
    [(oval(), "anticlockwise"), (oval()[::-1], "clockwise"), (figure_of_eight(), "crosses itself")],
)
def test_json_is_all_that_is_printed_or_written(tmp_path, capsys, points, direction):
    path = write_track(tmp_path / "t.csv", points)
    assert main(["track", "t.csv", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["length"] == pytest.approx(np.abs(points - np.roll(points, 1)).sum(), rel=2e-3)
    assert (summary["repairs"], summary["direction"]) == ([], direction)
    assert list(tmp_path.iterdir()) == [path]


def test_repairs_are_listed_and_drawn(tmp_path, capsys):
    write_track(tmp_path / "$x_$.csv", polygon(np.array([0, 20, 20 + 20j, 20j])))
    assert main(["track", "$x_$.csv"]) == 0
    assert "repair 4" in capsys.readouterr().out
    assert np.ptp(imread("$x_$_track.png")) > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.csv"], "Cannot read none.csv"),
        (["t.csv", "--out", "t.csv"], ".png or .svg"),
        (["t.csv", "--out", "t.csv/t.svg"], "Cannot write"),
    ],
)
def test_bad_input_has_status_2(tmp_path, capsys, arguments, message):
    write_track(tmp_path / "t.csv", oval())
    assert main(["track", *arguments]) == 2
    assert message in capsys.readouterr().err
