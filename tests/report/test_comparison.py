from dataclasses import replace

import pytest
from evaluation import cart
from report.browser import inspect

from safeclone.errors import InputError
from safeclone.evaluation import Evidence, gather
from safeclone.report import comparison_text, differences, write_comparison
from safeclone.rollout import Disturbance
from safeclone.task import Bank


@pytest.fixture(scope="module")
def runs(evidence, coasting):
    """As they are read from run folders."""
    pairs = (("gentle", evidence), ("coasting", coasting))
    return {name: Evidence.from_json(run.to_json()) for name, run in pairs}


def test_the_table_has_each_runs_counts(runs):
    text = comparison_text(runs)
    nominal = next(line for line in text.splitlines() if line.startswith("nominal"))
    assert "0 of 300 (at most 1%)" in nominal
    assert f"{runs['coasting'].nominal.violating} of 300" in nominal
    assert differences(runs) == []


def test_a_name_cannot_steer_the_terminal(evidence):
    text = comparison_text({"a\x1b[2J\nb": evidence})
    assert "a [2J b" in text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"name": "other"}, "its task is 'other'"),
        ({"system": cart.system(params={"gain": 1.1})}, "dynamics"),
        ({"steps": 20}, "of 20 steps"),
        ({"banks": {"fast": Bank([[0, 0], [0.1, 0]])}}, "bank fast has other starts"),
        ({"banks": {"noisy": Bank(disturbance=Disturbance(delay=1))}}, "or disturbances"),
    ],
)
def test_runs_that_were_judged_differently_are_flagged(task, evidence, effort, changes, reason):
    runs = {"a": evidence, "b": gather(replace(task, **changes), cart.gentle, effort=effort)}
    (sentence,) = differences(runs)
    assert reason in sentence
    assert sentence in comparison_text(runs)


@pytest.mark.parametrize("count", [0, 65])
def test_too_few_or_too_many_runs_are_refused(evidence, count):
    with pytest.raises(InputError, match="1 to 64 runs"):
        comparison_text({str(index): evidence for index in range(count)})


def test_the_page_sets_runs_side_by_side_with_the_settings_that_differ(runs, tmp_path):
    settings = {"gentle": {"seed": 0, "rounds": 5}, "coasting": {"seed": 1, "rounds": 5}}
    seen = inspect(
        write_comparison(tmp_path / "comparison.html", runs, settings),
        """return {
          rows: all("tr").map((row) => [...row.cells].map((cell) => cell.firstChild?.data ?? "")),
          images: all("img").map((image) => image.naturalWidth > 0),
        };""",
    )
    assert seen["rows"][:2] == [
        ["", "gentle", "coasting"],
        ["nominal", "0 of 300", f"{runs['coasting'].nominal.violating} of 300"],
    ]
    assert seen["rows"][-2:] == [["", "gentle", "coasting"], ["seed", "0", "1"]]
    assert seen["images"] == [True] * 3
