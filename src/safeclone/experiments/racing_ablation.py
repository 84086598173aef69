"""The interleaving paper's racing ablation at λ = 10, with our default recipe as a last row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from safeclone.experiments.base import Claim, Study
from safeclone.experiments.racing_runs import ILLUSTRATED, Bench, Row
from safeclone.report.figures import BLUE, RED, subplots
from safeclone.rollout import Trajectories
from safeclone.safety import FilteredController, PredictiveFilter
from safeclone.task import Task

TITLE = "Racing without a filter: the ablation"

ONE_STEP = {"safety_growth": 0, "safety_steps": 1}
DUAL = {**ONE_STEP, "method": "primal-dual", "safety_weight": 0}
RAW, FILTERED, FUSED, SINGLE, MATCHED, FIXED, REFRESHED, SCALED, OURS = (
    "Cloning, raw demonstrations",
    "Cloning, filtered demonstrations",
    "Fused",
    "Interleaved, K = 1",
    "Fused, compute matched",
    "Interleaved, log, fixed",
    "Interleaved, log, refreshed",
    "Fused, step η/(1 + λ)",
    "Ours: the default recipe",
)
# Settings, seeds, and the paper's violating episodes and lap time.
ROWS: dict[str, tuple[dict[str, Any], int, str, str]] = {
    RAW: ({"method": "cloning"}, 3, "55/360", "5.144"),
    FILTERED: ({"method": "filtered-cloning"}, 3, "24/360", "5.189"),
    FUSED: ({"method": "fused", **ONE_STEP}, 6, "149/720", "5.209"),
    SINGLE: (ONE_STEP, 6, "84/720", "5.142"),
    MATCHED: ({"method": "fused"}, 6, "41/720", "5.192"),
    FIXED: ({"refresh": False}, 6, "44/720", "5.142"),
    REFRESHED: ({}, 6, "7/720", "5.139"),
    SCALED: ({"method": "fused", "normalise": True, **ONE_STEP}, 3, "271/360", "5.336"),
    "Primal-dual, slow": ({**DUAL, "dual_rate": 8.0}, 3, "56/360", "5.201"),
    "Primal-dual, fast": ({**DUAL, "dual_rate": 45.0}, 3, "46/360", "5.178"),
    "Interleaved, K = 7": ({"safety_growth": 0, "safety_steps": 7}, 3, "9/360", "5.150"),
    OURS: ({"recipe": "default"}, 3, "", ""),
}  # fmt: skip
TAIL = 25
"""Steps before a violation that are drawn in red."""


def run(study: Study) -> Iterator[Claim]:
    bench = Bench(study)
    rates = {name: row[0]["dual_rate"] for name, row in ROWS.items() if "dual_rate" in row[0]}
    study.choose("dual rates", rates, "Set so that λ ends near the paper's 4.4 and 19.")
    experts = study.cached("experts", lambda: _experts(bench))
    panels = {name: Trajectories(**arrays) for name, arrays in experts.items()}
    rows = bench.rows({name: row[:2] for name, row in ROWS.items()})
    (soft, soft_lap), (guarded, guarded_lap) = map(bench.judged, panels.values())
    study.results["rows"] = {name: row.figures() for name, row in rows.items()}
    study.results["experts"] = {name: bench.judged(run) for name, run in panels.items()}

    study.page.heading("All rows").table(
        [
            "Method",
            "λ",
            "Violating (95% interval)",
            "By seed",
            "Lap (s)",
            "Imitation loss",
            "Paper: violating",
            "Paper: lap (s)",
        ],
        [
            [
                name,
                "" if name in (RAW, FILTERED) else f"{row.weight:.3g}",
                row.safety,
                row.by_seed,
                row.pace,
                f"{row.loss:.2g}",
                *ROWS[name][2:],
            ]
            for name, row in rows.items()
        ],
        "Laps are the mean ± SD of the seeds' means. The paper's speed limit is unknown, so only "
        "differences between laps compare. The intervals treat all episodes as independent, "
        "and so leave out how much seeds differ. A claim that one row is safer holds if a one-"
        "sided rank test over the seeds agrees at 5%.",
    )
    panels |= {name: rows[name].panel for name in (FUSED, MATCHED, SINGLE, FIXED, REFRESHED)}
    study.page.heading("Trajectories")
    study.figure(
        _panels(bench, panels),
        f"From {ILLUSTRATED} starts, for every seed. The 2.5 s before a violation are red.",
        "racing-panels",
    )
    study.figure(_epochs(rows), "The bare network during training.", "racing-epochs")

    yield Claim(
        "A run-time filter makes the expert safer and slower (our test: by at least 0.1%)",
        "5/40 at 5.168 s, then 0/40 at 5.221 s",
        f"{soft}/{ILLUSTRATED} at {soft_lap:.3f} s, "
        f"then {guarded}/{ILLUSTRATED} at {guarded_lap:.3f} s",
        guarded < soft and guarded_lap > 1.001 * soft_lap,
    )
    for claim, safer, other in (
        ("Interleaving is safer than cloning", REFRESHED, RAW),
        ("Interleaving is safer than cloning filtered demonstrations", REFRESHED, FILTERED),
        ("Interleaving is safer than the fused penalty", REFRESHED, FUSED),
        ("Interleaving is safer than the fused penalty at equal compute", REFRESHED, MATCHED),
        ("A logarithmic budget is safer than one safety step", REFRESHED, SINGLE),
        ("Refreshed targets are safer than fixed ones", REFRESHED, FIXED),
        ("Interleaving is safer than the primal-dual method", REFRESHED, "Primal-dual, fast"),
        ("Dividing the step by 1 + λ makes the fused penalty less safe", FUSED, SCALED),
    ):  # fmt: skip
        yield Claim(
            claim,
            f"{ROWS[safer][2]} against {ROWS[other][2]}",
            f"{rows[safer].safety} against {rows[other].safety}",
            rows[safer].safer_than(rows[other]),
        )
    raw, refreshed, fused, ours = (rows[name] for name in (RAW, REFRESHED, FUSED, OURS))
    yield Claim(
        "Interleaving keeps cloning's lap time (our test: at most 0.5% slower)",
        "5.139 s against 5.144 s",
        f"{refreshed.pace} s against {raw.pace} s",
        refreshed.lap <= 1.005 * raw.lap,
    )
    yield Claim(
        "The fused penalty is slower than interleaving",
        "5.209 s against 5.139 s",
        f"{fused.pace} s against {refreshed.pace} s",
        fused.lap > refreshed.lap,
    )
    yield Claim(
        "Ours: with the same expert, the default recipe never violates",
        "",
        ours.safety,
        not ours.violating,
    )


def _experts(bench: Bench) -> dict[str, Any]:
    task, system = bench.task, bench.task.system
    assert task.backup is not None
    plain, inner = (bench.soft.controller(system, ILLUSTRATED) for _ in range(2))
    guard = PredictiveFilter(
        task, task.backup, bench.paper.margin, bench.paper.candidates, robust=False
    )
    return {
        name: vars(bench.drive(controller, ILLUSTRATED, "panels"))
        for name, controller in (
            ("Expert", plain),
            ("Filtered expert", FilteredController(inner, guard)),
        )
    }


def _panels(bench: Bench, panels: dict[str, Trajectories]) -> Figure:
    figure, grid = subplots(2, 4, size=(10.5, 5.6))
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (name, episodes) in zip(grid.flat, panels.items(), strict=False):
        violating, lap = bench.judged(episodes)
        axes.set_title(f"{name}\n{lap:.3f} s, {violating}/{len(episodes)} violating", fontsize=9)
        _draw(bench.racing, axes, episodes)
    return figure


def _draw(task: Task, axes: Any, episodes: Trajectories) -> None:
    assert task.draw is not None
    paths, ends = task.draw(axes, episodes), episodes.alive.sum(axis=1) + 1
    whole = [path[:end] for path, end in zip(paths, ends, strict=True)]
    tails = [whole[index][-TAIL:] for index in np.flatnonzero(episodes.violating)]
    axes.add_collection(LineCollection(whole, color=BLUE, alpha=0.15, lw=0.4, rasterized=True))
    axes.add_collection(LineCollection(tails, color=RED, alpha=0.7, lw=0.7, rasterized=True))
    last = np.reshape([tail[-1] for tail in tails], (-1, 2))
    axes.plot(*last.T, "o", color=RED, fillstyle="none", markersize=5)


def _epochs(rows: dict[str, Row]) -> Figure:
    figure, axes = subplots(size=(6.0, 3.2))
    for name in (REFRESHED, FUSED, MATCHED, SINGLE, FIXED, RAW):
        curve = rows[name].over_epochs
        axes.plot(20 * np.arange(1, len(curve) + 1), 100 * curve, marker=".", label=name)
    axes.set(xlabel="DAgger epoch", ylabel="Violating episodes (%)", ylim=(0, None))
    axes.legend(fontsize=8)
    return figure
