"""Every Python block of the manual runs, and every link in it leads somewhere."""

import re
import runpy
from pathlib import Path

import jax
import pytest

import safeclone as sc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("ignore::UserWarning:do_mpc")
@pytest.mark.filterwarnings(r"ignore:\s*casadi:FutureWarning")  # Raised inside do-mpc.
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(code(page), "utf-8")
    with jax.numpy_rank_promotion("allow"):
        assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_setting_and_page_is_documented():
    training, readme = (
        (ROOT / name).read_text("utf-8") for name in ("docs/training.md", "README.md")
    )
    assert [name for name in sc.Settings.model_fields if f"`{name}`" not in training] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
