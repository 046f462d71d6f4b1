"""TF Serving's message formats, and a REST and gRPC client."""

import dataclasses
import json
import re
import urllib.parse
from typing import Self

import grpc
import numpy as np
import requests
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config import model_server_config_pb2

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.serving.graph import SIGNATURE
from mtlcc_keras.serving.synthetic_requests import Arrays

_URL = re.compile(
    r"(?P<scheme>https?|grpcs?)://(?:(?P<login>[^/]*)@)?(?P<host>[^/@]+)(?P<prefix>(?:/[^?#]*)?)/v1/models/"
    r"(?P<name>[^/:?#]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?#]+))?(?::predict|/)?"
)


def make_rest_body(inputs: Arrays) -> str:
    """Serialize `inputs` in the REST API's columnar format, which accepts the unquoted literal NaN."""
    # Conversion through `str` gives the shortest decimal representation of a float32.
    nested_lists = {
        name: (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
        for name, value in inputs.items()
    }
    return json.dumps({"signature_name": SIGNATURE, "inputs": nested_lists}, separators=(",", ":")) + "\n"


def make_grpc_request(inputs: Arrays, model_name: str) -> predict_pb2.PredictRequest:
    return predict_pb2.PredictRequest(
        model_spec={"name": model_name, "signature_name": SIGNATURE},
        inputs={name: tf.make_tensor_proto(value) for name, value in inputs.items()},
    )


def make_warmup_record(inputs: Arrays, model_name: str) -> bytes:
    log = prediction_log_pb2.PredictionLog(predict_log={"request": make_grpc_request(inputs, model_name)})
    return log.SerializeToString()


def make_model_config(model_name: str, base_path: str) -> str:
    """Return the content of a `--model_config_file` that serves the latest version."""
    model = {"name": model_name, "base_path": base_path, "model_platform": "tensorflow"}
    config = model_server_config_pb2.ModelServerConfig(model_config_list={"config": [model]})
    return text_format.MessageToString(config)


def decode_text_output(output: np.ndarray) -> np.ndarray:
    """Decode a string tensor's UTF-8 bytes. Numeric arrays are returned unchanged."""
    return np.char.decode(output.astype(bytes), "utf-8") if output.dtype == object else output


class InvalidRequestError(Exception):
    """The server rejected a request with HTTP 400 or `INVALID_ARGUMENT`."""


class ServerUnavailableError(Exception):
    """The server is unreachable, or returned neither a prediction nor an invalid-request error."""


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """The components of a model's URL, still percent-encoded. `str` and `repr` omit the login."""

    scheme: str
    login: str | None = dataclasses.field(repr=False)
    host: str
    prefix: str
    name: str
    version: str | None
    label: str | None

    @classmethod
    def parse(cls, url: str) -> Self:
        match = _URL.fullmatch(url)
        if match is None or (match["scheme"].startswith("grpc") and (match["login"] or match["prefix"])):
            raise InputError(
                "Expected a model URL, such as http://localhost:8501/v1/models/crops or "
                "grpc://localhost:8500/v1/models/crops, optionally followed by /versions/2.\n"
                f"Found: {re.sub('[^/]*@', '', url)}"
            )
        return cls(**match.groupdict())

    def __str__(self) -> str:
        version_suffix = f"/versions/{self.version}" if self.version else f"/labels/{self.label}" if self.label else ""
        return f"{self.scheme}://{self.host}{self.prefix}/v1/models/{self.name}{version_suffix}"

    def predict(self, inputs: Arrays, timeout: float) -> Arrays:
        return (self._predict_grpc if self.scheme.startswith("grpc") else self._predict_rest)(inputs, timeout)

    def _predict_rest(self, inputs: Arrays, timeout: float) -> Arrays:
        user, _, password = map(urllib.parse.unquote, (self.login or "").partition(":"))
        try:
            response = requests.post(
                f"{self}:predict",
                make_rest_body(inputs),
                headers={"Content-Type": "application/json"},
                auth=(user, password) if self.login else None,
                timeout=timeout,
            )
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise ServerUnavailableError(str(cause)) from None
        response_summary = f"HTTP {response.status_code}: {' '.join(response.text[:400].split())}"
        if response.status_code == requests.codes.bad_request:
            raise InvalidRequestError(response_summary)
        if not response.ok:
            raise ServerUnavailableError(response_summary)
        try:
            outputs = response.json()["outputs"]
            # TF Serving omits the output name if a model has only one output.
            named_outputs = outputs if isinstance(outputs, dict) else {"unnamed output": outputs}
            return {name: np.array(value) for name, value in named_outputs.items()}
        except (ValueError, KeyError, TypeError) as error:
            raise ServerUnavailableError(f"The response is not in TF Serving format. {response_summary}") from error

    def _predict_grpc(self, inputs: Arrays, timeout: float) -> Arrays:
        request = make_grpc_request(inputs, urllib.parse.unquote(self.name))
        if self.version:
            request.model_spec.version.value = int(self.version)
        elif self.label:
            request.model_spec.version_label = urllib.parse.unquote(self.label)
        options = [("grpc.max_receive_message_length", -1)]
        with (
            grpc.secure_channel(self.host, grpc.ssl_channel_credentials(), options)
            if self.scheme == "grpcs"
            else grpc.insecure_channel(self.host, options)
        ) as channel:
            try:
                response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout)
            except grpc.RpcError as error:
                is_invalid = error.code() == grpc.StatusCode.INVALID_ARGUMENT
                error_class = InvalidRequestError if is_invalid else ServerUnavailableError
                raise error_class(f"{error.code().name}: {error.details()}") from error
        return {name: decode_text_output(tf.make_ndarray(tensor)) for name, tensor in response.outputs.items()}
