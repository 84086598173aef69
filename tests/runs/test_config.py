import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone.errors import InputError
from safeclone.runs.config import Config, parse_values
from safeclone.training import METHODS, Settings

TEXT = '# réglages\n\nseed = 3\nmethod = "fused"\n\n[task.car]\nmass = 2.5\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    expected = Config(Settings(seed=3, method="fused"), {"car": {"mass": 2.5}})
    assert Config.read(tmp_path / "a.toml") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"learning_rte = 0.1", "Did you mean 'learning_rate'"),
        (b"[tsak]\nmass = 1", "Did you mean 'task'"),
        (b"task = 3", "must be a table"),
        (b"seed = 1\nlearning_rate = 0,1", "line 2"),
        (b"seed = 1\n# r\xe9glages", "line 2"),
        (b"learning_rate = nan", "learning_rate = nan"),
        (b"hidden = [8, 0]", "hidden.1 = 0"),
        (b"epochs = 7", "epochs must divide"),
        (b"a = " + b"[" * 10_000, "not valid TOML"),
        (b"#" * (2**20 + 1), "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, cause):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.toml.*{cause}"):
        Config.read(tmp_path / "a.toml")


@given(
    st.builds(
        Settings,
        method=st.sampled_from(METHODS),
        recipe=st.sampled_from(["default", "paper"]),
        learning_rate=st.floats(1e-9, 1),
    ),
    st.dictionaries(st.sampled_from("abc"), st.text() | st.integers() | st.floats(allow_nan=False)),
)
def test_what_is_written_reads_back(tmp_path_factory, settings, options):
    path = tmp_path_factory.getbasetemp() / "written.toml"
    path.write_bytes(Config(settings, options).to_toml())
    assert Config.read(path) == Config(settings, options)


def test_a_change_keeps_what_was_given_and_lets_the_recipe_set_the_rest():
    for base in (Config.of({"rounds": 5}), Config(Settings(rounds=5))):
        paper = base.changed({"recipe": "paper"})
        assert paper.settings == Settings(recipe="paper", rounds=5)
        assert paper.changed({"recipe": "default"}) == base
    changed = Config.of({"task": {"car": {"mass": 1, "grip": 2}}}).changed({"task.car.mass": 3})
    assert changed.options == {"car": {"mass": 3, "grip": 2}}
    with pytest.raises(InputError, match="car is 'small', and not a table"):
        Config.of({"task": {"car": "small"}}).changed({"task.car.mass": 3})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2.5,1e-3", [1, 2.5, 0.001]),
        ("cloning,primal-dual", ["cloning", "primal-dual"]),
        ("[8,8],[16]", [[8, 8], [16]]),
        ('"a,b",true', ["a,b", True]),
    ],
)
def test_lists_on_the_command_line(text, values):
    assert parse_values(text) == values
