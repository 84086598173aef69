"""The experiments that train policies, at a size that only shows that every part runs."""

import html
import json

import pytest

from safeclone.experiments import reproduce


@pytest.mark.parametrize(
    ("name", "table", "rows"),
    [("sparse-lqr", "runs", 3), ("racing-ablation", "rows", 12), ("racing-weight", "rows", 4)],
)
def test_every_row_and_claim_is_reported(tmp_path, name, table, rows):
    claims = reproduce(name, tmp_path, quick=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["results"][table]) == rows
    page = html.unescape((tmp_path / "report.html").read_text())
    assert len(claims) >= 4
    assert all(claim.claim in page for claim in claims)
    assert list(tmp_path.glob("*.png"))
