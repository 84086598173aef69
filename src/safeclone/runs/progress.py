"""Watching a training run: a progress bar, lines for a log file, or TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import rich.console
import rich.progress

from safeclone.errors import InputError


class Progress(NamedTuple):
    """Where a run stands.

    Attributes:
        stage: `checking`, `training` or `evaluating`.
        round, rounds: rounds done, and the most that there will be.
        latest: the last round's entry in the history; empty before the first.
    """

    stage: str
    round: int
    rounds: int
    latest: Mapping[str, Any]

    def __str__(self) -> str:
        if self.stage != "training" or not self.latest:
            return self.stage
        row = self.latest
        return (
            f"round {self.round}: loss {row['loss']:.3g}, {row['validation_violating']:,} of "
            f"{row['validation_episodes']:,} validation episodes violate"
        )


Watcher = Callable[[Progress], object]


@contextmanager
def display(show: bool | Watcher | None) -> Iterator[Watcher]:
    """A bar on a terminal. Elsewhere `True` prints a line a round, and `None` nothing."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False)
    if callable(show):
        yield show
    elif show is not False and (console.is_terminal or console.is_jupyter):
        with rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(20),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        ) as bar:
            job = bar.add_task("", total=None)
            # Evaluation counts as one more round.
            yield lambda now: bar.update(
                job, description=str(now), completed=now.round, total=now.rounds + 1
            )
    else:
        yield lambda now: console.print(str(now), soft_wrap=True) if show else None


@contextmanager
def board(folder: Path | None) -> Iterator[Watcher]:
    """Write each number of each round's history to TensorBoard files in `folder`."""
    if folder is None:
        yield lambda _: None
        return
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError("TensorBoard logs need: pip install 'safeclone[tensorboard]'.") from error
    writer = None

    def write(now: Progress) -> None:
        nonlocal writer
        if now.stage != "training":
            return
        if writer is None:  # A resumed run replaces what was logged after its checkpoint.
            writer = SummaryWriter(str(folder), purge_step=now.round)
        for name, value in now.latest.items():
            if name != "round" and isinstance(value, int | float):
                writer.add_scalar(name, value, now.round)
        writer.flush()

    try:
        yield write
    finally:
        if writer is not None:
            writer.close()
