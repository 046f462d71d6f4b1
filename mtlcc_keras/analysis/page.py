"""Writing the HTML page of an explanation, with its figures, arrays and tables."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtlcc_keras.analysis import embeddings, sample_figures, series_figures, tile_figures
from mtlcc_keras.analysis.cloud_sensitivity import ADDED_DATE_FRACTION
from mtlcc_keras.analysis.context import ExplanationContext
from mtlcc_keras.analysis.example_attributions import ExampleAttributions, slugify_title
from mtlcc_keras.analysis.figure_writer import FigureWriter, number_class_names, truncate_text
from mtlcc_keras.analysis.result import PAGE_FILE, RESULT_FILE, CloudTest, Explanation
from mtlcc_keras.analysis.sample_attributions import SeasonalGradient
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.reporting.figures import encode_array_png, use_plot_style
from mtlcc_keras.reporting.pages import write_page
from mtlcc_keras.reporting.tables import write_csv


class ExplanationWriter:
    """The `add_*` methods write one section's files to `output_directory`. `write_result` then renders the page."""

    def __init__(self, context: ExplanationContext, output_directory: Path) -> None:
        self._context, self._output_directory = context, output_directory
        self._info, self._classes = context.evaluator.run.info, context.evaluator.classes
        self._writer = FigureWriter(output_directory, context.evaluator.simulated)
        self._template_values: dict[str, Any] = {
            "example_sections": [],
            "seasonal_figure": None,
            "shares_figure": None,
            "feature_figures": {},
            "point_count": 0,
        }

    @use_plot_style()
    def add_example(
        self,
        example: ExampleAttributions,
        other_runs: Mapping[str, ExampleAttributions],
        cells: Sequence[int],
        include_matrices: bool,
    ) -> None:
        """`cells` are the indices to plot for a tile's recurrent layers. If empty, default cells are selected."""
        writer, bands, band_spread = self._writer, self._info.bands, self._context.band_spread
        name, title = f"example{len(self._template_values['example_sections']) + 1}", self._format_title(example)
        arrays = {"bands": np.array(bands), "band_spread": band_spread, **dict(example.list_arrays())}
        section: dict[str, Any] = {"example": example, "maps": None, "received": None, "matrices": {}, "cells": []}
        section["series"] = writer.write_figure(name, series_figures.plot_gradient(example, bands, band_spread, title))
        if example.received or any(other.received for other in other_runs.values()):
            figure = series_figures.plot_received_attention(example, bands, other_runs, title)
            section["received"] = writer.write_figure(f"{name}_attention", figure)
        for number, other in enumerate(other_runs.values(), 1):
            arrays[f"beside{number}_dates"] = other.dates
            for layer, weights in other.received.items():
                arrays[f"beside{number}_received_{slugify_title(layer)}"] = weights
        for layer in example.matrices if include_matrices else ():
            figure = series_figures.plot_attention_matrices(example, layer, self._format_name(example))
            section["matrices"][layer] = writer.write_figure(f"{name}_matrices_{slugify_title(layer)}", figure)
        if example.is_tile:
            section |= self._render_class_maps(example)
            figure = tile_figures.plot_attribution_maps(example, bands, band_spread, title)
            section["maps"] = writer.write_figure(f"{name}_maps", figure)
        for layer, signals in example.cells.items():
            arrays |= {f"{layer}_{signal}": example.average_pixels(values) for signal, values in signals.items()}
            if not example.is_tile:
                continue
            for cell in cells or example.select_default_cells(layer, self._context.attributions.cell_correlations):
                file_stem = f"{name}_{layer}_cell{cell}"
                cell_arrays = {signal: values[..., cell] for signal, values in signals.items()}
                writer.write_arrays(file_stem, {"dates": example.dates} | cell_arrays)
                figure = tile_figures.plot_cell(example, bands, layer, cell, title)
                section["cells"].append(writer.write_figure(file_stem, figure))
        writer.write_arrays(name, arrays)
        self._template_values["example_sections"].append(section)

    @use_plot_style()
    def add_seasonal_gradient(self) -> None:
        sample, attributions, info = self._context.sample, self._context.attributions, self._info
        magnitude = attributions.gradient_magnitude
        if magnitude is None or not magnitude.any():
            return
        gradient = SeasonalGradient.from_sample(
            sample, attributions.valid, magnitude, len(self._classes), info.calendar
        )
        figure = sample_figures.plot_seasonal_gradient(gradient, info.bands, self._classes, info.calendar)
        self._template_values["seasonal_figure"] = self._writer.write_figure("season", figure)
        self._writer.write_arrays("season", dataclasses.asdict(gradient))

    @use_plot_style()
    def add_cloud_test(self, cloud_test: CloudTest) -> None:
        tables = {
            "shares": pd.DataFrame([dict(share) for share in cloud_test.shares]).convert_dtypes(),
            "changes": pd.DataFrame([dict(change) for change in cloud_test.changes]),
            "cells": self._context.attributions.cell_correlations,
        }
        for name, table in tables.items():
            if len(table):
                write_csv(table, self._output_directory / f"cloud_{name}.csv")
        if len(cloud_test.shares) > 1:
            figure = sample_figures.plot_cloud_shares(cloud_test.shares)
            self._template_values["shares_figure"] = self._writer.write_figure("clouds", figure)

    @use_plot_style()
    def add_features(self, methods: Sequence[str]) -> None:
        sample, attributions = self._context.sample, self._context.attributions
        is_eligible = attributions.valid.any(axis=1) & (sample.label != UNLABELED)
        flat_indices = embeddings.select_points(sample.label, is_eligible)
        if len(flat_indices) < embeddings.MIN_POINT_COUNT:
            return
        example_indices, *pixel_indices = indices = np.unravel_index(flat_indices, sample.label.shape)
        labels, features = sample.label[indices], {key: value[indices] for key, value in attributions.features.items()}
        stage_arrays = {slugify_title(stage): values for stage, values in features.items()}
        self._writer.write_arrays("features", {"label": labels} | stage_arrays)
        table = {
            "id": sample.id[example_indices],
            "season": sample.season[example_indices],
            **dict(zip(("row", "column"), pixel_indices, strict=False)),
            "class": np.array([crop.name for crop in self._classes])[labels],
        }
        with track_progress("Embedding features", len(methods) * len(features)) as advance:
            for method in methods:
                coordinates = {}
                for stage, values in features.items():
                    coordinates[stage] = embeddings.embed_features(values, method)
                    for axis, column in zip("xy", coordinates[stage].T, strict=True):
                        table[f"{method}_{slugify_title(stage)}_{axis}"] = column
                    advance()
                title = embeddings.METHOD_TITLES[method]
                figure = sample_figures.plot_embeddings(coordinates, labels, self._classes, title)
                png = self._writer.write_figure(f"features_{method}", figure)
                self._template_values["feature_figures"][title] = png
        write_csv(pd.DataFrame(table), self._output_directory / "features.csv")
        self._template_values["point_count"] = len(flat_indices)

    def write_result(self, cloud_test: CloudTest | None, notes: Sequence[str]) -> Explanation:
        """Write `RESULT_FILE` and `PAGE_FILE`."""
        evaluator = self._context.evaluator
        examples = [section["example"] for section in self._template_values["example_sections"]]
        result = Explanation(
            model=self._info.recipe.model,
            kind=self._info.kind,
            split=evaluator.split,
            simulated=evaluator.simulated,
            examples=len(self._context.sample),
            shown=tuple((example.id, example.season) for example in examples),
            clouds=cloud_test,
            notes=tuple(notes),
            figures=tuple(self._writer.figure_names),
        )
        (self._output_directory / RESULT_FILE).write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")
        write_page(
            "analysis/explanation.html",
            self._output_directory / PAGE_FILE,
            result=result,
            evaluator=evaluator,
            class_names=number_class_names(self._classes),
            colors=assign_class_colors(self._classes),
            added_date_fraction=ADDED_DATE_FRACTION,
            max_plotted_dates=tile_figures.MAX_PLOTTED_DATES,
            min_point_count=embeddings.MIN_POINT_COUNT,
            **self._template_values,
        )
        return result

    def _render_class_maps(self, example: ExampleAttributions) -> dict[str, object]:
        colors = np.array(assign_class_colors(self._classes), np.uint8)
        palette = np.vstack([colors, np.full(3, 255, np.uint8)])  # UNLABELED is -1 and indexes the last row.
        class_indices = np.setdiff1d([example.label, example.prediction], UNLABELED)
        return {
            "truth": encode_array_png(palette[example.label]),
            "prediction": encode_array_png(palette[example.prediction]),
            "legend": ([self._classes[index].name for index in class_indices], colors[class_indices].tolist()),
        }

    def _format_name(self, example: ExampleAttributions) -> str:
        kind = "Tile" if example.is_tile else "Parcel"
        return f"{kind} {truncate_text(example.id)}, season {truncate_text(example.season)}"

    def _format_title(self, example: ExampleAttributions) -> str:
        name = self._format_name(example)
        if example.is_tile:
            return name
        true_class, predicted_class = (
            truncate_text(self._classes[int(index)].name) for index in (example.label, example.prediction)
        )
        return f"{name}: {true_class}, predicted as {predicted_class} ({example.probabilities.max():.0%})"
