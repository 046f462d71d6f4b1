"""Prepare, train, evaluate, explain, predict and export, on simulated files."""

from collections.abc import Callable
from pathlib import Path

import mtlcc_keras
from mtlcc_keras.core.outputs import check_replaceable, stage_output
from mtlcc_keras.core.paths import require_local_path
from mtlcc_keras.datasets.summary import summarize_dataset
from tfds_builders.demo.simulation import simulate_season
from tfds_builders.scenes.builder import prepare_scenes

_MARKER_FILE = "SIMULATED.txt"
_EPOCHS = 40
_EXPLAINED_TILE_COUNT = 6


def run_demo(out: Path | str = "demo", say: Callable[[object], None] = print) -> mtlcc_keras.Metrics:
    """Run the full pipeline on a simulated season. A repeated call reuses the simulated files and the trained run.

    Args:
        out: The output directory.
        say: The callback that receives each progress message and summary.

    Returns:
        The metrics on the test split.

    Example:
        ```python
        print(tfds_builders.run_demo("demo").kappa)
        ```
    """
    out = require_local_path(out, "`out`")
    check_replaceable(out, overwrite=True, marker=_MARKER_FILE)
    scenes, fields, dataset = out / "scenes", out / "fields.gpkg", out / "dataset"
    say(f"Simulating a season in {out}. Its crops, fields and clouds are synthetic.")
    if not (out / _MARKER_FILE).exists():
        with stage_output(out, overwrite=False, marker=_MARKER_FILE) as staging_directory:
            simulate_season(staging_directory)
            (staging_directory / _MARKER_FILE).write_text(
                "This directory contains only simulated data from `mtlcc demo`.\n"
            )

    say(f"\n$ mtlcc prepare scenes {scenes} --labels {fields} --label-field crop_id --out {dataset}")
    say(summarize_dataset(prepare_scenes(scenes, fields, dataset, label_field="crop_id", overwrite=True)))

    say(f"\n$ mtlcc train {dataset} --epochs {_EPOCHS} --out {out / 'run'}")
    say(run := mtlcc_keras.train(dataset, out / "run", settings={"epochs": _EPOCHS}))

    say(f"\n$ mtlcc evaluate {run.folder} {dataset} --out {out / 'evaluation'}")
    say(metrics := mtlcc_keras.evaluate(run, dataset, out / "evaluation", overwrite=True))

    explanation = out / "explanation"
    say(
        f"\n$ mtlcc explain {run.folder} {dataset} --sample {_EXPLAINED_TILE_COUNT} --embedding pca --out {explanation}"
    )
    say(mtlcc_keras.explain(run, dataset, explanation, sample=_EXPLAINED_TILE_COUNT, embeddings="pca", overwrite=True))

    say(f"\n$ mtlcc predict {run.folder} {scenes} --out {out / 'map.tif'}")
    say(mtlcc_keras.predict(run, scenes, out / "map.tif", overwrite=True))

    say(f"\n$ mtlcc export {run.folder} --out {out / 'serving'}")
    say(f"SavedModel: {mtlcc_keras.export(run, out / 'serving')}")
    say(f"\nThe simulated map is {out / 'map.png'}, and the report is {out / 'evaluation/report.html'}.")
    say(f"{explanation / 'explanation.html'} shows how the model handles clouds.")
    return metrics
