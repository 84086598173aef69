"""Keep compiled programs between runs, so that a second training starts sooner."""

import os
import time
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 2**29
MIN_COMPILE_SECONDS = 0.01


def enable_compile_cache() -> None:
    """Switch on JAX's persistent cache, unless the user has set it up or switched it off.

    `SAFECLONE_CACHE` names another folder to keep it in, or is `off`.
    """
    chosen = os.environ.get("SAFECLONE_CACHE")
    config = jax.config.values
    if (
        chosen == "off"
        or config["jax_compilation_cache_dir"] is not None
        or not config["jax_enable_compilation_cache"]
    ):
        return
    folder = Path(chosen or platformdirs.user_cache_dir("safeclone")).absolute() / "compiled-jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds machine code.
    except OSError:
        return
    if not os.access(folder, os.W_OK):
        return
    prune(folder, MAX_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    threshold = "jax_persistent_cache_min_compile_time_secs"
    if config[threshold] == 1 and threshold.upper() not in os.environ:  # JAX's default.
        jax.config.update(threshold, MIN_COMPILE_SECONDS)
    compilation_cache.reset_cache()


def prune(folder: Path, max_bytes: int) -> None:
    """Delete the entries that were used longest ago, and those that a killed process left empty.

    JAX's own size limit is not used: a process killed between the two files that it writes for an
    entry makes every later write fail.
    """
    with suppress(FileNotFoundError):  # Another process is pruning.
        entries = [(path, path.stat()) for path in folder.iterdir() if path.is_file()]
        total = 0
        for path, stat in sorted(entries, key=lambda e: -max(e[1].st_atime, e[1].st_mtime)):
            total += stat.st_size
            if total > max_bytes or (stat.st_size == 0 and stat.st_mtime < time.time() - 1):
                path.unlink()
