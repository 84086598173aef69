"""`safeclone reproduce`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

NAMES = (
    "ellipse, nine-states, planning, sparse-lqr, racing-ablation, racing-weight, scpo-toy, "
    "scpo-regression or scpo-control."
)


def reproduce(
    name: Annotated[str, typer.Argument(help=NAMES)],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the results go. A stopped run resumes there.")
    ],
    quick: Annotated[
        bool, typer.Option("--quick", help="A small version, too short to judge a paper by.")
    ] = False,
) -> None:
    """Run one of the papers' experiments, and say which of its claims held."""
    import logging

    from safeclone import experiments
    from safeclone.runs.cache import enable_compile_cache

    enable_compile_cache()
    log, progress = logging.getLogger(experiments.__name__), logging.StreamHandler()
    level = log.level
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    try:
        claims = experiments.reproduce(name, out, quick=quick)
    except KeyboardInterrupt:
        print("Interrupted. To go on, repeat the command.", file=sys.stderr)
        raise
    finally:
        log.removeHandler(progress)
        log.setLevel(level)

    for claim in claims:
        print(f"{'held' if claim.held else 'NOT held':<10}{claim.claim}")
        print(f"{'':<10}paper: {claim.paper}\n{'':<10}ours:  {claim.ours}")
    print(f"{'report':<10}{out / 'report.html'}")
