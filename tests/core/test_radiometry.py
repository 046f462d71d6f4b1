"""The radiometric check, on every path that values take."""

import dataclasses
import datetime as dt
import json

import numpy as np
import pandas as pd
import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.radiometry import Reference, check_radiometry, summarize_batch, summarize_dates
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.datasets.reader import DatasetReader
from mtlcc_keras.imagery import SceneSelection, open_scenes
from mtlcc_keras.runs.radiometry import check_dataset
from mtlcc_keras.tables.layout import TableLayout
from mtlcc_keras.tables.table import LongTable
from tests.helpers.scene_files import write_raster
from tests.helpers.small_runs import BANDS as RUN_BANDS
from tests.helpers.small_runs import CALENDAR, write_small_dataset, write_untrained_run

BANDS = ("B02", "B03", "B04", "B05", "B08", "B11")
SPECTRA = {
    "crop": (400, 700, 450, 900, 3800, 1700),
    "desert": (1500, 2400, 3500, 3800, 4200, 5600),
    "dry steppe": (1250, 1400, 1700, 1900, 2400, 3000),
    "snow": (9500, 9400, 9300, 9200, 8500, 700),
    "water": (320, 380, 150, 110, 50, 15),
    "cloud": (6000, 5800, 5700, 6000, 6400, 4200),
    "hazy crop": (1350, 1200, 900, 1300, 3300, 1700),
}
DATES = [dt.date(2021, 11, 5) + dt.timedelta(20 * index) for index in range(16)]
DATE_NUMBERS = encode_dates(DATES)
APRIL = dt.date(2022, 4, 1)


def make_values(surface="crop", bands=BANDS):
    """Return integer reflectance `(dates, 256 pixels, bands)`, with cloud on every fourth date."""
    spectra = np.array([SPECTRA["cloud" if index % 4 == 3 else surface] for index in range(len(DATES))])
    values = spectra[:, None] * np.random.default_rng(0).uniform(0.8, 1.2, (len(DATES), 256, len(BANDS)))
    return values[..., [BANDS.index(band) for band in bands]].round().astype(np.float32)


def add_offset(values, first_date=DATES[0], exempt_date=None):
    return values + np.float32([1000 * (first_date <= date != exempt_date) for date in DATES])[:, None, None]


def write_scenes(directory, values, bands=BANDS, dtype=np.float32, **options):
    for date, pixels in zip(DATES, values, strict=False):
        write_raster(directory / f"S2_{date}.tif", pixels.T.reshape(-1, 16, 16).astype(dtype), bands, **options)
    return directory


def read_scenes(source, **options):
    stack = open_scenes(source, SceneSelection(**options))
    return stack.read(stack.grid.window).reshape(len(stack.dates), 256, -1)


def write_table(path, values, bands=BANDS):
    rows = pd.DataFrame(values.reshape(-1, len(bands)), columns=bands)
    rows.assign(id=rows.index % 256, date=np.repeat(DATES[: len(values)], 256), label=rows.index % 2).to_csv(path)
    return path


def read_table(path, **options):
    table = LongTable(path, TableLayout(**options))
    return table.read_rows(*table.bucket_indices)[1].reshape(-1, 256, len(table.bands))


@pytest.fixture(params=["scenes", "table"])
def round_trip(request, tmp_path):
    """Write values as scenes or as a table, and read them with options."""

    def write_and_read(values, bands=BANDS, **options):
        if request.param == "scenes":
            return read_scenes(write_scenes(tmp_path, values, bands), **options)
        return read_table(write_table(tmp_path / "table.csv", values, bands), **options)

    return write_and_read


@pytest.mark.parametrize("surface", SPECTRA)
def test_valid_surfaces_are_read_unchanged(round_trip, surface):
    np.testing.assert_array_equal(round_trip(make_values(surface)), make_values(surface))


@pytest.mark.parametrize(
    ("bands", "date_count", "shift"),
    [
        (BANDS, 16, {}),
        (BANDS, 2, {}),
        (("B05", "B08", "B11"), 16, {}),
        (BANDS, 16, {"first_date": dt.date(2022, 1, 25)}),
        (BANDS, 7, {"first_date": dt.date(2022, 1, 25)}),
        (BANDS, 16, {"exempt_date": DATES[9]}),
    ],
)
def test_unstated_offset_is_refused_and_removed_on_request(round_trip, bands, date_count, shift):
    expected = make_values(bands=bands)
    shifted = add_offset(expected, **shift)[:date_count]
    with pytest.raises(InputError, match="`offset=1000`"):
        round_trip(shifted, bands)
    np.testing.assert_array_equal(round_trip(shifted, bands, offset=1000), expected[:date_count])
    np.testing.assert_array_equal(round_trip(shifted, bands, offset=0), shifted)


def test_offset_that_begins_in_april_needs_its_first_date(round_trip):
    shifted = add_offset(make_values(), APRIL)
    with pytest.raises(InputError, match="`offset=1000`"):
        round_trip(shifted)
    with pytest.raises(InputError, match="`offset_from`"):
        round_trip(shifted, offset=1000)
    np.testing.assert_array_equal(round_trip(shifted, offset=1000, offset_from=APRIL), make_values())


def test_offset_is_not_subtracted_from_data_without_it(round_trip):
    with pytest.raises(InputError, match="`offset=0` if none does"):
        round_trip(make_values(), offset=1000)


def test_offset_subtracted_twice_is_refused(round_trip):
    with pytest.raises(InputError, match="negative reflectance"):
        round_trip((make_values() - 1000) / 10000)
    assert np.nanmin(round_trip(make_values() - 1000, offset=0)) == make_values().min() - 1000


@pytest.mark.parametrize("scale", [65535, 1000, 100])
def test_unstated_scale_is_refused_and_converted_on_request(round_trip, scale):
    scaled = make_values() * scale / 10000
    with pytest.raises(InputError, match="`scale=N`"):
        round_trip(scaled)
    np.testing.assert_allclose(round_trip(scaled, scale=scale), make_values(), rtol=1e-5)


@pytest.mark.parametrize("fill_value", [-999, 32767])
def test_repeated_fill_value_in_one_band_is_refused(round_trip, fill_value):
    values = make_values()
    values[::2, :20, BANDS.index("B04")] = fill_value
    with pytest.raises(InputError, match=f"repeats the value {fill_value}"):
        round_trip(values)


@pytest.mark.parametrize("factor", [1, 1e-4])
@pytest.mark.parametrize("fill_value", [-10000, -999, -1, 9999, 32767, 3.4e38])
def test_table_rows_of_any_fill_value_are_missing(tmp_path, fill_value, factor):
    expected = make_values()[:3]
    expected[1, :30] = np.nan
    path = write_table(tmp_path / "table.csv", np.nan_to_num(expected * np.float64(factor), nan=fill_value))
    np.testing.assert_allclose(read_table(path), expected, rtol=1e-6)


def write_items(directory, offset, **properties):
    encodings = [{"scale": 0.0001, "offset": offset}] * len(BANDS)
    asset = {"eo:bands": [{"name": band} for band in BANDS], "raster:bands": encodings}
    items = [
        {
            "id": f"item-{date}",
            "properties": {"datetime": f"{date}T10:00:00Z"} | properties,
            "assets": {"data": asset | {"href": f"S2_{date}.tif"}},
        }
        for date in DATES
    ]
    (directory / "items.json").write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return directory / "items.json"


@pytest.mark.parametrize(("actual_offset", "stated_offset"), [(0, -0.1), (1000, 0)])
def test_metadata_that_contradicts_the_pixels_is_refused(tmp_path, actual_offset, stated_offset):
    items = write_items(write_scenes(tmp_path, make_values() + actual_offset, dtype=np.uint16), stated_offset)
    with pytest.raises(InputError, match=f"`offset={actual_offset}`"):
        open_scenes(items)
    np.testing.assert_array_equal(read_scenes(items, offset=actual_offset), make_values())


def test_unknown_layers_are_bands_only_on_request(tmp_path):
    write_scenes(tmp_path, make_values(), ("B02", "haze_score", "B04", "NDVI", "B08", "VH"))
    write_raster(tmp_path / f"S2_{DATES[0]}_flags.tif", np.ones((16, 16), np.uint8), ["flags"])
    stack = open_scenes(tmp_path)
    assert stack.bands == ("B02", "B04", "B08", "NDVI", "VH")
    assert any("HAZE_SCORE" in note for note in stack.notes)
    assert open_scenes(tmp_path, SceneSelection(bands=("B04", "haze_score"))).bands == ("B04", "HAZE_SCORE")


@pytest.mark.parametrize("name", ["HLS.L30.T32UPU.20211106.tif", "LC08_L2SP_193026_20211106.tif"])
def test_landsat_scenes_are_dropped(tmp_path, name):
    write_scenes(tmp_path, make_values()[:2])
    write_raster(tmp_path / name, make_values()[0].T.reshape(-1, 16, 16), BANDS)
    stack = open_scenes(tmp_path)
    assert (stack.dates, stack.notes) == (tuple(DATES[:2]), {"scenes were dropped as not from Sentinel-2": 1})


def test_landsat_items_are_refused(tmp_path):
    with pytest.raises(InputError, match="Landsat"):
        open_scenes(write_items(write_scenes(tmp_path, make_values()), 0, platform="landsat-9"))


@pytest.mark.parametrize("names", [("B4", "B4_1"), ("0_B4", "1_B4"), ("NDVI_2021-04-01", "NDVI_2021-05-01")])
def test_file_with_several_dates_is_refused(tmp_path, names):
    with pytest.raises(InputError, match="several dates"):
        open_scenes(write_raster(tmp_path / "20210401.tif", np.ones((2, 4, 4), np.uint16), names))


def summarize_values(values):
    return summarize_batch(BANDS, DATE_NUMBERS[None], values[None], 256)


def test_training_data_reveals_the_offset_without_vegetation():
    desert = make_values("desert")
    reference = Reference.from_samples("the run", summarize_values(desert))
    check_radiometry(summarize_values(desert + 1000), "input")
    with pytest.raises(InputError, match="`offset=1000`"):
        check_radiometry(summarize_values(desert + 1000), "input", reference)


def test_run_trained_with_the_offset_accepts_only_such_values():
    reference = Reference.from_samples("the run", summarize_values(make_values() + 1000))
    check_radiometry(summarize_values(make_values() + 1000), "input", reference)
    with pytest.raises(InputError, match="1000 lower than in the run"):
        check_radiometry(summarize_values(make_values()), "input", reference)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_untrained_run(tmp_path_factory.mktemp("run"), kind="parcels")


def test_probabilities_convert_examples_independently(run):
    values = make_values(bands=RUN_BANDS)[4:].swapaxes(0, 1)[:8]
    values[0, 0] = np.nan
    inputs = np.tile(DATE_NUMBERS[4:], (8, 1)), np.full(8, 2022)
    expected = run.probabilities(values, *inputs, check=False)
    mixed = np.nan_to_num(values * np.float32([1, 1e-4] * 4)[:, None, None], nan=-9999)
    np.testing.assert_allclose(run.probabilities(mixed, *inputs), expected, atol=1e-5)
    assert mixed[1].max() < 1
    with pytest.raises(InputError, match="offset=1000"):
        run.probabilities(values + 1000, *inputs)
    np.testing.assert_array_equal(run.probabilities(values + 1000, *inputs, offset=1000), expected)
    with pytest.raises(InputError, match="scale=N"):
        run.probabilities(values / 100, *inputs)
    np.testing.assert_allclose(run.probabilities(values / 100, *inputs, scale=100), expected, atol=1e-5)


def test_predict_takes_one_scale_and_offset_for_tables_and_scenes(run, mtlcc, tmp_path):
    stored = add_offset(make_values(bands=RUN_BANDS)) / 100
    sources = {"labels.csv": write_table(tmp_path / "table.csv", stored, RUN_BANDS)}
    sources["map.tif"] = write_scenes(tmp_path / "scenes", stored, RUN_BANDS)
    for name, source in sources.items():
        command = ("predict", run.folder, source, "--out", tmp_path / name, "--scale", 100)
        assert "--offset 1000" in mtlcc(*command, fails=True)
        assert "had an offset, which was removed" in mtlcc(*command, "--offset", 1000)


def check_stored_dataset(directory, reference=None, any_level=False):
    metadata = read_metadata(directory)
    reader = DatasetReader(directory, metadata, metadata.bands, metadata.classes, CALENDAR)
    return check_dataset(reader, metadata.bands, "train", reference, any_level)


def test_stored_dataset_with_the_offset_is_refused(mtlcc, tmp_path):
    def replace_values(_, tile):
        values = make_values(bands=RUN_BANDS)[: len(tile.dates), :36].reshape(-1, 6, 6, 4)
        return dataclasses.replace(tile, reflectance=(values + 1000,))

    dataset = write_small_dataset(tmp_path / "dataset", change=replace_values)
    assert "again with --offset 1000" in mtlcc("train", dataset, "--out", tmp_path / "run", fails=True)


def test_dataset_records_a_stated_offset(mtlcc, tmp_path):
    table = write_table(tmp_path / "table.csv", make_values() + 1000)
    mtlcc("prepare", "table", table, "--offset", 0, "--out", tmp_path / "dataset")
    assert len(check_stored_dataset(tmp_path / "dataset")) == len(DATES)
    reference = Reference.from_samples("the run", summarize_values(make_values()))
    with pytest.raises(InputError, match="any_level"):
        check_stored_dataset(tmp_path / "dataset", reference)
    assert check_stored_dataset(tmp_path / "dataset", reference, any_level=True)


@pytest.mark.parametrize("name", ["bavaria.csv", "france.csv", "rondonia.csv", "chile.parquet", "arkansas.parquet"])
def test_real_tables_pass_and_are_refused_with_the_offset(real_data, name):
    table = LongTable(real_data / "tables" / name, TableLayout())
    rows, values = table.read_rows(table.bucket_indices[0])
    dates = encode_dates(rows["date"].dt.date)
    with pytest.raises(InputError, match="`offset=1000`"):
        check_radiometry(summarize_dates(table.bands, dates, values + 1000), name)
