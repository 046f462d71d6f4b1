"""Merging the shards of a map."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.paths import require_local_path
from mtlcc_keras.imagery.windows import get_shard_range
from mtlcc_keras.prediction.map_files import stage_map, write_map
from mtlcc_keras.prediction.outcome import Outcome
from mtlcc_keras.prediction.window_store import Layers, MapJob, open_store


def get_shard_path(out: Path, shard_number: int, shard_count: int) -> Path:
    if not 1 <= shard_number <= shard_count:
        raise InputError(f"`shard` must be K/N with K from 1 to N, such as 1/4, got {shard_number}/{shard_count}.")
    return out.with_name(f"{out.name}.{shard_number}-of-{shard_count}.shard")


def merge_shards(out: Path | str, shards: Iterable[Path | str] = (), *, overwrite: bool = False) -> Outcome:
    """Write the same map as an unsharded `predict_map`. The shard files are not deleted.

    Args:
        out: The path of the map, a `.tif`.
        shards: All shards of one job, in any order. Defaults to those that were predicted for `out`.
        overwrite: Whether to replace an existing map.

    Returns:
        The summary of the map.

    Raises:
        InputError: If a shard is missing, unfinished or of another job, or `out` exists.

    Example:
        ```python
        for index in (1, 2):
            mtlcc_keras.predict("run", "scenes", "map.tif", shard=(index, 2))
        mtlcc_keras.merge_shards("map.tif")
        ```
    """
    out = require_local_path(out, "`out`")
    paths = [Path(path) for path in shards] or sorted(out.parent.glob(f"{glob.escape(out.name)}.*-of-*.shard"))
    if not paths:
        raise InputError(
            f"There are no shards of {out}: expected files such as {get_shard_path(out, 1, 4)}. "
            "Specify the shard files, or create them with `mtlcc predict --shard`."
        )
    jobs = {path: _read_finished_job(path) for path in paths}
    first_job = jobs[paths[0]]
    for path, job in jobs.items():
        differences = [name for name, value in job.header if value != getattr(first_job.header, name)]
        if differences := differences + ["number of shards"] * (job.shard[1] != first_job.shard[1]):
            raise InputError(
                f"{path} and {paths[0]} are shards of different jobs. They differ in: {format_list(differences)}.\n"
                "Predict all shards with the same run, scenes and options, and remove those of other jobs."
            )
    paths_by_number = {job.shard[0]: path for path, job in jobs.items()}
    shard_count = first_job.shard[1]
    if missing := [f"{number}/{shard_count}" for number in range(1, shard_count + 1) if number not in paths_by_number]:
        raise InputError(
            f"{out} needs {shard_count} shards, and these are missing: {format_list(missing)}.\n"
            f"Found: {format_list(paths)}\n"
            "Wait for them, or run them again with `mtlcc predict --shard`."
        )
    with stage_map(out, first_job.header.extras, overwrite, inputs=paths) as staging_path:
        windows = _read_shard_windows(paths_by_number[number] for number in sorted(paths_by_number))
        return write_map(first_job.header, windows, staging_path, out)


def _read_finished_job(path: Path) -> MapJob:
    with open_store(path, "ro") as store:
        job = store.read_job()
        if store.read_indices() != set(get_shard_range(job.header.windows, *job.shard)):
            raise InputError(f"{path} is incomplete. Run its `mtlcc predict --shard` command again.")
    return job


def _read_shard_windows(paths: Iterable[Path]) -> Iterator[tuple[Window, Layers]]:
    for path in paths:
        with open_store(path, "ro") as store:
            yield from store
