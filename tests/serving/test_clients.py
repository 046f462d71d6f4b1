"""`check-server` and the client example, against a mock TF Serving."""

import socket

import numpy as np
import pytest

from examples import serving_client
from mtlcc_keras import InputError, check_server
from mtlcc_keras.serving import check
from mtlcc_keras.serving.synthetic_requests import make_edge_case_request
from tests.helpers.mock_server import serve_model

parametrize_scheme = pytest.mark.parametrize("scheme", ["http", "grpc"])


@pytest.fixture(scope="module")
def server(parcel_export):
    with serve_model(parcel_export[1].parent) as mock:
        yield mock


@pytest.fixture
def run(parcel_export):
    return parcel_export[0]


@parametrize_scheme
def test_matching_server_passes(mtlcc, run, server, scheme):
    url = server.get_url(scheme)
    assert f"{url} matches the run {run.folder}" in mtlcc("check-server", run.folder, url)


def test_tile_server_passes_and_band_mismatch_lists_server_bands(tile_export, run):
    with serve_model(tile_export[1].parent) as mock:
        assert check_server(tile_export[0], mock.get_url("http") + ":predict").difference < 1e-5
        with pytest.raises(InputError, match=r"does not match the run[\s\S]*B02, B03, B04, B08"):
            check_server(run, mock.get_url("grpc"))


def test_weight_mismatch_fails(mtlcc, run_with_other_weights, server):
    assert "probabilities differ by" in mtlcc(
        "check-server", run_with_other_weights.folder, server.get_url("http"), fails=True
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda response: response | {"class_id": np.char.upper(response["class_id"])}, "Expected class_id"),
        (
            lambda response: response | {"class_id": np.zeros(response["class_id"].shape, int)},
            "Expected class_id .*, got 0",
        ),
        (lambda response: response | {"confidence": response["confidence"] / 2}, "confidence"),
        (lambda response: response | {"probabilities": response["probabilities"] * np.nan}, "probabilities differ"),
        (
            lambda response: response | {"probabilities": response["probabilities"][:, :2]},
            r"Found: .*probabilities \(20, 2\)",
        ),
        (lambda response: {"logits": response["probabilities"]}, "Expected the outputs"),
    ],
)
def test_every_output_is_checked(run, server, monkeypatch, transform, message):
    model = server.models[1]
    monkeypatch.setitem(server.models, 1, lambda inputs: transform(model(inputs)))
    with pytest.raises(InputError, match=message):
        check_server(run, server.get_url("http"))


def test_server_that_broadcasts_one_band_fails(run, server, monkeypatch):
    model, ones = server.models[1], np.ones(4, np.float32)
    monkeypatch.setitem(server.models, 1, lambda inputs: model(inputs | {"reflectance": inputs["reflectance"] * ones}))
    with pytest.raises(InputError, match="accepts 1 band"):
        check_server(run, server.get_url("grpc"))


@parametrize_scheme
def test_url_selects_version_or_label(run, server, scheme, monkeypatch):
    monkeypatch.setitem(server.models, 2, None)
    monkeypatch.setitem(server.labels, "stable", 1)
    for suffix in ("/versions/1", "/labels/stable"):
        assert check_server(run, server.get_url(scheme) + suffix).url.endswith(suffix)
    with pytest.raises(InputError, match=r"is unavailable[\s\S]*Servable not found"):
        check_server(run, server.get_url(scheme) + "/versions/3")


@parametrize_scheme
def test_closed_port_reports_connection_error(mtlcc, run, scheme):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{unlistening_socket.getsockname()[1]}/v1/models/crops"
        assert "Connection refused" in mtlcc("check-server", run.folder, url, fails=True)


def test_wait_retries_until_model_is_loaded(run, server, monkeypatch):
    monkeypatch.setattr(server, "labels", {})
    monkeypatch.setattr(check.time, "sleep", lambda _: server.labels.update(late=1))
    assert check_server(run, server.get_url("http") + "/labels/late", wait=600).dates == (1, 6, 23)


def test_credentials_are_sent_and_not_printed(run, server):
    url = server.get_url("http").replace("//", "//anna:s%40cret@")
    assert "cret" not in str(check_server(run, url))
    assert server.authorization == "Basic YW5uYTpzQGNyZXQ="
    with pytest.raises(InputError, match="Expected a model URL") as error:
        check_server(run, url.partition("/v1")[0])
    assert "cret" not in str(error.value)


@parametrize_scheme
def test_example_client_returns_run_outputs(parcel_export, server, scheme, capsys):
    run, version = parcel_export
    predict = serving_client.predict_grpc if scheme == "grpc" else serving_client.predict_rest
    request = make_edge_case_request(run.info, 4)
    response, expected = predict(server.hosts[scheme], version.parent.name, request), run.probabilities(**request)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-5)
    assert response["class_id"][:3].tolist() == [*(run.info.classes[row.argmax()].id for row in expected[:2]), ""]

    options = ["--model", version.parent.name, "--server", server.hosts[scheme], *["--grpc"] * (scheme == "grpc")]
    serving_client.main([str(version / "assets.extra/example_request.json"), *options])
    assert capsys.readouterr().out.splitlines()[0] in [f"class_id: {[crop.id]}" for crop in run.info.classes]
