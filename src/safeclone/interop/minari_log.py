"""Episodes of a local Minari data set. Nothing is downloaded, and no environment is made."""

import json
from pathlib import Path
from typing import Any

from safeclone.errors import InputError
from safeclone.interop.extras import require

_PREFIX = "minari:"


def is_minari(source: Any) -> bool:
    """Whether `source` is a data set, its folder, or its ID after `minari:`."""
    if isinstance(source, str | Path):
        return str(source).startswith(_PREFIX) or Path(source).is_dir()
    return hasattr(source, "iterate_episodes")


def minari_episodes(source: Any) -> list[tuple[Any, Any]]:
    """The T + 1 observations and T actions of each episode."""
    try:
        data_set = _open(str(source)) if isinstance(source, str | Path) else source
        return [(episode.observations, episode.actions) for episode in data_set.iterate_episodes()]
    except InputError:
        raise
    except Exception as error:  # Minari checks its files with assertions and plain look-ups.
        raise InputError(f"Cannot read the Minari data set {source}: {error!r}") from error


def _open(source: str) -> Any:
    folder = Path(source)
    if source.startswith(_PREFIX):
        folder = Path(require("minari").storage.get_dataset_path(source.removeprefix(_PREFIX)))
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").is_file():
        raise InputError(f"There is no Minari data set in {folder}: it has no data/metadata.json.")
    metadata = json.loads((data / "metadata.json").read_bytes())
    # Without these two, Minari imports and runs the environment that the file names.
    if not all(metadata.get(space) for space in ("observation_space", "action_space")):
        raise InputError(
            f"{data / 'metadata.json'} does not state its observation_space and action_space, so "
            "reading it would run its environment's code. If you trust it, open it with "
            "minari.load_dataset and pass the result."
        )
    return require("minari").MinariDataset(data)
