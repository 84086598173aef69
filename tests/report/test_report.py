import base64
import hashlib
import html
import json
import re
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from evaluation import cart
from report.browser import inspect

from safeclone.errors import InputError
from safeclone.evaluation import Evidence, evaluate, gather
from safeclone.report import write_comparison, write_report
from safeclone.report.verdict import headline
from safeclone.signals import Signal
from safeclone.tables import read_table
from safeclone.task import Bank, Metric, Task

VALIDATION = {"validation_violating": 0, "validation_episodes": 100}
TRAINING = {
    "stopped": "The budget ended.",
    "notes": ["Three labels failed."],
    "history": [
        {"round": 1, "loss": 0.5, "corrected": None, **VALIDATION},
        {"round": 2, "loss": 0.01, "corrected": 0.1, **VALIDATION},
    ],
    "diagnostics": {"verdict": "Corrections are dense.", "ratio": float("nan")},
    "labels": 12000,
}


@pytest.fixture(scope="module")
def report(tmp_path_factory, task, policy, evidence):
    path = tmp_path_factory.mktemp("run") / "report.html"
    return write_report(path, task, policy, evidence, TRAINING, {"learning_rate": 0.00123456})


def words(path):
    body = re.sub(r"(?s)<(script|style).*?</\1>", "", path.read_text(encoding="utf-8"))
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_the_page_states_the_evidence(report, evidence):
    text = words(report)
    for expected in (
        "Verdict No violation in 300 nominal episodes The true rate is at most 1%",
        "Other banks show violations: fast (1 of 2).",
        f"first 10 nominal starts 0 of 10 26% {evidence.expert.expert.measures['final_offset']}",
        f"could have recovered from {evidence.search.policy_failures} of those",
        f"the policy fails from {evidence.search.violating} of 256 starts",
        "the policy failed the backup could not recover either",
        "With no terminal constraint",
        "The budget ended.",
        "Three labels failed.",
        "Corrections are dense.",
        "learning_rate 0.00123456",
        f"jax {evidence.versions['jax']}",
    ):
        assert expected in text


def test_the_page_names_the_policys_file(report, policy, tmp_path):
    policy.save(tmp_path / "policy.safetensors")
    digest = hashlib.sha256((tmp_path / "policy.safetensors").read_bytes()).hexdigest()
    assert digest in words(report)


def test_the_printed_command_names_a_file_that_reproduces_the_failure(report, task, policy):
    command = shlex.split(re.search(r"<pre>(.*?)</pre>", report.read_text(encoding="utf-8"))[1])
    starts = read_table(report.parent / command[command.index("--starts") + 1], task.system.states)
    assert evaluate(task, policy, starts).violating == 1


def test_the_verdict_is_green_only_when_nothing_was_found(evidence, coasting, effort):
    best = gather(cart.TASK, cart.brake, recoverable=cart.can_stop, effort=effort)
    only_search = best.model_copy(update={"search": evidence.search})
    only_bank = evidence.model_copy(update={"search": best.search})
    tones = [headline(each)[2] for each in (best, only_search, only_bank, coasting)]
    assert tones == ["good", "warn", "warn", "bad"]
    assert f"violates in {coasting.nominal.violating} of 300" in headline(coasting)[0]


def test_stored_evidence_gives_a_page_without_episodes(task, policy, evidence, tmp_path):
    stored = Evidence.from_json(evidence.to_json())
    text = words(write_report(tmp_path / "report.html", task, policy, stored))
    assert "No violation in 300" in text
    assert "Replay" not in text


def test_a_policy_that_is_never_finite_still_gets_its_page(task, policy, effort, tmp_path):
    broken = gather(task, lambda states: cart.coast(states) + np.nan, effort=effort)
    text = words(write_report(tmp_path / "report.html", task, policy, broken))
    assert "a value that is not finite ends 300 episodes" in text
    assert "no disturbance was tried" in text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"step": lambda x, u: 1e10 * x}, "violates in 100 of 100"),
        ({"step": lambda x, u: x.at[1].multiply(1e9)}, "not finite ends 100 episodes"),
        ({"constraints": lambda x: {"far": jnp.where(x[0] > 9, 1, -jnp.inf)}}, "none found in"),
        ({"starts": ([0, 0], [0, 0]), "operating_range": None}, "none found in"),
        ({"starts": ([2, 0], [3, 0]), "operating_range": None}, "already unsafe"),
    ],
)
def test_a_degenerate_system_gets_a_true_page(policy, effort, tmp_path, changes, expected):
    task = Task(cart.system(**changes), steps=10, banks={"nominal": Bank(episodes=100)})
    evidence = gather(task, policy, effort=effort)
    json.dumps(evidence.to_json(), allow_nan=False)
    assert expected in words(write_report(tmp_path / "report.html", task, policy, evidence))


def test_a_scene_of_the_wrong_shape_is_named(task, policy, evidence, tmp_path):
    wrong = replace(task, draw=lambda axes, episodes: np.zeros(3))
    with pytest.raises(InputError, match="draw must return shape"):
        write_report(tmp_path / "report.html", wrong, policy, evidence)


def test_in_a_browser_the_verdict_is_first_and_the_replay_works(report, evidence):
    seen = inspect(
        report,
        """
        const frame = () => one("output").textContent, frames = [frame()];
        const atEnd = one(".readout").innerText;
        one(".back").click(); frames.push(frame());
        one(".next").click(); one(".play").click(); frames.push(frame());
        await wait(10000); frames.push(frame());
        one("select").selectedIndex = one("select").length - 1;
        one("select").dispatchEvent(new Event("change")); frames.push(frame());
        return {
          frames, atEnd, button: one(".play").textContent, paths: all(".stage path").length,
          verdict: one("main .callout").getBoundingClientRect().bottom,
          images: all("img").map((image) => image.naturalWidth),
          links: all("nav a").map((link) => one(link.hash).textContent === link.textContent),
          fetched: performance.getEntriesByType("resource").length,
        };
        """,
    )
    worst = evidence.search.counterexamples[0]
    last = worst.step
    assert seen["frames"] == [*(f"{at} / {last}" for at in (last, last - 1, 0, last)), "30 / 30"]
    assert f"{worst.margin:.4g}" in seen["atEnd"]
    assert seen["button"] == "Play"
    assert seen["paths"] > 0
    assert seen["verdict"] < 400
    assert len(seen["images"]) == 3 + 2 + 3  # banks, constraints, training curves
    assert all(seen["images"])
    assert seen["links"] == [True] * 8
    assert seen["fetched"] == 0


def test_in_a_narrow_window_nothing_overflows(report):
    script = "return [document.documentElement.scrollWidth, innerWidth];"
    content, window = inspect(report, script, width=400)
    assert content <= window <= 500


HOSTILE = "</script><img src=x onerror=window.ran=1>\"'--> */ $\\frac$ {{7*7}} &amp;"


def test_hostile_names_stay_text(effort, tmp_path):
    system = cart.system(
        states=[Signal(f"a{HOSTILE}", HOSTILE), "b\x00\x1b 速度"],
        actions=[f"c{HOSTILE}"],
        constraints=lambda x: {HOSTILE: x[0] - 1, "<i>$\\x$</i>": -1 - x[0]},
        params={"gain": 1.0, HOSTILE: 1.0},
    )
    task = Task(
        system,
        name=HOSTILE,
        steps=30,
        banks={HOSTILE: Bank(episodes=5, description=HOSTILE)},
        metrics={HOSTILE: Metric(lambda episodes: np.ones(len(episodes)), HOSTILE)},
        draw=lambda axes, episodes: episodes.states,
    )
    policy = cart.policy(system)
    evidence = gather(task, policy, effort=effort)
    training = {"stopped": HOSTILE, "notes": [HOSTILE], "history": [{HOSTILE: 1}], HOSTILE: HOSTILE}
    report = write_report(tmp_path / "r.html", task, policy, evidence, training, {HOSTILE: HOSTILE})
    runs, settings = {HOSTILE: evidence, "b": evidence}, {HOSTILE: {HOSTILE: HOSTILE}}
    comparison = write_comparison(tmp_path / "c.html", runs, settings)

    images = re.findall(r"svg\+xml;base64,([\w+/=]+)", report.read_text(encoding="utf-8"))
    drawn = [
        text for i in images for text in ElementTree.fromstring(base64.b64decode(i)).itertext()
    ]
    assert "<i>$\\x$</i>" in drawn

    script = """return {
      ran: window.ran ?? 0, injected: all("img[src=x], i").length, title: document.title,
      cells: all("td, th").map((cell) => cell.textContent), readout: one(".readout")?.textContent,
    };"""
    seen, compared = inspect(report, script), inspect(comparison, script)
    for page in (seen, compared):
        assert (page["ran"], page["injected"]) == (0, 0)
        assert HOSTILE in page["cells"]
    assert seen["title"] == f"Safety report: {HOSTILE}"
    assert f"a{HOSTILE} ({HOSTILE})" in seen["readout"]
