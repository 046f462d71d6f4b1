"""A SavedModel's description as an item of STAC's Machine Learning Model extension (stac-extensions/mlm)."""

import datetime as dt
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, is_sentinel2
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.run import Run
from mtlcc_keras.serving.graph import SIGNATURE, get_class_ids

_EXTENSION = "https://stac-extensions.github.io/mlm/v1.5.2/schema.json"
Json = dict[str, Any]


def make_stac_item(run: Run, model_name: str, metadata_files: dict[str, str]) -> Json:
    """Return a STAC item to store in `assets.extra`. `metadata_files` maps its sibling JSON files to their titles."""
    info = run.info
    tasks = ["semantic-segmentation" if info.kind == "tiles" else "classification"]
    # The extension allows only ASCII names of three or more characters that begin with a letter.
    name = "-".join(["mtlcc", *re.findall(r"[A-Za-z0-9]+", model_name)])
    simulation_note = " It was trained on simulated data." if info.simulated else ""
    properties = {
        "title": model_name,
        "description": f"Crop classes of {info.kind} from a season of observations.{simulation_note}",
        "datetime": dt.datetime.now(dt.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        **({"gsd": info.pixel_size} if info.pixel_size else {}),
        "bands": [_describe_band(band, info) for band in info.bands],
        "mlm:name": name,
        "mlm:architecture": info.recipe.model,
        "mlm:tasks": tasks,
        "mlm:framework": "TensorFlow",
        "mlm:framework_version": tf.__version__,
        "mlm:total_parameters": run.model.count_params(),
        "mlm:accelerator": None,
        "mlm:input": _describe_inputs(info),
        "mlm:output": [output | {"tasks": tasks} for output in _describe_outputs(info)],
        "mlm:hyperparameters": info.recipe.settings.model_dump(mode="json"),
    }
    model_asset = {
        "href": "../",
        "title": f"SavedModel with the signature {SIGNATURE}",
        "type": "application/octet-stream; framework=tensorflow",
        "roles": ["mlm:model"],
        "bands": [{"name": band} for band in info.bands],  # STAC allows an item's bands only if an asset has some.
        "mlm:artifact_type": "tf.keras.Model.export",
    }
    metadata_assets = {
        file.removesuffix(".json"): {"href": file, "title": title, "type": "application/json", "roles": ["metadata"]}
        for file, title in metadata_files.items()
    }
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "stac_extensions": [_EXTENSION],
        "id": f"{name}-{run.fingerprint[:12]}",
        "geometry": None,
        "properties": properties,
        "links": [],
        "assets": {"model": model_asset, **metadata_assets},
    }


def _describe_band(name: str, info: RunInfo) -> Json:
    band = {"name": name, "data_type": "float32", "nodata": "nan"}
    if not is_sentinel2(name):
        return band | {"description": "In the unit of the training data"}
    source = f"Sentinel-2 {info.level}" if info.level else "Sentinel-2"
    return band | {"description": f"{source}, with no offset", "unit": f"reflectance x {REFLECTANCE_SCALE}"}


def _describe_inputs(info: RunInfo) -> list[Json]:
    filter_note = f" The training data were prepared with {info.filters}." if info.filters else ""
    series_axes = {"batch": -1, "time": -1}
    return [
        {
            "name": "reflectance",
            "description": f"NaN is missing. All further scaling is in the model.{filter_note}",
            "bands": list(info.bands),
            "input": _describe_array("float32", **series_axes, **_get_spatial_axes(info), bands=len(info.bands)),
            "value_scaling": None,
        },
        {
            "name": "dates",
            "description": f"YYYYMMDD, in any order; 0 is padding. The season is {info.calendar}.",
            "input": _describe_array("int32", **series_axes),
        },
        {
            "name": "season_year",
            "description": "The year in which each example's season starts.",
            "input": _describe_array("int32", batch=-1),
        },
    ]


def _describe_outputs(info: RunInfo) -> list[Json]:
    *class_ids, nodata_id = get_class_ids(info.classes).tolist()
    is_numeric = isinstance(nodata_id, int)
    label_axes = {"batch": -1, **_get_spatial_axes(info)}
    return [
        {
            "name": "class_id",
            "description": f"The predicted class id{'' if is_numeric else ' as text'}; {nodata_id!r} if unobserved.",
            "result": _describe_array("int64" if is_numeric else "other", **label_axes),
            "classification:classes": _describe_classes(info, class_ids) if is_numeric else [],
        },
        {
            "name": "confidence",
            "description": "The probability of that class; 0 if unobserved.",
            "result": _describe_array("float32", **label_axes),
        },
        {
            "name": "probabilities",
            "description": "Each class's value is its index on the last axis.",
            "result": _describe_array("float32", **label_axes, **{"class": len(class_ids)}),
            "classification:classes": _describe_classes(info, range(len(class_ids))),
        },
    ]


def _describe_classes(info: RunInfo, values: Sequence[int]) -> list[Json]:
    return [
        {"value": value, "name": str(crop.id), "description": crop.name}
        for value, crop in zip(values, info.classes, strict=True)
    ]


def _get_spatial_axes(info: RunInfo) -> dict[str, int]:
    return dict.fromkeys(("height", "width"), info.fixed_size or -1) if info.kind == "tiles" else {}


def _describe_array(data_type: str, **sizes: int) -> Json:
    return {"shape": list(sizes.values()), "dim_order": list(sizes), "data_type": data_type}
