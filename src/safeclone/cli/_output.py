"""Tables and summaries for the terminal. Every cell is plain text, never markup."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len

from safeclone.evaluation import Evaluation
from safeclone.runs.folder import ONNX, POLICY, REPORT

if TYPE_CHECKING:
    from safeclone.runs.publishing import Result


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. Nothing is wrapped or cut, so a path can be copied and a line searched."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def evaluation_rows(evaluation: Evaluation) -> list[tuple[str, object]]:
    """The violating episodes with their bound, the metrics, and any warning."""
    return [
        (evaluation.bank, evaluation),
        *((name.replace("_", " "), value) for name, value in evaluation.measures.items()),
        *(("warning", warning) for warning in evaluation.warnings),
    ]


def print_result(result: "Result", folder: Path) -> None:
    """The short summary that ends a run."""
    summary = result.summary
    print_rows(
        [
            *evaluation_rows(result.safety),
            *((name, bank) for name, bank in result.evidence.banks.items() if name != "nominal"),
            *([("stopped", summary["stopped"])] if "stopped" in summary else []),
            *(("note", note) for note in summary.get("notes", ())),
            ("policy", f"{folder / POLICY} and {ONNX}"),
            ("report", folder / REPORT),
        ]
    )


def _printable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(cell))
