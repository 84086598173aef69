import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone.errors import InputError
from safeclone.signals import Signal
from safeclone.tables import read_columns, read_table

COLUMNS = [Signal("vx", "m/s"), Signal("e_y", "m")]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "vx,e_y\n1.5,-2\n3,0.25",
        "\ufeffvx,e_y\r\n1.5,-2\r\n3,0.25\r\n",
        "vx,e_y\r1.5,-2\r3,0.25\r",
        "E Y;note;VX\n-2;a, b;1,5\n0,25;;3\n",
        "vx\te_y\n1,5\t−2\n3\t2,5e-1\n",
        "  vx [m/s]   e_y (m)\n  1.5   -2\n  3  .25\n",
        "vx_mps|e_y_m\n+1.5|-2\n3|0.25\n",
        "# vx, e_y\n1.5, -2\n# lap 2\n\n,,\n3, 0.25\n",
        "# vx,e_y\n1.5 -2\n3 0.25\n",
        "sep=;\nRun 7;;\n2024-03-01;;\nvx;e_y;\n1.5;-2;\n3;0.25;\n",
        "# holds vx and e_y\ne_y,vx\n-2,1.5\n0.25,3\n",
        "vx,e_y\nm/s,[metres]\n1.5,-2\n3,0.25\n",
        '"vx","note","e_y"\n"1,5","two\nlines, ""quoted""","-2"\n"3","","0,25"\n',
        'vx,note,e_y\n1.5,5" wheel,-2\n3,6" wheel,0.25\n',
        "e_y,# vx\n-2,1.5\n0.25,3\n",
        "vx;e_y\n1,5;-2\n3;0.25\n",
        "vx,e_y\n# vx and e_y are in SI units\n1.5,-2\n3,0.25\n",
        "lap,vx,e_y\nout,1.5,-2\nlap,vx,e_y\nin,3,0.25\n",
        ",vx,e_y\n0,1.5,-2\n,vx,e_y\n1,3,0.25\n",
    ],
)
def test_tables_as_people_save_them(saved, text):
    assert read_table(saved(text), COLUMNS).tolist() == [[1.5, -2], [3, 0.25]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("vx,e_y\n", "line 1: there are no rows"),
        ("1,2\n3,4\n", "no header.*vx, e_y"),
        ("title\nvx,ez\n1,2\n", "line 2: no column for e_y"),
        ("vx,e_y,VX\n1,2,3\n", "could each be vx"),
        ("vx (km/h),e_y\n1,2\n", "labelled 'km/h', but must be in m/s"),
        ("vx,e_y\nm/s,mm\n1,2\n", "line 2: e_y is labelled 'mm'"),
        ("vx,e_y\n1,2\n\n1,5,2,5\n", "line 4: .*2 cells, but this row has 4.*Decimal commas"),
        ("vx,e_y,t\n1,2,3\n1,2\n", "line 3: .*3 cells, but this row has 2"),
        ("vx,e_y\n1,2\n3,4 m\n", "line 3: e_y is '4 m', which is not a number"),
        ("vx,e_y\n1,2\n3,\n", "line 3: e_y is '', but a finite"),
        ("vx,e_y\nnan,nan\n1,2\n", "line 2: .* but a finite"),
        ("vx,e_y\n1,2\n#DIV/0!,4\n", "line 3: vx is '#DIV/0!'"),
        ("vx,e_y\n1,2\n#N/A,\n", "line 3: "),
        ("vx;e_y\n1,5;2,5\n1.234;2\n", "line 3: .*both commas and points"),
        ('vx,e_y\n"1,234",2\n', "line 2: .*decimals or thousands"),
        ('vx,e_y\n1,2\n"3,4\n5,6\n', "line 3: the quotes"),
        ("t,vx,e_y\n0,1,2\n1,1,2\nTotal,2,4\n", "line 4: this row sums up"),
        ("lap,vx,e_y\nout,1,2\nlap,e_y,vx\nin,3,4\n", "line 3: .*not a number"),
        ("1,2\nvx,e_y\n3,4\n", "line 1: a row of data above"),
        (b"vx,e_y\n1,2\n\xb0,3\n", "line 3: this is not UTF-8"),
        (b"\0" * 300_000, "no header"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_doubtful_tables_are_refused_with_file_line_and_cause(saved, content, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        read_table(saved(content), COLUMNS)


def test_missing_and_oversized_files_are_refused(tmp_path, saved, monkeypatch):
    with pytest.raises(InputError, match="Cannot read"):
        read_table(tmp_path / "none.csv", COLUMNS)
    with pytest.raises(InputError, match="not a file"):
        read_table(tmp_path, COLUMNS)
    monkeypatch.setattr("safeclone.tables.reader.MAX_BYTES", 5)
    with pytest.raises(InputError, match="limit"):
        read_table(saved("vx,e_y\n1,2\n"), COLUMNS)


def test_aliases_optional_columns_gaps_and_line_numbers(saved):
    path = saved("speed,t\n1,n/a\n\n2,5\n")
    table = read_columns(path, ["vx"], optional=["t", "u"], aliases={"vx": ["speed"]}, finite=False)
    assert list(table.columns) == ["vx", "t"]
    np.testing.assert_array_equal(table.columns["t"], [np.nan, 5])
    assert table.lines.tolist() == [2, 4]


def test_similar_names_stay_apart(saved):
    path = saved("x[1],x',x[0],ab,a_b,x\n1,2,3,4,5,6\n")
    assert read_table(path, ["x", "x'", "x[0]", "x_1", "a_b", "ab"]).tolist() == [
        [6, 2, 3, 1, 5, 4]
    ]


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), (" ", ".")]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", '"']),
)
def test_numbers_survive_exactly(tmp_path_factory, rows, marks, end, quote):
    cells = [("vx", "e_y"), *([repr(v).replace(".", marks[1]) for v in row] for row in rows)]
    path = tmp_path_factory.mktemp("table") / "t.csv"
    lines = (marks[0].join(quote + cell + quote for cell in row) for row in cells)
    path.write_bytes(end.join(lines).encode())
    np.testing.assert_array_equal(read_table(path, COLUMNS), rows)
