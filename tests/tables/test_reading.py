import datetime as dt
import gzip
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.reporting.tables import write_csv
from mtlcc_keras.tables.layout import TableLayout
from mtlcc_keras.tables.series import gather_series
from mtlcc_keras.tables.table import TRAINING_ROLES, LongTable

BASE_CSV = "id,date,B02,B8A,label\n007,2018-03-04,1234.5,208,3\n007,2018-03-31,,4000,3\n"
EXPECTED_CONTENT = ([["007", "2018-03-04", "3"], ["007", "2018-03-31", "3"]], [[1234.5, 208], [-1, 4000]])


def extract_content(table):
    rows, values = table.read_rows(0)
    return rows[["id", "date", "label"]].astype(str).to_numpy().tolist(), np.nan_to_num(values, nan=-1).tolist()


def edit_csv(*replacements, text=BASE_CSV):
    for old, new in replacements:
        text = text.replace(old, new)
    return text


def replace_dates(first, second):
    return edit_csv(("2018-03-04", first), ("2018-03-31", second))


@pytest.fixture
def read_csv_text(tmp_path):
    def write_and_read(text, bands=None, **layout):
        (tmp_path / "table.csv").write_text(text, encoding=layout.get("encoding", "utf-8"), newline="")
        return LongTable(tmp_path / "table.csv", TableLayout(**layout), bands, TRAINING_ROLES)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        BASE_CSV,
        "\ufeff" + edit_csv(("\n", "\r\n")),
        edit_csv(("\n", "\r")),
        edit_csv((",", "\t")),
        edit_csv((",", " , ")),
        edit_csv(("\n", ",\n")),
        "Export, by me\n\n" + BASE_CSV + "  \n,,,,\n\nTotal,,1234.5,4208,\n",
        "sep=;\n" + edit_csv((",", ";"), (".", ",")),
        edit_csv((",", ";"), ("1234.5", "1.234,5"), ("4000", "4.000")),
        edit_csv((",", ";"), ("1234.5", "1\u00a0234,5")),
        edit_csv(("1234.5", '"1,234.5"'), ("4000", '"4,000"')),
        edit_csv(("1234.5", "0.12345"), ("208", "2.08e-2"), ("4000", "0.4")),
        edit_csv(("id,date,B02,B8A,label", "ID,Date,b2,B08a,LABEL"), (",3\n", ",3.0\n")),
        *(edit_csv((",,", f",{missing},")) for missing in ("NA", "0", "-9999", "#DIV/0!", "Inf", "NAN")),
        replace_dates("04/03/2018", "31/03/2018"),
        replace_dates("3/4/2018 10:20", "3/31/2018 9:05 AM"),
        replace_dates("4.3.2018", "31.03.2018"),
        replace_dates("4 Mar 2018", "31 March 2018"),
        replace_dates("20180304", "20180331T102421_20180331T102420_T32UPA"),
        replace_dates("2018/03/04", "2018-03-31T23:30:00-05:00"),
        replace_dates("43163", "43190"),
        replace_dates("1520158800000", "1.522491861E12"),
    ],
)
def test_csv_dialects_give_the_same_content(read_csv_text, text):
    assert extract_content(read_csv_text(text)) == EXPECTED_CONTENT


@pytest.mark.parametrize(
    ("text", "message", "layout"),
    [
        (replace_dates("04/03/18", "31/03/18"), "line 2: expected a date", {"date_format": "%d/%m/%y"}),
        (edit_csv(("id,", "parcel,")), "`id_column`", {"id_column": "Parcel"}),
        (edit_csv(("1234.5", "12.345"), ("208", "2.08"), ("4000", "40")), "scale .* is unclear", {"scale": 100}),
    ],
)
def test_layout_option_resolves_the_error(read_csv_text, text, message, layout):
    with pytest.raises(InputError, match=message):
        read_csv_text(text)
    assert extract_content(read_csv_text(text, **layout)) == EXPECTED_CONTENT


def test_ambiguous_cells_raise(read_csv_text):
    with pytest.raises(InputError, match=r"line 2: the date '04/03/2018' is ambiguous"):
        read_csv_text(replace_dates("04/03/2018", "05/03/2018"))
    text = edit_csv((",", ";"), ("1234.5", "1.234"))
    with pytest.raises(InputError, match=r"line 2: '1\.234' in column B02 has an ambiguous decimal separator"):
        read_csv_text(text)
    assert extract_content(read_csv_text(text, decimal=","))[1][0] == [1234, 208]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,date,B02,label\n", "no row with an id and a date"),
        (edit_csv(("B02,B8A", "RED,NIR")), "`bands`"),
        (edit_csv(("B8A", "B2")), "more than one column for B02"),
        (edit_csv(("208", "about 208")), "line 2: expected a number .* in column B8A"),
        (edit_csv(("1234.5", "")), "no valid value in .* B02"),
        (edit_csv(("4000", "0.4")), "line 3 has reflectance as 0 to 1"),
        (edit_csv(("1234.5", "0.12")), "B02 up to 0.12"),
        (edit_csv(("007,2018-03-31", ",2018-03-31")), "line 3 has a date and no id"),
        (edit_csv(("007", "1.23457E+11")), "rounded by a spreadsheet"),
        (BASE_CSV + "\n \n008,2018-04-01,12", "line 6: expected 5 cells"),
        (edit_csv(("label\n", "label\n \n"), ("2018-03-31", "2018-02-31")), "line 4: expected a date"),
        (edit_csv((",208,3", ',208,"3')), "line 2 or an earlier line has an unterminated quote"),
        (replace_dates("13/03/2018", "03/31/2018"), "one format for all dates"),
        (edit_csv(("label", "label,lon,lat"), (",3\n", ",3,690000,5360000\n")), "EPSG:4326"),
    ],
)
def test_invalid_files_raise(read_csv_text, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_read_in_blocks(read_csv_text, monkeypatch, encoding):
    monkeypatch.setattr("mtlcc_keras.tables.files._CSV_BLOCK_CHARACTERS", 1)
    text = edit_csv(("label", "label,remark"), (",3\n", ',3,"two\nlines"\n')) + " \n\n"
    assert extract_content(read_csv_text(text, encoding=encoding)) == EXPECTED_CONTENT
    with pytest.raises(InputError, match="line 8: expected 6 cells"):
        read_csv_text(text + "a,b", encoding=encoding)


def test_non_sentinel2_bands_are_not_scaled(read_csv_text):
    text = "id,date,ndvi,B4,QA,label\n1,2018-03-04,0,0.25,9,a\n1,2018-03-05,-3,0.5,9,a\n"
    assert read_csv_text(text).bands == ("B04",)
    assert extract_content(read_csv_text(text, ["NDVI", "b04"], nodata=-3))[1] == [[0, 2500], [-1, 5000]]


def test_non_utf8_file_requires_encoding(read_csv_text, tmp_path):
    assert extract_content(read_csv_text(edit_csv((",3\n", ",Grünland\n")), encoding="cp1252"))[0][0][2] == "Grünland"
    with pytest.raises(InputError, match="`encoding`"):
        LongTable(tmp_path / "table.csv", TableLayout())


def test_parquet_and_gzip(tmp_path):
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(BASE_CSV.encode()))
    frame = pd.read_csv(tmp_path / "table.csv.gz", dtype={"id": str, "label": float, "B8A": np.uint16})
    frame["date"] = pd.to_datetime(frame["date"] + " 00:30").dt.tz_localize("Europe/Berlin")
    frame.astype({"id": "category"}).to_parquet(tmp_path / "table.parquet")
    for name in ("table.csv.gz", "table.parquet"):
        assert extract_content(LongTable(tmp_path / name, TableLayout(), roles=TRAINING_ROLES)) == EXPECTED_CONTENT
    (tmp_path / "truncated.parquet").write_bytes((tmp_path / "table.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        LongTable(tmp_path / "truncated.parquet", TableLayout())


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4), st.sampled_from([np.nan, 1, 2, 6])), max_size=20))
def test_gather_series_matches_pandas_groupby(rows):
    frame = pd.DataFrame(rows, columns=["series_index", "day", "value"]).astype(
        {"series_index": int, "value": np.float32}
    )
    dates = np.array([dt.date(2018, 3, day) for day in frame["day"]], "M8[D]")
    batch = gather_series(frame["series_index"].to_numpy(), 4, dates, frame[["value"]].to_numpy(), Counter())
    for series_index in range(4):
        expected = frame[frame["series_index"] == series_index].groupby("day")["value"].mean()
        assert batch.dates[batch.get_slice(series_index)].tolist() == [20180300 + day for day in expected.index]
        np.testing.assert_allclose(batch.values[batch.get_slice(series_index), 0], expected, rtol=1e-6)


def test_write_csv_escapes_formulas(tmp_path):
    write_csv(pd.DataFrame({"=id": ["=1+1", "@a", "-5", "007", None], "score": [-0.5] * 5}), tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["'=id,score", "'=1+1,-0.5", "'@a,-0.5", "-5,-0.5", "007,-0.5", ",-0.5"]


def test_inexact_float32_label_codes_raise(tmp_path):
    rows = {"id": [1, 2], "date": ["2020-05-01"] * 2, "B04": [500, 600], "label": np.float32([3301010101, 3301010102])}
    pd.DataFrame(rows).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(InputError, match="column label"):
        LongTable(tmp_path / "table.parquet", TableLayout(), None, TRAINING_ROLES)
