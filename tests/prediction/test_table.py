import numpy as np
import pandas as pd
import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import SeasonCalendar, encode_dates
from mtlcc_keras.prediction.table import predict_table
from tests.helpers.small_runs import CLASSES, write_untrained_run

BANDS = ("B08", "B04", "NDVI")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    calendar = SeasonCalendar(start_month=10, start_day=1, days=240)
    return write_untrained_run(tmp_path_factory.mktemp("run"), kind="parcels", bands=BANDS, calendar=calendar)


@pytest.fixture
def predict_csv(run, tmp_path):
    def predict_frames(*frames):
        pd.concat(frames).to_csv(tmp_path / "table.csv", index=False)
        result = predict_table(run, tmp_path / "table.csv", tmp_path / "out.csv", overwrite=True)
        return pd.read_csv(tmp_path / "out.csv", dtype={"id": str, "label": str, "season": str}), str(result)

    return predict_frames


def make_series(id_, first="2019-10-01", last="2020-05-01", seed=0):
    dates = pd.date_range(first, last, freq="MS")
    values = np.random.default_rng(seed).integers(300, 5000, (len(dates), 3))
    return pd.DataFrame(values, columns=BANDS).assign(id=id_, date=dates)


def compute_expected(run, rows, year):
    dates = encode_dates(rows["date"])[None]
    probabilities = run.probabilities(rows[list(BANDS)].to_numpy(np.float32)[None], dates, np.int32([year]))[0]
    return [str(CLASSES[probabilities.argmax()].id), pytest.approx(probabilities.max(), abs=1e-5)]


def extract_predictions(result):
    return result[["label", "confidence"]].to_numpy().tolist()


def test_predictions_match_the_model_in_input_order(run, predict_csv, monkeypatch):
    monkeypatch.setattr("mtlcc_keras.tables.table.BUCKET_ROWS", 2)
    long, short = make_series("007"), make_series("=1+1", first="2020-02-01", seed=1)
    empty = make_series("7").assign(B08=0, B04=np.nan, NDVI=np.nan)
    result, summary = predict_csv(short[::-1], empty, long.assign(label="ignored"))
    assert list(result) == ["id", "label", "confidence"]
    assert result["id"].tolist() == ["'=1+1", "7", "007"]
    assert extract_predictions(result)[::2] == [compute_expected(run, short, 2019), compute_expected(run, long, 2019)]
    assert result.loc[1, ["label", "confidence"]].isna().all()
    assert "1 series have no valid observation" in summary


def test_only_sentinel2_bands_are_rescaled(run, predict_csv):
    rows = make_series("a")
    assert extract_predictions(predict_csv(rows.assign(B04=rows["B04"] / 1e4, B08=rows["B08"] / 1e4))[0]) == [
        compute_expected(run, rows, 2019)
    ]
    with pytest.raises(InputError, match=r"NDVI .* another scale"):
        predict_csv(rows.assign(NDVI=rows["NDVI"] / 1e4))


def test_an_id_with_several_seasons_gets_a_row_for_each(run, predict_csv):
    rows = make_series("a", last="2021-05-01")
    result, summary = predict_csv(rows, make_series("b").assign(B08=np.nan, B04=np.nan, NDVI=np.nan))
    assert result["season"].tolist()[:2] == ["2019", "2020"]
    assert extract_predictions(result)[:2] == [
        compute_expected(run, rows[:9], 2019),
        compute_expected(run, rows[11:], 2020),
    ]
    assert "2 rows lie outside the model's season" in summary
    with_season_column, _ = predict_csv(rows[:9].assign(season="early"), rows[11:].assign(season="late"))
    assert with_season_column["season"].tolist() == ["early", "late"]
    assert extract_predictions(with_season_column) == extract_predictions(result)[:2]


def test_table_outside_the_season_raises(predict_csv, tmp_path):
    with pytest.raises(InputError, match=r"(?s)240 days from 1 October.*2020-07-01 to 2020-08-01"):
        predict_csv(make_series("a", "2020-07-01", "2020-08-01"))
    with pytest.raises(InputError, match="No usable observation"):
        predict_csv(make_series("in the margin", "2020-06-01", "2020-06-01"))
    assert not (tmp_path / "out.csv").exists()


def test_l2a_model_rejects_a_table_with_b10(mtlcc, tmp_path):
    run = write_untrained_run(tmp_path / "run", kind="parcels", bands=BANDS, level="L2A")
    make_series("a", "2020-03-01").assign(B10=12).to_csv(tmp_path / "table.csv")
    command = ["predict", run.folder, tmp_path / "table.csv", "--out", tmp_path / "out.csv"]
    assert "trained on L2A" in mtlcc(*command, fails=True)
    assert "Labeled 1 series" in mtlcc(*command, "--any-level")


def test_parquet_keeps_types_and_outputs_are_protected(run, tmp_path):
    table, out = tmp_path / "table.parquet", tmp_path / "out.parquet"
    make_series("=a").to_parquet(table)
    predict_table(run.folder, table, out)
    assert pd.read_parquet(out).iloc[0].tolist()[:2] == ["=a", int(compute_expected(run, make_series("=a"), 2019)[0])]
    with pytest.raises(InputError, match="overwrite"):
        predict_table(run, table, out)
    with pytest.raises(InputError, match="would replace the input"):
        predict_table(run, table, table, overwrite=True)
    make_series("a").drop(columns="B04").to_parquet(table)
    with pytest.raises(InputError, match=r"lacks the band\(s\) B04"):
        predict_table(run, table, out, overwrite=True)


@pytest.mark.parametrize("with_season_column", [False, True])
def test_until_truncates_every_season_at_the_same_month_and_day(run, tmp_path, with_season_column):
    old, new, late = (
        make_series("a"),
        make_series("b", "2021-10-01", "2022-05-01", 1),
        make_series("c", "2022-03-01", "2022-05-01"),
    )
    rows = pd.concat([old.assign(season="old"), new.assign(season="new"), late.assign(season="new")])
    rows.drop(columns=[] if with_season_column else "season").to_csv(tmp_path / "table.csv", index=False)
    outcome = predict_table(run, tmp_path / "table.csv", tmp_path / "out.csv", until="2022-01-01")
    result = pd.read_csv(tmp_path / "out.csv", dtype={"label": str})
    assert extract_predictions(result)[:2] == [
        compute_expected(run, old[:4], 2019),
        compute_expected(run, new[:4], 2021),
    ]
    assert result.label.isna().tolist() == [False, False, True]
    assert outcome.notes["rows lie after `until` and were left out"] == 4 + 4 + 3
    with pytest.raises(InputError, match="Specify a later `until`"):
        predict_table(run, tmp_path / "table.csv", tmp_path / "early.csv", until="2021-09-20")


@pytest.mark.parametrize("dtype", ["int32", "Int64", "float64", "category", "string", "object"])
@pytest.mark.parametrize("index", [None, ["id", "date"]])
def test_dataframe_predictions_equal_file_predictions(run, tmp_path, monkeypatch, dtype, index):
    monkeypatch.setattr("mtlcc_keras.tables.table.BUCKET_ROWS", 8)
    unobserved = make_series(5).assign(B08=np.nan, B04=np.nan, NDVI=np.nan)
    frame = pd.concat([make_series(9, last="2021-05-01"), unobserved, make_series(7, seed=1)]).astype({"id": dtype})
    frame.to_csv(tmp_path / "table.csv", index=False)
    outcome = predict_table(run, tmp_path / "table.csv", tmp_path / "out.parquet")
    expected = pd.read_parquet(tmp_path / "out.parquet")
    with pytest.warns(UserWarning, match="1 of 4 series have no valid observation"):
        result = predict_table(run, frame.set_index(index) if index else frame)
    assert result["id"].astype(int).tolist() == [9, 9, 5, 7]
    assert result["id"].dtype == (frame.set_index(index).index.dtypes["id"] if index else frame["id"].dtype)
    pd.testing.assert_frame_equal(result.drop(columns="id"), expected.drop(columns="id"))
    assert result.attrs["notes"] == outcome.notes


@pytest.mark.filterwarnings("error:.*no valid observation")
def test_input_type_and_output_type_are_independent(run, tmp_path):
    frame = make_series("007")
    frame.to_csv(tmp_path / "table.csv", index=False)
    result = predict_table(run, tmp_path / "table.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]
    assert predict_table(run, frame, tmp_path / "out.parquet").files == [tmp_path / "out.parquet"]
    pd.testing.assert_frame_equal(result, pd.read_parquet(tmp_path / "out.parquet"))
    with pytest.raises(InputError, match=r"the DataFrame lacks the band\(s\) B04"):
        predict_table(run, frame.drop(columns="B04"))
