"""The statistics of the cloud test, and the sources of cloud labels."""

import dataclasses
import types

import numpy as np
import pandas as pd
import pytest
import rasterio
from affine import Affine

from mtlcc_keras import InputError, SceneSelection, open_scenes
from mtlcc_keras.analysis.cloud_sensitivity import (
    add_cloudy_dates,
    compute_cloud_share,
    draw_control_mask,
    measure_cloud_sensitivity,
)
from mtlcc_keras.analysis.clouds import CloudRule, read_cloud_mask
from mtlcc_keras.analysis.examples import Sample
from mtlcc_keras.analysis.sample_attributions import CloudCorrelation, SampleAttributions
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.imagery.grid import WGS84, reproject_points

UTM = rasterio.CRS.from_epsg(32632)
DATES = [20200301, 20200320, 20200410, 20200501]


def make_sample(cloudy, dates=DATES, crs="", georeference=(np.nan, np.nan)):
    """Return a sample with one band: 9000 where cloudy, otherwise 1000. Every label is 0."""
    cloudy = np.array(cloudy, np.float32)
    example_count = len(cloudy)
    return Sample(
        id=np.arange(example_count).astype(str),
        season=np.full(example_count, "2020"),
        reflectance=np.where(cloudy == 1, 9000, 1000).astype(np.float32)[..., None],
        dates=np.tile(dates, (example_count, 1)).astype(np.int32),
        season_year=np.full(example_count, 2020),
        label=np.zeros((example_count, *cloudy.shape[2:]), int),
        cloudy=cloudy,
        crs=np.full(example_count, crs),
        georeference=np.broadcast_to(georeference, (example_count, np.shape(georeference)[-1])),
    )


def test_cloud_share_weights_parcels_equally_and_ignores_unlabeled_dates():
    cloudy = np.array([[1, 0, 0, 0], [1, 0, np.nan, np.nan], [1, 0, 0, 0]])
    weights = np.array([[10, 30, 30, 30], [0.3, 0.7, 5, 5], [0, 0, 0, 0]])
    share = compute_cloud_share("gradient", weights, np.ones((3, 4)), cloudy)
    assert (share.share, share.even, share.ratio) == pytest.approx((0.2, 0.375, 0.2 / 0.375))
    assert np.isnan(share.low)


def test_confidence_interval_contains_1_for_cloud_independent_weights():
    rng = np.random.default_rng(0)
    cloudy, weights = (rng.random((200, 10)) < 0.3).astype(float), rng.random((200, 10))
    independent, reduced = (
        compute_cloud_share("", array, np.ones_like(array), cloudy) for array in (weights, weights * (1 - cloudy / 2))
    )
    assert 0.9 < independent.low < 1 < independent.high < 1.1
    assert reduced.low < reduced.ratio < reduced.high < 0.7


@pytest.mark.parametrize(("statistic", "removed", "added"), [(np.nanmin, 0, 0), (np.nanmax, 0.5, 0.5)])
def test_perturbations_change_only_a_cloud_sensitive_model(statistic, removed, added):
    def predict_batch(inputs):
        is_bright = statistic(np.where(inputs["dates"] > 0, inputs["reflectance"][..., 0], np.nan), axis=1) > 5000
        return {"probabilities": np.eye(2)[is_bright.astype(int)]}

    sample = make_sample([[1, 0, 0, 0], [0, 0, 0, 0]])
    cells = pd.DataFrame(columns=["layer", "signal", "cell", "correlation"], dtype=float)
    attributions = SampleAttributions(np.ones((2, 4), bool), None, {}, {}, cells)
    run = types.SimpleNamespace(predictor=predict_batch)
    cloud_test = measure_cloud_sensitivity(run, sample, attributions, "a rule", None)
    changes = {change.name: change for change in cloud_test.changes}
    assert (changes["cloudy dates removed"].changed, changes["cloudy dates added"].changed) == (removed, added)
    assert (changes["as they are"].accuracy, changes["cloudy dates removed"].accuracy) == (1 - removed, 1)
    clear_attributions = dataclasses.replace(attributions, valid=attributions.valid[:1])
    assert measure_cloud_sensitivity(run, sample[[1]], clear_attributions, "a rule", None) is None


def test_control_mask_matches_cloud_count_and_added_dates_are_new_and_cloudy():
    rng = np.random.default_rng(0)
    cloudy = rng.choice([0, 1, np.nan], (5, 4, 2, 2))
    dropped = draw_control_mask(cloudy, rng)
    np.testing.assert_array_equal(dropped.sum(axis=1), (cloudy == 1).sum(axis=1))
    assert set(cloudy[dropped]) == {0, 1}
    extended = add_cloudy_dates(make_sample(cloudy), cloudy, rng)
    assert set(np.nan_to_num(extended["reflectance"][:, 4:]).flat) == {0, 9000}
    assert extended["dates"].shape == (5, 5)
    assert all(DATES[0] < date < DATES[-1] and date not in DATES for date in extended["dates"][:, 4])


def test_batched_correlation_equals_pearson_correlation():
    rng = np.random.default_rng(0)
    cloudy = rng.choice([0, 1, np.nan], (6, 20))
    values = rng.normal(size=(6, 20, 1, 3)) * [1, 1, 0] + np.nan_to_num(cloudy)[..., None, None] * [2, -1, 0]
    correlation = CloudCorrelation()
    for rows in (slice(2), slice(2, None)):
        correlation.add_batch(values[rows], cloudy[rows])
    known = ~np.isnan(cloudy)
    expected = [np.corrcoef(values[known][:, 0, cell], cloudy[known])[0, 1] for cell in (0, 1)]
    np.testing.assert_allclose(correlation.compute_coefficients(), [*expected, np.nan])


@pytest.fixture
def mask_directory(tmp_path):
    """At 20 m, for the first two dates: cloud and vegetation over shadow and no data, then all vegetation."""
    (tmp_path / "scl").mkdir()
    georeference = {"crs": UTM, "transform": Affine(20, 0, 500_000, 0, -20, 5e6)}
    for date, classes in zip(DATES, ([[9, 4], [3, 0]], [[4, 4], [4, 4]]), strict=False):
        with rasterio.open(
            tmp_path / f"scl/SCL_{date}.tif", "w", "GTiff", 2, 2, 1, dtype="uint8", **georeference
        ) as file:
            file.write(np.array([classes], np.uint8))
    return tmp_path / "scl"


def test_cloud_mask_is_sampled_at_pixel_and_parcel_centers(mask_directory):
    tile = make_sample(np.zeros((1, 4, 4, 4)), crs="EPSG:32632", georeference=(500_010, 10, 0, 5e6, 0, -10))
    cloudy = read_cloud_mask(mask_directory, tile)[0]
    np.testing.assert_array_equal(cloudy[0, ::2], [[1, 0, 0, np.nan], [1, np.nan, np.nan, np.nan]])
    assert (cloudy[1, :, :3] == 0).all()
    assert np.isnan(cloudy[2:]).all()
    coordinates = np.column_stack(reproject_points(UTM, WGS84, np.array([500_010.0, 500_030]), np.full(2, 4_999_990.0)))
    parcels = make_sample(np.zeros((2, 4)), crs="EPSG:4326", georeference=coordinates)
    np.testing.assert_array_equal(read_cloud_mask(mask_directory, parcels)[:, :2], [[1, 0], [0, 0]])


def test_cloud_mask_rejects_missing_or_uncovered_coordinates(mask_directory):
    with pytest.raises(InputError, match="requires coordinates"):
        read_cloud_mask(mask_directory, make_sample(np.zeros((1, 4))))
    with pytest.raises(InputError, match=r"covers none.*\n.*from 2020-03-01 to 2020-05-01"):
        read_cloud_mask(mask_directory, make_sample(np.zeros((1, 4)), crs="EPSG:4326", georeference=(10.0, 50.0)))


def test_real_cloud_mask_matches_scene_reader_masking(real_data):
    images, window = real_data / "flanders/patch_2019/images", rasterio.windows.Window(5, 9, 12, 12)
    unmasked, masked = (open_scenes(images, SceneSelection(cloud_mask=mask), bands=["B02"]) for mask in (False, True))
    georeference = unmasked.grid.crop_to_window(window).transform.to_gdal()
    tile = make_sample(
        np.zeros((1, len(unmasked.dates), 12, 12)), encode_dates(unmasked.dates), str(unmasked.grid.crs), georeference
    )
    is_present, dropped = ~np.isnan(unmasked.read(window)[..., 0]), np.isnan(masked.read(window)[..., 0])
    assert 0.2 < dropped[is_present].mean() < 0.8
    np.testing.assert_array_equal(read_cloud_mask(images, tile)[0][is_present] == 1, dropped[is_present])
    with pytest.raises(InputError, match="has none"):
        read_cloud_mask(real_data / "slovenia-ndvi/images", tile)


@pytest.mark.parametrize("text", ["B02", "B02<5", ">5", "B02>", "B02>nan", "B02>=5"])
def test_cloud_rule_rejects_invalid_syntax(text):
    with pytest.raises(InputError, match="BAND>VALUE"):
        CloudRule.parse(text)


def test_cloud_rule_returns_nan_for_missing_values():
    rule = CloudRule.parse("b2 > 0.4")
    assert rule.is_applicable(["B02"])
    np.testing.assert_array_equal(rule.classify_values(np.array([0.4, 0.5, np.nan])), [0, 1, np.nan])
