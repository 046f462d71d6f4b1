"""A check for leaks between the splits: with a random class for each field, the test kappa should be near 0.

    python -m benchmarks.accuracy.random_labels DATA WORK [--draws 3]

Each draw of the classes is prepared, trained and scored with default settings. Finished runs in WORK are reused.
"""

import argparse
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import rasterio
import rasterio.features

import mtlcc_keras
import tfds_builders
from benchmarks.accuracy.real_scenes import SETS, score_forest

_CLASS_COUNT = 4


def write_random_labels(source: Path, attribute: str | None, seed: int, out: Path) -> None:
    """Copy polygons or a label raster, with a random class for each polygon or connected region."""
    rng = np.random.default_rng(seed)
    if attribute:
        fields = geopandas.read_file(source)
        fields.assign(**{attribute: rng.integers(1, _CLASS_COUNT + 1, len(fields))})[[attribute, "geometry"]].to_file(
            out
        )
        return
    with rasterio.open(source) as raster:
        labels, profile = raster.read(1, masked=True).filled(0).astype(np.int32), raster.profile
    regions = [(shape, rng.integers(1, _CLASS_COUNT + 1)) for shape, _ in rasterio.features.shapes(labels, labels > 0)]
    with rasterio.open(out, "w", **dict(profile) | {"dtype": "uint8", "nodata": 0}) as raster:
        raster.write(rasterio.features.rasterize(regions, labels.shape, dtype="uint8"), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for seed in range(arguments.draws):
        for name in ("flanders-2019", "slovenia"):
            scenes, labels, attribute = SETS[name]
            work = arguments.work / name / f"draw{seed}"
            label_path, dataset = work / Path(labels).name, work / "dataset"
            if not label_path.exists():
                work.mkdir(parents=True, exist_ok=True)
                write_random_labels(arguments.data / labels, attribute, seed, label_path)
            tfds_builders.prepare_scenes(arguments.data / scenes, label_path, dataset, label_field=attribute)
            run = mtlcc_keras.train(dataset, work / "run", seed=seed)
            kappas = {split: mtlcc_keras.score(run, dataset, split=split).kappa for split in ("train", "test")}
            rows.append(
                {
                    "set": name,
                    **kappas,
                    "forest test": score_forest(arguments.data / scenes, dataset, "forest-raw", seed),
                }
            )
            print(f"draw {seed}", rows[-1], flush=True)
    print(pd.DataFrame(rows).groupby("set").mean().round(3).to_string())


if __name__ == "__main__":
    main()
