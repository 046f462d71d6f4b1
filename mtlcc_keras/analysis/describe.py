"""Summarizing the dataset, run or scenes at a path."""

import urllib.parse
from pathlib import Path, PurePosixPath

from mtlcc_keras.core.paths import as_path, is_remote
from mtlcc_keras.datasets.metadata import METADATA_FILE, read_metadata
from mtlcc_keras.datasets.summary import summarize_dataset
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import open_scenes, summarise_scenes
from mtlcc_keras.runs.files import RUN_FILE


def may_be_dataset_or_run(path: Path | str) -> bool:
    """Return False for STAC sources: HTTP URLs, and JSON files in object storage."""
    if not is_remote(path):
        return True
    url = urllib.parse.urlsplit(str(path))
    return url.scheme not in ("http", "https") and PurePosixPath(url.path).suffix not in (".json", ".geojson")


def is_run(path: Path | str) -> bool:
    return _contains_files(path, RUN_FILE)


def describe(path: Path | str, selection: SceneSelection | None = None) -> str:
    """Return a summary of the dataset, run or scenes at `path`. `selection` applies only to scenes.

    Args:
        path: A dataset, a run, or scenes in any layout.
        selection: The scenes, area and bands to describe.

    Returns:
        The text that `mtlcc info` prints.

    Raises:
        InputError: If `path` holds none of the three.

    Example:
        ```python
        print(mtlcc_keras.describe("dataset"))
        ```
    """
    if is_run(path):
        from mtlcc_keras.runs.info import read_info  # Only runs need Keras.
        from mtlcc_keras.runs.summary import summarize_run

        return summarize_run(as_path(path), read_info(as_path(path)))
    if _contains_files(path, METADATA_FILE, "dataset_info.json"):
        return summarize_dataset(read_metadata(as_path(path)))
    return summarise_scenes(open_scenes(path, selection or SceneSelection()))


def _contains_files(path: Path | str, *file_names: str) -> bool:
    return may_be_dataset_or_run(path) and all((as_path(path) / name).is_file() for name in file_names)
