import json
import logging
import traceback

import numpy as np
import pytest
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import open_scenes, rasters
from tests.helpers.range_server import serve_files
from tests.helpers.scene_files import make_season, write_stac, write_stacks

SEASON = make_season(384, dates=1, bands=("B02",))
TILED = {"tiled": True, "blockxsize": 64, "blockysize": 64}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(rasters, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_files(tmp_path) as server:
        write_stac(SEASON, tmp_path, f"{server.url}/assets", **TILED)
        yield server


def test_only_the_blocks_of_a_window_are_fetched(server, tmp_path):
    stack = open_scenes(f"{server.url}/items.json")
    np.testing.assert_array_equal(stack.read(Window(200, 200, 20, 20)), SEASON.expected()[:, 200:220, 200:220])
    assert (stack.local_paths, stack.block_shape) == (None, (64, 64))
    assert 0 < server.count_sent_bytes() < (tmp_path / "assets/091-B02.tif").stat().st_size / 4


@pytest.mark.parametrize("fault", ["503", "404", "truncate", "disconnect"])
def test_failed_read_is_retried(server, fault):
    server.inject_faults(fault, 2)
    stack = open_scenes(f"{server.url}/items.json")
    server.inject_faults(fault, 2)
    np.testing.assert_array_equal(stack.read(stack.grid.window), SEASON.expected())
    assert server.count_remaining_faults() == 0


def test_failed_open_is_retried(server, tmp_path):
    server.inject_faults("503", 2)
    assert open_scenes(tmp_path / "items.json").grid.width == 384
    assert server.count_remaining_faults() == 0


@pytest.mark.parametrize("fault", ["503", "truncate"])
def test_persistent_failure_raises(server, fault, tmp_path):
    stack = open_scenes(tmp_path / "items.json")
    server.inject_faults(fault, 1000)
    with pytest.raises(InputError, match=r"Cannot read http://127\.0\.0\.1:\d+/assets/091-B02\.tif"):
        stack.read(stack.grid.window)
    server.inject_faults(fault, 0)
    np.testing.assert_array_equal(stack.read(stack.grid.window), SEASON.expected())


def test_remote_links_in_a_scene_directory_are_ignored(server, tmp_path):
    directory = write_stacks(SEASON, tmp_path / "scenes")
    (tmp_path / "items.json").rename(directory / "items.json")
    links = [{"rel": "child", "href": f"{server.url}/child.json"}]
    (directory / "catalog.json").write_text(json.dumps({"type": "Catalog", "stac_version": "1.0.0", "links": links}))
    assert open_scenes(directory).local_paths == (directory / "S2_20210401.tif",)
    assert server.count_sent_bytes() == 0


def test_remote_collection_is_paginated(server, tmp_path):
    page = {"type": "FeatureCollection", "features": [], "links": [{"rel": "next", "href": "items.json"}]}
    (tmp_path / "first.json").write_text(json.dumps(page))
    assert open_scenes(f"{server.url}/first.json").dates == SEASON.dates
    with pytest.raises(InputError, match="Found no scenes"):
        open_scenes(tmp_path / "first.json")
    with pytest.raises(InputError, match="has to be STAC JSON"):
        open_scenes(f"{server.url}/assets/091-B02.tif")


@pytest.mark.parametrize("failure", ["missing", "not STAC", "no scenes", "no band", "missing asset", "truncated asset"])
def test_errors_and_logs_never_show_credentials(server, failure, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    query, asset = "?user=SECRET&sig=SECRET/SECRET%3D", tmp_path / "assets/091-B02.tif"
    items = (tmp_path / "items.json").read_text().replace(".tif", f".tif{query}").replace("://", "://SECRET:SECRET@")
    documents = {"not STAC": "{}", "no scenes": '{"type": "Catalog"}'}
    (tmp_path / "items.json").write_text(documents.get(failure, items))
    if failure == "truncated asset":
        asset.write_bytes(asset.read_bytes()[:100_000])
    elif failure.startswith("missing"):
        (asset if failure == "missing asset" else tmp_path / "items.json").unlink()
    with pytest.raises(InputError, match=r"127\.0\.0\.1") as raised:
        stack = open_scenes(f"{server.url}/items.json{query}", bands=["B03" if failure == "no band" else "B02"])
        stack.read(stack.grid.window)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value) + caplog.text
