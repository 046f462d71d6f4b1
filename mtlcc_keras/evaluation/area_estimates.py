"""Areas and accuracies from a sample that is stratified by map class, and their output files.

The estimators are those of Olofsson and others (2014), Good practices for estimating area and assessing accuracy of
land change, Remote Sensing of Environment 148, 42-57.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.stats

from mtlcc_keras.core.classes import CropClass, Label
from mtlcc_keras.core.errors import format_list
from mtlcc_keras.core.records import Record
from mtlcc_keras.reporting.pages import write_page
from mtlcc_keras.reporting.tables import format_text_table, write_csv, write_matrix

_Z_SCORE_95 = scipy.stats.norm.ppf(0.975)
_MAX_PROPORTION_VARIANCE = 0.25
"""The variance that is assumed for a stratum with one point, whose sample variance is undefined."""

AREAS_FILE = "areas.json"
_MIN_RECOMMENDED_POINT_COUNT = 20


class Estimate(Record):
    """A value with its standard error and 95 % confidence interval."""

    value: float
    standard_error: float
    low: float
    high: float


class ClassArea(Record):
    """Estimates for one class. It is the map class of `points` points and the reference label of `reference_points`."""

    id: Label
    name: str
    points: int
    reference_points: int
    mapped_hectares: float
    hectares: Estimate
    users_accuracy: Estimate
    producers_accuracy: Estimate


class StratifiedEstimates(Record):
    """Estimates for the whole map.

    Attributes:
        unsampled_hectares: The area of the map classes without a sample point. Accuracies exclude it. Its true class
            is unknown, so it is added to every class's `high` and to no class's `value`.
        sample_matrix: Points by map class (rows) and reference class (columns), in the order of `classes`.
    """

    mapped_hectares: float
    unsampled_hectares: float
    points: int
    overall_accuracy: Estimate
    classes: tuple[ClassArea, ...]
    sample_matrix: tuple[tuple[int, ...], ...]


@np.errstate(divide="ignore", invalid="ignore")
def compute_stratified_estimates(
    matrix: np.ndarray, mapped_hectares: np.ndarray, classes: Sequence[CropClass]
) -> StratifiedEstimates:
    """Estimate from `matrix`, the point counts by map class and reference class, and each class's mapped area."""
    point_counts = matrix.sum(axis=1)
    sampled_hectares = np.where(point_counts > 0, mapped_hectares, 0.0)
    unsampled_hectares = mapped_hectares[point_counts == 0].sum()
    proportions = matrix / np.maximum(point_counts, 1)[:, None]
    proportion_variances = np.where(
        point_counts[:, None] > 1,
        proportions * (1 - proportions) / (point_counts[:, None] - 1),
        _MAX_PROPORTION_VARIANCE,
    )
    cell_areas, cell_variances = (
        sampled_hectares[:, None] * proportions,
        sampled_hectares[:, None] ** 2 * proportion_variances,
    )
    areas, area_variances = cell_areas.sum(axis=0), cell_variances.sum(axis=0)
    correct_areas, correct_variances = cell_areas.diagonal(), cell_variances.diagonal()
    recalls = correct_areas / areas
    recall_variances = (
        (1 - recalls) ** 2 * correct_variances + recalls**2 * (area_variances - correct_variances)
    ) / areas**2

    def make_class_area(index: int, crop: CropClass) -> ClassArea:
        hectares = _make_estimate(areas[index], area_variances[index], sampled_hectares.sum())
        hectares = hectares.model_copy(update={"high": hectares.high + unsampled_hectares})
        is_unsampled = mapped_hectares[index] > 0 and point_counts[index] == 0
        return ClassArea(
            id=crop.id,
            name=crop.name,
            points=point_counts[index],
            reference_points=matrix[:, index].sum(),
            mapped_hectares=mapped_hectares[index],
            hectares=hectares.model_copy(update={"value": np.nan, "standard_error": np.nan} if is_unsampled else {}),
            users_accuracy=_make_estimate(
                correct_areas[index] / sampled_hectares[index], correct_variances[index] / sampled_hectares[index] ** 2
            ),
            producers_accuracy=_make_estimate(
                *((np.nan, np.nan) if is_unsampled else (recalls[index], recall_variances[index]))
            ),
        )

    return StratifiedEstimates(
        mapped_hectares=mapped_hectares.sum(),
        unsampled_hectares=unsampled_hectares,
        points=point_counts.sum(),
        overall_accuracy=_make_estimate(
            correct_areas.sum() / sampled_hectares.sum(), correct_variances.sum() / sampled_hectares.sum() ** 2
        ),
        classes=tuple(make_class_area(index, crop) for index, crop in enumerate(classes)),
        sample_matrix=matrix.tolist(),
    )


def _make_estimate(value: float, variance: float, max_value: float = 1) -> Estimate:
    error = np.sqrt(variance)
    low, high = np.clip([value - _Z_SCORE_95 * error, value + _Z_SCORE_95 * error], 0, max_value)
    return Estimate(value=value, standard_error=error, low=low, high=high)


class Areas(StratifiedEstimates):
    """Area estimates. `str()` returns the summary that the command prints.

    Attributes:
        unknown_classes: Reference labels that are not classes of the map.
        caveats: Warnings about excluded or questionable points.
    """

    simulated: bool
    unknown_classes: tuple[Label, ...]
    caveats: tuple[str, ...]

    @property
    def present_class_indices(self) -> list[int]:
        """The indices of the classes that are on the map or in the sample."""
        return [index for index, crop in enumerate(self.classes) if crop.mapped_hectares or crop.reference_points]

    def format_hectares(self, hectares: float) -> str:
        """Format an area with 0 to 2 decimals, depending on the total mapped area."""
        decimals = 0 if self.mapped_hectares >= 10_000 else 1 if self.mapped_hectares >= 100 else 2
        return "-" if pd.isna(hectares) else f"{hectares:,.{decimals}f}"

    @property
    def notes(self) -> list[str]:
        mapped_classes = [crop for crop in self.classes if crop.mapped_hectares]
        fraction = self.unsampled_hectares / self.mapped_hectares
        names_by_template = {
            f"The sample has no point in the map class(es) {{}} ({fraction:.1%} of the map). That area is excluded "
            "from all estimates and added to all upper limits. Add points there.": [
                crop.name for crop in mapped_classes if not crop.points
            ],
            "The sample has only one point in the map class(es) {}, so the maximum variance is assumed.": [
                crop.name for crop in mapped_classes if crop.points == 1
            ],
            f"The sample has fewer than {_MIN_RECOMMENDED_POINT_COUNT} points in the map class(es) {{}}, so the "
            "intervals are approximate.": [
                crop.name for crop in mapped_classes if 1 < crop.points < _MIN_RECOMMENDED_POINT_COUNT
            ],
            "The sample variance is 0 for {}. An interval of width 0 indicates too few points, not certainty.": [
                crop.name for crop in mapped_classes if crop.hectares.standard_error == 0
            ],
            "These reference labels are not classes of the map: {}. Check their spelling.": self.unknown_classes,
        }
        notes = [template.format(format_list(names)) for template, names in names_by_template.items() if names]
        return [*self.caveats, *notes]

    def __str__(self) -> str:
        rows = [
            [
                crop.name,
                crop.points,
                self.format_hectares(crop.mapped_hectares),
                self.format_hectares(crop.hectares.value),
                f"{self.format_hectares(crop.hectares.low)} to {self.format_hectares(crop.hectares.high)}",
                crop.users_accuracy.value,
                crop.producers_accuracy.value,
            ]
            for crop in (self.classes[index] for index in self.present_class_indices)
        ]
        header = ["class", "points", "mapped ha", "estimated ha", "95 % interval", "user's acc.", "producer's acc."]
        accuracy = self.overall_accuracy
        return "\n".join(
            [
                format_text_table(header, rows),
                f"From {self.points:,} points on {self.format_hectares(self.mapped_hectares)} "
                f"{'simulated ' if self.simulated else ''}ha: overall accuracy {accuracy.value:.3f} "
                f"({accuracy.low:.3f} to {accuracy.high:.3f}). The estimates require a random sample.",
                *self.notes,
            ]
        )


def write_areas(areas: Areas, crop_map: Path, reference: Path, output_directory: Path) -> None:
    (output_directory / AREAS_FILE).write_text(areas.model_dump_json(indent=2) + "\n", encoding="utf-8")
    table = pd.json_normalize([crop.model_dump() for crop in areas.classes], sep="_")
    write_csv(table.rename(columns=lambda name: name.removesuffix("_value")), output_directory / "areas.csv")
    names = [crop.name for crop in areas.classes]
    write_matrix(areas.sample_matrix, names, "map \\ reference", output_directory / "sample_matrix.csv")
    write_page(
        "evaluation/areas.html", output_directory / "report.html", areas=areas, crop_map=crop_map, reference=reference
    )
