import os
import subprocess
import sys

import jax
import pytest

from safeclone.runs.cache import enable_compile_cache, prune


def test_the_cache_is_off_on_import_and_works_after_an_earlier_compilation(tmp_path):
    script = (
        "import jax, safeclone.runs.cache as cache\n"
        "assert jax.config.jax_compilation_cache_dir is None\n"
        "jax.jit(lambda x: x + 1)(1.0)\n"
        "cache.MIN_COMPILE_SECONDS = 0\n"
        "cache.enable_compile_cache()\n"
        "jax.jit(lambda x: x * 3)(1.0)\n"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    subprocess.run(
        [sys.executable, "-c", script], env=env | {"SAFECLONE_CACHE": tmp_path}, check=True
    )
    assert len(list(tmp_path.glob("*/jit__lambda*"))) == 1


@pytest.mark.parametrize(("own", "chosen"), [("mine", "ours"), (None, "off"), (None, "file")])
def test_a_users_choice_stands_and_an_unusable_folder_is_no_error(
    tmp_path, monkeypatch, own, chosen
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFECLONE_CACHE", chosen)
    (tmp_path / "file").touch()
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", own)
    try:
        enable_compile_cache()
        assert jax.config.jax_compilation_cache_dir == own
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
    assert os.listdir() == ["file"]


def test_pruning_keeps_the_newest_whole_entries_that_fit(tmp_path):
    for used, (name, size) in enumerate({"old": 10, "used": 10, "empty": 0, "new": 10}.items()):
        (tmp_path / name).write_bytes(bytes(size))
        os.utime(tmp_path / name, (used, 0))
    prune(tmp_path, 25)
    assert sorted(os.listdir(tmp_path)) == ["new", "used"]
