"""Print every benchmark as Markdown: `python benchmarks/run.py [NAME ...]`."""

import importlib
import os
import subprocess
import sys

ONE_CORE = ("learning", "safe_sets", "projections", "scpo", "export")
EVERY_CORE = ("commands", "evaluation", "data")


def measure(name: str) -> None:
    if name in ONE_CORE and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    # It is imported only now, so that its libraries count the cores that it may use.
    module = importlib.import_module(name)
    where = "One core" if name in ONE_CORE else "All cores"
    print(f"\n## {name.replace('_', ' ').capitalize()}\n\n{module.__doc__.strip()} {where}.\n")
    print("| Measure | safeclone | Peer |\n|---|---|---|")
    for row in module.rows():
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or [*EVERY_CORE, *ONE_CORE]
    if unknown := set(names) - {*EVERY_CORE, *ONE_CORE}:
        sys.exit(f"Unknown benchmark {min(unknown)}. Choose from {EVERY_CORE + ONE_CORE}.")
    if len(names) == 1:
        measure(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True)
