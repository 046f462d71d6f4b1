import datetime as dt
import decimal

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.tables.files import is_table
from mtlcc_keras.tables.frames import compute_frame_hash
from mtlcc_keras.tables.layout import TableLayout
from mtlcc_keras.tables.table import TRAINING_ROLES, LongTable


def make_frame():
    dates = ["2018-03-04", "2018-03-31", "2018-03-04"]
    return pd.DataFrame(
        {"id": [7, 7, 8], "date": dates, "B02": [1234.125, None, 900], "B8A": [208, 4000, 3000], "label": [3, 3, 4]}
    )


def make_geoframe(crs="EPSG:32632"):
    square = shapely.box(499_900, -100, 500_100, 100)
    return geopandas.GeoDataFrame(make_frame(), geometry=[square, shapely.Polygon(), None], crs=crs)


def read_content(table, bands=None, **layout):
    rows, values = LongTable(table, TableLayout(**layout), bands, TRAINING_ROLES).read_rows(0)
    return rows.drop(columns="row_number").astype(str).fillna("nan").to_dict("list"), np.nan_to_num(
        values, nan=-1
    ).tolist()


@pytest.fixture
def expected_content(tmp_path):
    make_frame().to_csv(tmp_path / "table.csv", index=False)
    return read_content(tmp_path / "table.csv")


def parse_dates(frame):
    return pd.to_datetime(frame["date"])


TRANSFORMS = {
    "unchanged": lambda frame: frame,
    "datetime": lambda frame: frame.assign(date=parse_dates),
    "time zone": lambda frame: frame.assign(date=parse_dates(frame).dt.tz_localize("Asia/Tokyo")),
    "date objects": lambda frame: frame.assign(date=parse_dates(frame).dt.date),
    "periods": lambda frame: frame.assign(date=parse_dates(frame).dt.to_period("D")),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.assign(date=parse_dates).convert_dtypes(dtype_backend="pyarrow"),
    "chunked": lambda frame: pd.concat([frame[:1], frame[1:]]),
    "categorical": lambda frame: frame.astype("category"),
    "categorical datetime": lambda frame: frame.assign(date=parse_dates).astype("category"),
    "object": lambda frame: frame.astype(object),
    "string": lambda frame: frame.astype("string"),
    "float codes": lambda frame: frame.astype({"id": float, "label": np.float32}),
    "sparse": lambda frame: frame.astype({"B02": "Sparse[float]"}),
    "named index": lambda frame: frame.set_index("id"),
    "MultiIndex": lambda frame: frame.assign(date=parse_dates).set_index(["date", "id"]),
    "index and column": lambda frame: frame.set_index("id", drop=False),
    "duplicate index": lambda frame: frame.set_axis([5, 5, 5]),
    "MultiIndex columns": lambda frame: frame.set_axis(pd.MultiIndex.from_product([frame.columns, [""]]), axis=1),
    "unused columns": lambda frame: frame.join(pd.DataFrame([[[1], {}, 1j, b"\xff"]] * 3, columns=[0, 0, None, 1.5])),
    "mixed objects": lambda frame: frame.assign(
        id=[7, "7", 8.0],
        date=[dt.datetime(2018, 3, 4, 10), "31/03/2018", np.datetime64("2018-03-04")],
        B02=[1234.125, pd.NA, "900,0"],
        B8A=[decimal.Decimal("208.0"), "4000", 3000],
        label=[3.0, b"3", "4"],
    ),
}


@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_frame_equals_file_and_is_not_modified(expected_content, monkeypatch, transform, batch_rows):
    monkeypatch.setattr("mtlcc_keras.tables.files.BATCH_ROWS", batch_rows)
    frame = transform(make_frame())
    assert is_table(frame)
    assert read_content(frame) == expected_content
    assert compute_frame_hash(frame) == compute_frame_hash(transform(make_frame()))
    pd.testing.assert_frame_equal(frame, transform(make_frame()))


def test_parsing_options_apply_only_to_text_cells():
    frame = make_frame().assign(date=[dt.date(2018, 3, 4), "31/03/18", "04/03/18"], NDVI=[1.234, "1.234", "0,5"])
    rows, values = read_content(frame, ["NDVI"], decimal=",", date_format="%d/%m/%y")
    assert rows["date"] == make_frame()["date"].tolist()
    np.testing.assert_allclose(values, [[1.234], [1234], [0.5]])


def test_decimal_separator_cannot_change_between_batches(monkeypatch):
    monkeypatch.setattr("mtlcc_keras.tables.files.BATCH_ROWS", 1)
    with pytest.raises(InputError, match=r"row 2: expected a number such as 12\.5"):
        read_content(make_frame().assign(NDVI=["4.000", "1", "0,5"]), ["NDVI"])


def test_integer_column_names_are_matched_as_strings(expected_content):
    frame = make_frame().set_axis(range(5), axis=1)
    assert read_content(frame, ["2", "3"], id_column=0, date_column="1", label_column="4") == expected_content


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: pd.DataFrame(), "the DataFrame has no column 'id'"),
        (lambda frame: frame[:0], "the DataFrame has no row"),
        (lambda frame: pd.concat([frame, frame["B02"]], axis=1), "the DataFrame has more than one column for B02"),
        (lambda frame: pd.concat([frame, frame["id"]], axis=1), "the DataFrame has more than one column for id"),
        (lambda frame: frame.assign(B02=[1000, [2], 3000]), r"the DataFrame, row 1: expected a number .*'\[2\]'"),
        (lambda frame: frame.assign(id=[7, 7, None])[1:], r"the DataFrame, row 1 \(index label 2\) has a date and no"),
        (lambda frame: frame.assign(date=pd.Timedelta(days=3)), "the DataFrame, row 0: expected a date"),
        (lambda frame: frame.assign(id="1.23457E+11"), "rounded by a spreadsheet"),
        (lambda frame: frame.assign(id=np.float32(2**30)), "the DataFrame, column id"),
        (lambda frame: make_geoframe(crs=None), "the DataFrame has no CRS"),
        (lambda frame: make_geoframe(crs="EPSG:4326"), "row 0: expected degrees"),
    ],
)
def test_invalid_frames_raise(transform, message):
    with pytest.raises(InputError, match=message):
        read_content(transform(make_frame()))


def test_centroids_are_used_only_without_lon_and_lat():
    frame = make_geoframe().rename_geometry("outline")
    rows, _ = LongTable(frame, TableLayout(), roles=TRAINING_ROLES).read_rows(0)
    np.testing.assert_allclose(rows[["lon", "lat"]], [[9, 0], [np.nan] * 2, [np.nan] * 2], atol=1e-9)
    pd.testing.assert_frame_equal(frame, make_geoframe().rename_geometry("outline"))
    assert read_content(make_geoframe(crs=None).assign(Longitude="11,5", lat=48))[0]["lon"] == ["11.5"] * 3
    assert LongTable(make_geoframe(crs=None), TableLayout()).roles == ("id", "date")


def test_hash_depends_on_values_names_order_and_geometry():
    frame = make_frame()
    timestamps = parse_dates(frame).dt.tz_localize("UTC")
    variants = [
        frame,
        frame[::-1],
        frame.assign(B02=[1234.125, 900, None]),
        frame.assign(B02=[1234.25, None, 900]),
        frame.rename(columns={"B02": "B03"}),
        frame.assign(id=[7, 8, 8]).set_index("id"),
        frame.assign(date=timestamps),
        frame.assign(date=timestamps.dt.tz_convert("America/Lima")),
        make_geoframe(),
        make_geoframe(crs="EPSG:32633"),
        make_geoframe().assign(geometry=make_geoframe().translate(1)),
    ]
    assert len(set(map(compute_frame_hash, variants))) == len(variants)
