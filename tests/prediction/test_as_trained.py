"""`predict` reads scenes with the run's training settings, and only those of its season."""

import datetime as dt

import numpy as np
import pytest
import rasterio

from mtlcc_keras import InputError, SceneSelection, predict, train
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.prediction.seasons import fit_season
from tests.helpers.scene_files import make_season, write_raster, write_stacks
from tests.helpers.small_runs import SMALL_SETTINGS
from tfds_builders import prepare_scenes


def test_cloud_mask_defaults_to_the_training_setting(tmp_path):
    season = make_season(24, bands=("B02", "B08"))
    images = write_stacks(season, tmp_path / "images")
    classification = np.full((24, 24), 4, np.uint8)
    classification[:5] = 9
    write_raster(tmp_path / "scl" / f"SCL_{season.dates[0]:%Y%m%d}.tif", classification)
    labels = write_raster(tmp_path / "labels.tif", np.tile(np.uint8([1, 2]), (24, 12)))
    prepare_scenes(images, labels, tmp_path / "data", selection=SceneSelection(cloud_mask=True))
    run = train(tmp_path / "data", tmp_path / "run", settings=SMALL_SETTINGS["convgru"] | {"epochs": 1})
    for selection, expected_count in ((None, 2), (SceneSelection(cloud_mask=False), 3)):
        predict(run, images, tmp_path / "map.tif", selection=selection, extras=["observations"], overwrite=True)
        with rasterio.open(tmp_path / "map.observations.tif") as raster:
            assert raster.read(1)[4:6, 0].tolist() == [expected_count, 3]


def test_scenes_mostly_outside_the_season_are_refused():
    summer = SeasonCalendar(start_month=3, start_day=1, days=190)
    winter = [dt.date(2022, 9, 20) + dt.timedelta(days) for days in range(0, 180, 15)]
    with pytest.raises(InputError, match="Most scenes"):
        fit_season(summer, winter, "scenes", None, None)
    with pytest.raises(InputError, match="would drop 9 of the 12 dates"):
        fit_season(summer, winter, "scenes", 2023, None)
    assert fit_season(summer, winter[-3:], "scenes", 2023, None).dates == tuple(winter[-3:])
    assert fit_season(summer, winter[-1:], "scenes", None, None).year == 2023
