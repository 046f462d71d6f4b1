import pytest

from mtlcc_keras import export
from mtlcc_keras.core.classes import CropClass
from tests.helpers.small_runs import write_untrained_run


@pytest.fixture(scope="session")
def parcel_export(tmp_path_factory):
    """A run with string labels and a non-Sentinel-2 band, and its export in a directory with quotes and umlauts."""
    directory = tmp_path_factory.mktemp("parcels")
    classes = [CropClass(id=label, name=label.upper()) for label in ("Rübe", "a label of more than 24 bytes", "7")]
    bands = ("B04", "B08", "B11", "NDVI")
    run = write_untrained_run(
        directory / "run", kind="parcels", model="tempcnn", classes=classes, bands=bands, level="L2A"
    )
    return run, export(run, directory / '2025 "Süd"')


@pytest.fixture(scope="session")
def tile_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiles")
    run = write_untrained_run(directory / "run", pixel_size=10, cloud_mask=True)
    return run, export(run, directory / "crops")


@pytest.fixture(scope="session")
def run_with_other_weights(parcel_export, tmp_path_factory):
    info = parcel_export[0].info
    shared_options = {"model": info.recipe.model, "classes": info.classes, "bands": info.bands}
    return write_untrained_run(tmp_path_factory.mktemp("other"), kind="parcels", seed=1, **shared_options)
