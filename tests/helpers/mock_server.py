"""A mock TF Serving on loopback: its documented REST and gRPC Predict formats, backed by a real C++ session."""

import contextlib
import http.server
import json
import re
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from benchmarks.checks.c_loader import LoadedModel, StatusError, find_installed_library
from benchmarks.checks.serving_parity import parse_rest_inputs, read_tensor_names

ROUTE = re.compile(r"/v1/models/([^/:]+)(?:/versions/(\d+)|/labels/([^/:]+))?:predict")
GRPC_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
NOT_FOUND = 5
HTTP_STATUS = {3: 400, NOT_FOUND: 404}


def load_saved_model(version):
    return LoadedModel(find_installed_library(), version, read_tensor_names(version))


class MockServer(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Serves one model directory. `models` maps each version to a predict function, which a test can replace."""

    def __init__(self, model_directory):
        self.model_directory = model_directory
        self.models = {int(version.name): load_saved_model(version) for version in model_directory.iterdir()}
        self.labels = {}
        self.hosts = {}

    def get_url(self, scheme):
        return f"{scheme}://{self.hosts[scheme]}/v1/models/{urllib.parse.quote(self.model_directory.name)}"

    def resolve_version(self, name, version, label):
        version_number = self.labels.get(label) if label else int(version or max(self.models))
        if name != self.model_directory.name or version_number not in self.models:
            raise StatusError(NOT_FOUND, f"Servable not found for request: Latest({name})")
        return version_number

    def Predict(self, request, context):
        spec = request.model_spec
        try:
            model = self.models[self.resolve_version(spec.name, spec.version.value, spec.version_label)]
            outputs = model({name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()})
        except StatusError as error:
            context.abort(GRPC_STATUS_CODES[error.code], str(error))
        return predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(outputs[name]) for name in outputs})

    def predict_rest(self, path, body):
        if not (route := ROUTE.fullmatch(path)):
            return 400, {"error": f"Malformed request: POST {path}"}
        try:
            version_number = self.resolve_version(urllib.parse.unquote(route[1]), route[2], route[3])
            outputs = self.models[version_number](parse_rest_inputs(self.model_directory / str(version_number), body))
        except StatusError as error:
            return HTTP_STATUS[error.code], {"error": str(error)}
        nested_lists = {name: value.tolist() for name, value in outputs.items()}
        return 200, {"outputs": nested_lists if len(nested_lists) > 1 else nested_lists.popitem()[1]}


@contextlib.contextmanager
def serve_model(model_directory):
    mock = MockServer(model_directory)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            mock.authorization = self.headers["Authorization"]
            status, response = mock.predict_rest(self.path, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response, indent=4, ensure_ascii=False).encode())

        def log_message(self, *arguments):
            pass

    grpc_server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(mock, grpc_server)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as rest_server:
        mock.hosts = {
            "http": f"127.0.0.1:{rest_server.server_port}",
            "grpc": f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}",
        }
        grpc_server.start()
        threading.Thread(target=rest_server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield mock
        finally:
            rest_server.shutdown()
            grpc_server.stop(None)
