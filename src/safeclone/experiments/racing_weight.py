"""Lap time and violations against the safety weight λ, for fused and interleaved training."""

from collections.abc import Iterator

import numpy as np

from safeclone.evaluation.statistics import interval
from safeclone.experiments.base import Claim, Study
from safeclone.experiments.racing_runs import Bench
from safeclone.report.figures import subplots

TITLE = "Racing without a filter: the safety weight"
METHODS = {
    "Interleaved": {},
    "Fused": {"method": "fused", "safety_growth": 0, "safety_steps": 1},
}


def run(study: Study) -> Iterator[Claim]:
    bench = Bench(study)
    weights = [0.1, 10] if study.quick else [0.1, 1, 10, 100]
    study.choose("weights", weights, "They span the values that the paper names.")
    count = study.choose("seeds", 3)
    rows = bench.rows(
        {
            f"{name}, λ = {weight:g}": ({**changes, "safety_weight": weight}, count)
            for name, changes in METHODS.items()
            for weight in weights
        }
    )
    study.results["rows"] = {name: row.figures() for name, row in rows.items()}
    interleaved, fused = (
        {weight: rows[f"{name}, λ = {weight:g}"] for weight in weights} for name in METHODS
    )

    figure, (left, right) = subplots(1, 2, size=(8.8, 3.0))
    for name, series in zip(METHODS, (interleaved, fused), strict=True):
        found = list(series.values())
        left.errorbar(
            weights, [r.lap for r in found], [r.laps.std() for r in found], marker="o", label=name
        )
        right.plot(weights, [100 * row.rate for row in found], marker="o")
        bounds = 100 * np.array([interval(row.violating, row.episodes) for row in found])
        right.fill_between(weights, *bounds.T, alpha=0.15)
    left.set(xscale="log", xlabel="λ", ylabel="Lap time (s)")
    right.set(xscale="log", xlabel="λ", ylabel="Violating episodes (%)", ylim=(0, None))
    left.legend()
    study.page.heading("Results").table(
        ["Method", "Violating (95% interval)", "By seed", "Lap (s)", "Imitation loss"],
        [
            [name, row.safety, row.by_seed, row.pace, f"{row.loss:.2g}"]
            for name, row in rows.items()
        ],
    )
    study.figure(figure, "Bars are the SD over seeds, and bands 95% intervals.", "racing-weight")

    yield Claim(
        "Fused training slows as λ grows from 0.1 to 10",
        "5.136 s to 5.209 s",
        f"{fused[0.1].pace} s to {fused[10].pace} s",
        fused[10].lap > fused[0.1].lap,
    )
    yield Claim(
        "Fused training gets no safer as λ grows from 0.1 to 10",
        "5.8% to 20.7%",
        f"{fused[0.1].safety} to {fused[10].safety}",
        not fused[10].safer_than(fused[0.1]),
    )
    laps = np.array([row.lap for row in interleaved.values()])
    yield Claim(
        "Interleaving keeps its lap time at every λ (our test: within 0.5%)",
        "5.137 s to 5.151 s",
        f"{laps.min():.3f} s to {laps.max():.3f} s",
        laps.max() <= 1.005 * laps.min(),
    )
    strong = [row for weight, row in interleaved.items() if weight >= 10]
    yield Claim(
        "Interleaving hardly violates at λ of 10 and above (our test: at most 2%)",
        "1.0% at λ = 10",
        "; ".join(row.safety for row in strong),
        all(row.rate <= 0.02 for row in strong),
    )
    best = min(fused.values(), key=lambda row: row.rate)
    yield Claim(
        "Interleaving at λ = 10 is safer than fused training at its best weight",
        "1.0% against 5.8%",
        f"{interleaved[10].safety} against {best.safety}",
        interleaved[10].safer_than(best),
    )
