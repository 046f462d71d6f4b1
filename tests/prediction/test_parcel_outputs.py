import contextlib
import resource

import pyarrow as pa
import pytest
import shapely

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.layer_copy import LayerCopy
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.vector_files import VectorLayer
from mtlcc_keras.prediction.parcels import predict_parcels
from mtlcc_keras.runs.run import Run
from tests.helpers.field_files import write_polygons
from tests.helpers.small_runs import make_run_info


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes fail as on a full disk. Python ignores the SIGXFSZ that comes with the error."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("name", ["fields.gpkg", "aoi.gpkg"])
def test_output_never_replaces_an_input(name, tmp_path):
    fields, aoi = (write_polygons(tmp_path / file, [shapely.box(0, 0, 4, 4)]) for file in ("fields.gpkg", "aoi.gpkg"))
    run, content = Run(tmp_path, make_run_info("parcels")), (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="would replace the input"):
        predict_parcels(run, tmp_path, fields, tmp_path / name, selection=SceneSelection(aoi=aoi), overwrite=True)
    assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("fraction", [0.1, 0.99])
def test_full_disk_raises_a_short_os_error(fraction, tmp_path):
    shapes = [shapely.box(x, 0, x + 1, 1) for x in range(2000)]
    layer_copy = LayerCopy(VectorLayer(write_polygons(tmp_path / "a.gpkg", shapes), "a"))
    columns = {"label": pa.array(range(len(shapes)))}
    layer_copy.write_geopackage(tmp_path / "complete.gpkg", columns, "")
    byte_count = int(fraction * (tmp_path / "complete.gpkg").stat().st_size)
    with pytest.raises(OSError, match="File too large") as caught, limit_file_size(byte_count):
        layer_copy.write_geopackage(tmp_path / "truncated.gpkg", columns, "")
    assert len(str(caught.value)) < 300
