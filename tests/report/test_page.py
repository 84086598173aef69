from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.browser import inspect

from safeclone.errors import InputError
from safeclone.report.cells import format_value
from safeclone.report.page import Cell, Frame, Page, Scene, Shape, subplots


def structure(text):
    """The tags and attributes of a page that has `text` wherever a string can go."""
    page = Page(text, text).heading(text).text(text, "warn", title=text).code(text).bullets([text])
    page.cards({text: Cell(text, detail=text)}).table([text], [[Cell(text, detail=text)]], text)
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [*dict(attributes)]))
    parser.feed(page.html())
    return tags


@given(
    st.lists(st.sampled_from(["<b>", "</td>", "<!--", '"', "'", "&", "{{1}}", "x=1"]), min_size=1)
)
def test_no_text_changes_the_structure(pieces):
    assert structure("".join(pieces)) == structure("plain")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "–"),
        (np.nan, "–"),
        (np.True_, "yes"),
        (12000, "12,000"),
        (np.float32(0.1), "0.1"),
        (123456.7, "123,457"),
        (np.array([1.5, 2]), "1.5, 2"),
        ({"a": 1}, "a: 1"),
    ],
)
def test_values_as_text(value, text):
    assert format_value(value) == text


def chart():
    figure, axes = subplots()
    axes.set(xlim=(0, 10), ylim=(0, 10))
    return figure, axes


def test_a_page_repeats_byte_for_byte_and_saves_named_figures(tmp_path):
    paths = [
        Page("t").figure(chart()[0], name="chart").write(tmp_path / folder / "page.html")
        for folder in "ab"
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert (tmp_path / "a" / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_bad_parts_are_refused():
    figure, axes = chart()
    with pytest.raises(InputError, match="plain file name"):
        Page("t").figure(figure, name="../chart")
    with pytest.raises(InputError, match="at least one frame"):
        Page("t").stepper(Scene(axes, []))
    with pytest.raises(InputError, match="one choice for each"):
        Page("t").stepper({"a": Scene(axes, [Frame()])}, selectors=["x", "y"])


def test_shapes_land_on_their_coordinates_and_menus_choose_scenes(tmp_path):
    _, axes = chart()

    def scene(name):
        shapes = [Shape("points", [2.5, 7.5], label="point"), Shape("line", [[0, 0], [np.nan, 1]])]
        return Scene(axes, [Frame(shapes, {"scene": name})])

    scenes = {key: scene("".join(key)) for key in (("a", "1"), ("a", "2"), ("b", "2"))}
    page = Page("t").stepper(scenes, selectors=["letter", "digit"]).write(tmp_path / "page.html")
    seen = inspect(
        page,
        """
        const box = one(".stage > svg > svg").viewBox.baseVal, dot = one(".stage path").getBBox();
        one("select").value = "b";
        one("select").dispatchEvent(new Event("change"));
        return {
          at: [(dot.x - box.x) / box.width, 1 - (dot.y - box.y) / box.height],
          menus: all("select").map((menu) => menu.value),
          readout: one(".readout dd").textContent, legend: one(".legend").textContent,
        };
        """,
    )
    assert seen.pop("at") == pytest.approx([0.25, 0.75], abs=1e-3)
    assert seen == {"menus": ["b", "2"], "readout": "b2", "legend": "point"}
