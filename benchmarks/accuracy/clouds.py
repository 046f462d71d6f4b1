"""The cloud test of `mtlcc explain` for a ConvGRU and a Transformer on real data.

    python -m benchmarks.accuracy.clouds DATA WORK

DATA contains `flanders/` and `tables/`. Finished runs in WORK are reused. The test uses all splits, so the accuracies
that it prints include training examples and are not test scores.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import mtlcc_keras
import tfds_builders
from benchmarks.accuracy.real_tables import prepare_folds
from mtlcc_keras.analysis.clouds import CloudRule
from mtlcc_keras.analysis.context import ExplanationContext
from mtlcc_keras.analysis.examples import Sample, open_dataset_reader, read_parsed_examples
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.seasons import decode_date
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.imagery.grid import WGS84, Grid, apply_transform, reproject_points

PIXEL_STRIDE = 2
"""Every second row and column of the tiles becomes a series for the Transformer."""


def make_pixel_table(tile_dataset: Path, grid: Grid) -> pd.DataFrame:
    """Return the labeled pixels as a long-format table, with their coordinates and the split of their tile."""
    metadata, frames = read_metadata(tile_dataset), []
    reader = open_dataset_reader(tile_dataset, metadata)
    for split in metadata.splits:
        sample = Sample.from_records(reader, list(read_parsed_examples(reader, split, None)))
        is_included = ~np.isnan(sample.reflectance).all(axis=-1) & (sample.label != UNLABELED)[:, None]
        tile, date, row, column = np.nonzero(is_included[:, :, ::PIXEL_STRIDE, ::PIXEL_STRIDE])
        row, column = row * PIXEL_STRIDE, column * PIXEL_STRIDE
        left, top = apply_transform(~grid.transform, sample.georeference[tile, 0], sample.georeference[tile, 3])
        lon, lat = reproject_points(
            grid.crs, WGS84, *apply_transform(grid.transform, left + column + 0.5, top + row + 0.5)
        )
        frame = pd.DataFrame(sample.reflectance[tile, date, row, column], columns=metadata.bands)
        frames.append(
            frame.assign(
                id=[f"{name}/{y}/{x}" for name, y, x in zip(sample.id[tile], row, column, strict=True)],
                date=[decode_date(number) for number in sample.dates[tile, date]],
                label=np.array([crop.id for crop in metadata.classes])[sample.label[tile, row, column]],
                split=split,
                lon=lon,
                lat=lat,
            )
        )
    return pd.concat(frames)


def report_cloud_test(name: str, dataset: Path, clouds: Path | None) -> ExplanationContext:
    """Train the default model, and print the cloud test on all splits."""
    run = mtlcc_keras.train(dataset, dataset.with_name("run"))
    context = ExplanationContext(Evaluator(run, dataset, "all", None, None, any_level=False), None, None, (), clouds)
    cloud_test = context.run_cloud_test()
    print(f"\n{name}, {run.info.recipe.model}, {len(context.sample)} {run.info.kind}\n{cloud_test}", flush=True)
    if head_ratios := [share.ratio for share in cloud_test.shares if share.head] if cloud_test else []:
        print(f"Ratios of the {len(head_ratios)} heads: {min(head_ratios):.2f} to {max(head_ratios):.2f}")
    return context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    patch_directory, work = arguments.data / "flanders/patch_2019", arguments.work
    tile_dataset, pixel_dataset = work / "flanders-tiles/dataset", work / "flanders-pixels/dataset"
    tfds_builders.prepare_scenes(patch_directory / "images", patch_directory / "labels.tif", tile_dataset)
    context = report_cloud_test("Flanders", tile_dataset, patch_directory / "images")

    rule, sample = CloudRule(), context.sample
    rule_labels = rule.classify_values(sample.reflectance[..., context.evaluator.run.info.bands.index(rule.band)])
    true_positive_rate, false_positive_rate = (np.nanmean(rule_labels[sample.cloudy == label]) for label in (1, 0))
    print(
        f"The rule {rule} flags {true_positive_rate:.1%} of the cloudy "
        f"and {false_positive_rate:.1%} of the clear observations"
    )

    if not pixel_dataset.exists():
        pixel_dataset.parent.mkdir(parents=True, exist_ok=True)
        table = make_pixel_table(tile_dataset, mtlcc_keras.open_scenes(patch_directory / "images").grid)
        table.to_csv(pixel_dataset.with_name("table.csv"), index=False)
        tfds_builders.prepare_table(pixel_dataset.with_name("table.csv"), pixel_dataset)
    report_cloud_test("Flanders", pixel_dataset, patch_directory / "images")
    report_cloud_test("Bavaria", prepare_folds(arguments.data / "tables", "bavaria", work)[0], None)


if __name__ == "__main__":
    main()
