import datetime as dt

import geopandas
import numpy as np
import pandas as pd
import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.tables.layout import TableLayout
from tests.helpers.stored_datasets import build_with_tfds, read_stored_examples
from tfds_builders.table import Table, prepare_table


def make_table(first="2018-03-05", last="2018-09-05", ids=range(12)):
    months = pd.date_range(first[:7], last, freq="MS") + pd.Timedelta(days=int(first[8:]) - 1)
    return pd.DataFrame(
        {"id": id_, "date": date, "B04": 1000.0 + id_, "B08": 3000.0 + date.month, "label": id_ % 3}
        for id_ in ids
        for date in months
    )


@pytest.fixture
def prepare_csv(tmp_path):
    def write_and_prepare(frame, **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return prepare_table(tmp_path / "table.csv", tmp_path / "out", overwrite=True, **options)

    return write_and_prepare


@pytest.fixture
def group_splits_by(tmp_path):
    def group_splits(key):
        parcels = read_stored_examples(tmp_path / "out")
        return pd.Series([parcel["split"] for parcel in parcels.values()]).groupby([key(int(i)) for _, i in parcels])

    return group_splits


def test_values_labels_and_notes(prepare_csv, tmp_path):
    frame = make_table().assign(fold=1).astype({"label": float})
    frame.loc[1, ["B04", "B08"]] = np.nan
    frame.loc[2, ["B04", "label"]] = 0, np.nan
    frame.loc[frame["id"] == 10, "label"] = np.nan
    frame.loc[frame["id"] == 11, ["B04", "B08"]] = np.nan
    metadata = prepare_csv(pd.concat([frame, frame[:1].assign(B04=1001, B08=np.nan)]))
    parcel = read_stored_examples(tmp_path / "out")["2018", "0"]
    assert parcel["dates"][:3].tolist() == [20180305, 20180505, 20180605]
    np.testing.assert_array_equal(parcel["reflectance"][:3], [[1000.5, 3003], [np.nan, 3005], [1000, 3006]])
    assert metadata.classes[parcel["label"]].id == 0
    assert metadata.notes == {
        "Sentinel-2 values of 0 or a fill value such as -9999 are missing": 1,
        "rows without a band value were left out": 8,
        "series without a valid observation were left out": 1,
        "series without a label were left out": 1,
        "rows were averaged with another row of the same id and day": 1,
    }


def test_dataset_is_independent_of_scale_row_order_and_format(prepare_csv, tmp_path, monkeypatch):
    monkeypatch.setattr("mtlcc_keras.tables.files.BATCH_ROWS", 10)
    frame = make_table()
    expected = prepare_csv(frame)
    frame.assign(B04=frame["B04"] / 1e4, B08=frame["B08"] / 1e4).sample(frac=1, random_state=0).to_parquet(
        tmp_path / "table.parquet"
    )
    assert expected.storage.dtype == "uint16"
    assert prepare_table(tmp_path / "table.parquet", tmp_path / "other").fingerprint == expected.fingerprint

    monkeypatch.setattr("mtlcc_keras.tables.table.BUCKET_ROWS", 20)
    assert prepare_table(tmp_path / "table.parquet", tmp_path / "bucketed").splits == expected.splits
    np.testing.assert_equal(read_stored_examples(tmp_path / "bucketed"), read_stored_examples(tmp_path / "out"))


@pytest.mark.parametrize(
    ("spans", "options", "seasons"),
    [
        ([("2022-09-05", "2024-01-05")], {}, ["2022 2022-09-01 2024-01-05"]),
        ([("2018-03-05", "2018-09-05")], {"season": "wet"}, ["wet 2018-03-01 2018-09-05"]),
        ([("2018-03-05", "2018-09-05")], {"season_start": dt.date(2017, 10, 1)}, ["2017 2017-10-01 2018-09-05"]),
        ([("2018-03-05", "2018-09-05")], {"season_start": dt.date(2018, 8, 1)}, ["2018 2018-08-01 2018-09-05"]),
        ([("2018-03-05", "2018-09-05")], {"season_start": dt.date(2010, 1, 1)}, ["2018 2018-01-01 2018-09-05"]),
        ([("2017-10-05", "2019-09-05")], {}, ["2017 2017-10-01 2018-09-05", "2018 2018-10-01 2019-09-05"]),
        (
            [("2018-01-05", "2019-09-05")],
            {"season_start": dt.date(2018, 10, 1)},
            ["2017 2017-10-01 2018-09-05", "2018 2018-10-01 2019-09-05"],
        ),
        (
            [("2017-11-05", "2018-03-05"), ("2018-11-05", "2019-03-05")],
            {},
            ["2017 2017-11-01 2018-03-05", "2018 2018-11-01 2019-03-05"],
        ),
    ],
)
def test_seasons_from_dates(prepare_csv, spans, options, seasons):
    metadata = prepare_csv(pd.concat(make_table(*span) for span in spans), **options)
    assert [f"{season.name} {season.start} {season.end}" for season in metadata.seasons] == seasons


def test_seasons_of_different_ids_align_across_a_year_boundary(prepare_csv):
    frame = pd.concat([make_table("2017-12-05", "2018-11-05"), make_table("2019-01-05", "2019-10-05", range(20, 25))])
    assert [season.name for season in prepare_csv(frame).seasons] == ["2017", "2018"]


def test_dates_before_the_seasons_start_are_counted(prepare_csv):
    metadata = prepare_csv(make_table(), season_start=dt.date(2018, 5, 1))
    assert metadata.notes == {"rows before the start of their season were left out": 24}


def test_an_id_keeps_its_split_through_named_seasons(prepare_csv, group_splits_by):
    later = make_table("2019-03-05", "2019-09-05").assign(season="b", label=5, group=lambda rows: rows["id"] + 50)
    metadata = prepare_csv(pd.concat([make_table().assign(season="a", group=lambda rows: rows["id"]), later]))
    assert [crop.id for crop in metadata.classes] == [0, 1, 2, 5]
    assert group_splits_by(lambda id_: id_).agg(["size", "nunique"]).to_numpy().tolist() == [[2, 1]] * 12


@pytest.mark.parametrize("columns", [("group", "lat"), ("lat",)])
def test_each_group_or_block_has_one_split(prepare_csv, group_splits_by, columns):
    frame = make_table(last="2018-03-05", ids=range(120)).assign(lon=11.5)
    frame = frame.assign(group=frame["id"] // 4, lat=48 + frame["id"] % 30 / 10)
    prepare_csv(frame if "group" in columns else frame.drop(columns="group"))
    splits = group_splits_by(lambda id_: id_ // 4 if "group" in columns else id_ % 30)
    assert (splits.nunique() == 1).all()
    assert splits.first().nunique() == 3


def test_validation_is_sampled_from_a_predefined_train_split(prepare_csv, group_splits_by):
    frame = make_table()
    prepare_csv(frame.assign(split=np.where(frame["id"] < 9, "Train", "test")))
    assert group_splits_by(lambda id_: id_ < 9).agg(set).tolist() == [{"test"}, {"train", "validation"}]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: rows.assign(label=rows["date"].dt.month), r"line 3: id 0 has two labels.*'4' here, and '3'"),
        (lambda rows: rows.assign(label=np.nan), "only series without a label"),
        (lambda rows: rows.assign(split="fold1"), "expected train, validation or test.*'fold1'"),
        (lambda rows: rows.assign(group=1), "at least 3 labeled groups"),
        (lambda rows: rows.assign(season=rows["id"].where(rows["id"] > 0)), "line 2 has no season"),
        (lambda rows: pd.concat([rows, make_table("2021-03-05", "2021-04-05")]).assign(season="x"), "two years"),
        (
            lambda rows: pd.concat([rows.assign(season=1, split="train"), rows.assign(season=2, split="test")]),
            "different splits in different seasons",
        ),
    ],
)
def test_inconsistent_tables_raise(prepare_csv, transform, message):
    with pytest.raises(InputError, match=message):
        prepare_csv(transform(make_table()))


def test_command_line(mtlcc, tmp_path):
    frame = make_table().rename(columns={"id": "parcel", "label": "crop", "B08": "nir"})
    frame.to_csv(tmp_path / "table.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    (tmp_path / "classes.csv").write_text("id,name\n0,fallow\n2,ignore\n")
    command = ["prepare", "table", tmp_path / "table.csv", "--out", tmp_path / "out", "--bands", "b4, NIR"]
    command += ["--id-column", "parcel", "--label-column", "crop", "--classes", tmp_path / "classes.csv"]
    assert "ambiguous" in mtlcc(*command, fails=True)
    summary = mtlcc(*command, "--date-format", "%d/%m/%Y", "--season-start", "2018-01-01")
    for part in ("Bands: B04, NIR", "2018-01-01 to 2018-09-05", "fallow", "4 series with an ignored label"):
        assert part in summary
    assert "--overwrite" in mtlcc(*command, "--date-format", "%m/%d/%Y", "--season-start", "2018-01-01", fails=True)


def test_tfds_builder(tmp_path):
    (tmp_path / "manual").mkdir()
    make_table().to_parquet(tmp_path / "manual/parcels.parquet")
    assert sum(build_with_tfds(Table, tmp_path / "manual", tmp_path / "tfds").values()) == 12


@pytest.mark.parametrize(
    ("name", "bands", "series_count", "years"),
    [
        ("bavaria", None, 237, [2018]),
        ("france", None, 406, [2022]),
        ("rondonia", None, 1202, [2018]),
        ("matogrosso", ["NDVI", "EVI"], 1892, range(2000, 2016)),
    ],
)
def test_real_tables(real_data, tmp_path, name, bands, series_count, years):
    metadata = prepare_table(real_data / "tables" / f"{name}.csv", tmp_path / "out", bands=bands)
    sizes = np.array([split.size for split in metadata.splits.values()])
    assert sizes.sum() == series_count
    np.testing.assert_allclose(sizes / series_count, [4 / 6, 1 / 6, 1 / 6], atol=0.07)
    assert [season.name for season in metadata.seasons] == [str(year) for year in years]


@pytest.mark.parametrize(("scale", "offset"), [(None, None), (10000, None), (None, 0)])
def test_metadata_records_whether_scale_and_offset_were_stated(prepare_csv, scale, offset):
    metadata = prepare_csv(make_table(), layout=TableLayout(scale=scale, offset=offset))
    assert (metadata.scale_stated, metadata.offset_stated) == (scale is not None, offset is not None)
    assert not metadata.notes


def test_dataframe_gives_the_same_dataset_as_a_file(prepare_csv, tmp_path):
    frame = make_table().assign(lon=11.5, lat=lambda rows: 48 + rows["id"] / 10)
    expected = prepare_csv(frame)
    points = geopandas.points_from_xy(frame["lon"], frame["lat"], crs="EPSG:4326")
    geoframe = geopandas.GeoDataFrame(frame.drop(columns=["lon", "lat"]), geometry=points).set_index(["id", "date"])
    for name, table in {"frame": frame, "geoframe": geoframe}.items():
        metadata = prepare_table(table, tmp_path / name)
        assert metadata.fingerprint == expected.fingerprint
        assert (metadata.notes, metadata.split_rule) == (expected.notes, expected.split_rule)


def test_dataset_is_reused_only_for_an_unchanged_dataframe(tmp_path):
    frame = make_table()
    metadata = prepare_table(frame, tmp_path / "out")
    assert prepare_table(frame.copy(), tmp_path / "out") == metadata
    frame.loc[40, "B04"] += 1
    with pytest.raises(InputError, match="overwrite"):
        prepare_table(frame, tmp_path / "out")
    frame.loc[40, "label"] = 9
    with pytest.raises(InputError, match="the DataFrame, row 40: id 5 has two labels"):
        prepare_table(frame, tmp_path / "out", overwrite=True)
