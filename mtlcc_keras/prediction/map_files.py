"""Writing a map's windows as Cloud Optimized GeoTIFFs, a legend and a preview image."""

import contextlib
import math
import textwrap
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import rasterio
import rasterio.errors
import rasterio.shutil
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rasterio._err import CPLE_BaseError
from rasterio.windows import Window

from mtlcc_keras.core.classes import UNLABELED, CropClass, assign_map_codes
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import DISK_FULL_ADVICE, check_inputs_preserved, check_replaceable, stage_output
from mtlcc_keras.imagery.legend import CODED_TAG, get_legend_path, read_legend, replace_control_characters, write_legend
from mtlcc_keras.imagery.rasters import LAYER_TAG, RasterPool, read_layer_tag
from mtlcc_keras.imagery.stack import SIMULATED_TAG
from mtlcc_keras.prediction.outcome import Outcome, format_title
from mtlcc_keras.prediction.window_store import Extra, Layers, MapHeader
from mtlcc_keras.reporting.colors import assign_class_colors, format_hex_color
from mtlcc_keras.reporting.figures import use_plot_style

PREVIEW_LAYER = "quick_look"
"""The value of `LAYER_TAG` in a preview image. Existing files contain it, so it must not change."""

_MAX_PREVIEW_SIZE = 1000
_MAX_LEGEND_ROWS = 30
_MAX_LEGEND_CLASSES = 60

_GDAL_CACHE_BYTES = 64 * 2**20
_BLOCK_SIZE = 256


class LayerFormat(NamedTuple):
    """The format of a map layer, in a file and in memory."""

    dtype: str
    nodata: float | None
    band_names: list[str]


def describe_layer(layer: str, classes: Sequence[CropClass]) -> LayerFormat:
    return {
        "classes": LayerFormat("uint8" if max(assign_map_codes(classes)) < 256 else "uint16", 0, ["class"]),
        "confidence": LayerFormat("float32", np.nan, ["confidence"]),
        "probabilities": LayerFormat("float32", np.nan, [replace_control_characters(crop.name) for crop in classes]),
        "observations": LayerFormat("uint16", None, ["observations"]),
    }[layer]


def encode_layers(layers: Layers, classes: Sequence[CropClass]) -> Layers:
    """Return `layers` with the class indices replaced by the pixel values of the map."""
    codes = np.array([*assign_map_codes(classes), 0])  # `UNLABELED` is -1, which indexes the nodata value.
    return {**layers, "classes": codes[layers["classes"]]}


def make_map_notes(header: MapHeader, counts: np.ndarray, legend_name: str) -> dict[str, int]:
    """Return the nonzero notes of a map with the pixel `counts`. `legend_name` maps pixel values to classes."""
    notes = dict(header.notes)
    if nodata_count := header.width * header.height - int(counts.sum()):
        notes["pixels without an observation, set to nodata"] = nodata_count
    if assign_map_codes(header.classes) != [crop.id for crop in header.classes]:
        notes[f"classes numbered from 1, as their ids are not valid pixel values; see {legend_name}"] = len(counts)
    return notes


def write_preview(map_path: Path, out: Path, title: str, classes: Sequence[CropClass], counts: Sequence[int]) -> None:
    """Draw the map from its overviews. The legend lists the classes that occur, largest first."""
    with rasterio.open(map_path) as raster:
        step = math.ceil(max(raster.shape) / _MAX_PREVIEW_SIZE)
        values = raster.read(1, out_shape=tuple(math.ceil(side / step) for side in raster.shape))
    codes, colors = assign_map_codes(classes), assign_class_colors(classes)
    palette = np.full((max(codes) + 1, 3), 255, np.uint8)
    palette[codes] = colors

    ranked_indices = sorted(np.flatnonzero(counts).tolist(), key=lambda index: -counts[index])
    entries = [
        (
            format_hex_color(colors[index]),
            f"{replace_control_characters(classes[index].name)[:50]}  {counts[index] / sum(counts):.1%}",
        )
        for index in ranked_indices[:_MAX_LEGEND_CLASSES]
    ]
    if not values.all():
        entries.append(("white", "no data"))

    with use_plot_style():
        figure = Figure(figsize=(9, 9))
        figure.set_layout_engine("none")
        axes = figure.add_subplot(xticks=[], yticks=[], title=textwrap.fill(title, 80))
        axes.spines[:].set_visible(True)
        axes.imshow(palette[values], interpolation="nearest")
        axes.legend(
            [Patch(facecolor=color, edgecolor="0.4") for color, _ in entries],
            [f" {text}" for _, text in entries],
            title=f"The {_MAX_LEGEND_CLASSES} largest classes" if len(ranked_indices) > _MAX_LEGEND_CLASSES else None,
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            ncols=max(1, math.ceil(len(entries) / _MAX_LEGEND_ROWS)),
        )
        figure.savefig(out, dpi=130, bbox_inches="tight", metadata={LAYER_TAG: PREVIEW_LAYER})


def get_layer_path(out: Path, layer: str) -> Path:
    return out if layer == "classes" else out.with_suffix(f".{layer}{out.suffix}")


def check_map_name(out: Path) -> None:
    if out.suffix.lower() not in (".tif", ".tiff"):
        raise InputError(f"A map is a GeoTIFF, so `out` must end in .tif, got {out}.")


@contextlib.contextmanager
def stage_map(
    out: Path,
    extras: Sequence[Extra],
    overwrite: bool,
    resuming: bool = False,
    inputs: Sequence[Path | str | None] = (),
) -> Iterator[Path]:
    """Like `stage_output`, for a map and its sidecar files. The map is published last.

    Args:
        resuming: Whether a job for `out` was interrupted, possibly after it published the sidecar files.
    """
    check_map_name(out)
    _check_map_files(out, extras, overwrite, resuming, inputs)
    with stage_output(out, overwrite) as staging_path:
        yield staging_path
        _check_map_files(out, extras, overwrite, resuming, inputs)  # Files may have been created in the meantime.
        for path in _list_stale_extras(out, extras, overwrite):
            path.unlink()
        for staged_file, path in zip(
            _list_sidecar_files(staging_path, extras), _list_sidecar_files(out, extras), strict=True
        ):
            staged_file.replace(path)


def _check_map_files(
    out: Path, extras: Sequence[Extra], overwrite: bool, resuming: bool, inputs: Sequence[Path | str | None]
) -> None:
    """Raise `InputError` if publishing the map would replace an input or a file that may not be replaced."""
    for path in (out, *_list_sidecar_files(out, extras), *_list_stale_extras(out, extras, overwrite)):
        check_inputs_preserved(path, inputs)
    for layer in ("classes", *extras):
        path = get_layer_path(out, layer)
        if path.is_file() and path.stat().st_size and not _is_layer(path, layer):
            raise InputError(
                f"{path} exists and is not a map that mtlcc wrote, so even `overwrite` does not replace it. "
                "Choose another `out`, or delete the file."
            )
        check_replaceable(path, overwrite or (resuming and path != out))
    preview_path, legend_path = _get_preview_path(out), get_legend_path(out)
    check_replaceable(preview_path, overwrite or (resuming and _is_layer(preview_path, PREVIEW_LAYER)))
    check_replaceable(legend_path, overwrite or bool(read_legend(legend_path)))


def _list_stale_extras(out: Path, extras: Sequence[Extra], overwrite: bool) -> list[Path]:
    """List the extras of an earlier map that are not written again, and so would not match the new one."""
    omitted = set(get_args(Extra)) - set(extras) if overwrite else set()
    return [get_layer_path(out, extra) for extra in omitted if _is_layer(get_layer_path(out, extra), extra)]


def write_map(header: MapHeader, windows: Iterable[tuple[Window, Layers]], staging_path: Path, out: Path) -> Outcome:
    """Write the map and its sidecar files at `staging_path`. Messages name `out`. Omitted windows are nodata."""
    classes = header.classes
    with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        try:
            counts = _write_rasters(header, windows, staging_path)
        except (rasterio.errors.RasterioError, CPLE_BaseError, SystemError) as error:
            # rasterio raises SystemError if GDAL fails without a message.
            raise OSError(f"{out} cannot be written: {error.__cause__ or error}\n{DISK_FULL_ADVICE}") from error
        title = format_title(header.title, header.simulated)
        write_preview(staging_path, _get_preview_path(staging_path), title, classes, counts.tolist())
    write_legend(get_legend_path(staging_path), classes, counts.tolist(), assign_class_colors(classes))
    files = [out, *_list_sidecar_files(out, header.extras)]
    notes = make_map_notes(header, counts, get_legend_path(out).name)
    return Outcome(header.title, files, "pixels", classes, counts.tolist(), notes, header.simulated)


def _write_rasters(header: MapHeader, windows: Iterable[tuple[Window, Layers]], staging_path: Path) -> np.ndarray:
    """Write each layer as a Cloud Optimized GeoTIFF, and return the pixel count of each class."""
    counts = np.zeros(len(header.classes), np.int64)
    temporary_paths = {layer: staging_path.with_name(f"{layer}.tmp") for layer in ("classes", *header.extras)}
    written_windows: list[Window] = []
    checksums = dict.fromkeys(temporary_paths, 0)
    with contextlib.ExitStack() as stack:
        rasters = {
            layer: stack.enter_context(_create_raster(path, layer, header)) for layer, path in temporary_paths.items()
        }
        for window, layers in windows:
            counts += count_classes(layers, len(counts))
            written_windows.append(window)
            encoded_layers = encode_layers(layers, header.classes)
            for layer, raster in rasters.items():
                values = np.ascontiguousarray(encoded_layers[layer], raster.dtypes[0])
                raster.write(values, window=window)
                checksums[layer] = zlib.crc32(values.data, checksums[layer])
    for layer, path in temporary_paths.items():
        rasterio.shutil.copy(
            path,
            get_layer_path(staging_path, layer),
            driver="COG",
            compress="deflate",
            blocksize=_BLOCK_SIZE,
            bigtiff="if_safer",
            sparse_ok=True,
            overview_resampling="nearest" if layer == "classes" else "average",
        )
        path.unlink()
        _verify_raster(get_layer_path(staging_path, layer), written_windows, checksums[layer])
    return counts


def _verify_raster(path: Path, windows: Sequence[Window], expected_checksum: int) -> None:
    """Read `windows` back, because rasterio ignores write errors that occur while a file is flushed or closed."""
    checksum = 0
    with rasterio.open(path) as raster:
        for window in windows:
            checksum = zlib.crc32(raster.read(window=window).data, checksum)
    if checksum != expected_checksum:
        raise rasterio.errors.RasterioIOError("the pixels read back differ from those written.")


def count_classes(layers: Layers, class_count: int) -> np.ndarray:
    return np.bincount(layers["classes"][layers["classes"] != UNLABELED], minlength=class_count)


def _create_raster(path: Path, layer: str, header: MapHeader) -> Any:
    """Create a tiled GeoTIFF that accepts windows in any order, with the tags that the final file inherits."""
    dtype, nodata, band_names = describe_layer(layer, header.classes)
    raster = rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=header.width,
        height=header.height,
        crs=header.crs,
        transform=rasterio.Affine.from_gdal(*header.transform),
        count=len(band_names),
        dtype=dtype,
        nodata=nodata,
        tiled=True,
        blockxsize=_BLOCK_SIZE,
        blockysize=_BLOCK_SIZE,
        interleave="band",
        compress="zstd",
        zstd_level=1,
        bigtiff="yes",
        sparse_ok=True,
    )
    raster.descriptions = band_names
    title = format_title(header.title, header.simulated)
    raster.update_tags(TIFFTAG_IMAGEDESCRIPTION=title, MTLCC_MODEL=header.model, **{LAYER_TAG: layer})
    if header.simulated:
        raster.update_tags(**{SIMULATED_TAG: "yes"})
    if layer == "classes":
        codes = assign_map_codes(header.classes)
        names = [replace_control_characters(crop.name) for crop in header.classes]
        raster.write_colormap(1, dict(zip(codes, assign_class_colors(header.classes), strict=True)))
        raster.update_tags(1, **{f"CLASS_{code}": name for code, name in zip(codes, names, strict=True)})
        if codes != [crop.id for crop in header.classes]:
            raster.update_tags(**{CODED_TAG: "yes"})
    return raster


def _is_layer(path: Path, layer: str) -> bool:
    """Return whether mtlcc wrote `path` as this layer of a map."""
    return read_layer_tag(path, RasterPool()) == layer


def _list_sidecar_files(out: Path, extras: Sequence[Extra]) -> list[Path]:
    return [get_legend_path(out), _get_preview_path(out), *(get_layer_path(out, extra) for extra in extras)]


def _get_preview_path(out: Path) -> Path:
    return out.with_suffix(".png")
