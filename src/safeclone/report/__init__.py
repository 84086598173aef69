"""Self-contained HTML pages: the safety report, and comparisons of runs."""

from safeclone.report.comparison import comparison_text, differences, write_comparison
from safeclone.report.safety import write_report

__all__ = ["comparison_text", "differences", "write_comparison", "write_report"]
