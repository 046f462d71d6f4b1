"""Request crop classes from TF Serving over REST or gRPC. This file does not depend on mtlcc-keras; copy and adapt it.

    python serving_client.py models/crops/1/assets.extra/example_request.json --model crops
    python serving_client.py models/crops/1/assets.extra/example_request.json --model crops --grpc

REST needs numpy and requests. gRPC also needs tensorflow-serving-api, and is much faster for tiles.
"""

import argparse
import json
import urllib.parse
from pathlib import Path

import numpy as np
import requests

INPUT_DTYPES = {
    "reflectance": np.float32,  # (batch, dates, [height, width,] bands); reflectance x 10000; NaN is missing
    "dates": np.int32,  # (batch, dates); YYYYMMDD; 0 is padding
    "season_year": np.int32,  # (batch,); the year in which the season starts
}


def predict_rest(server: str, model: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    # TF Serving accepts NaN, which `json.dumps` writes and the `json=` argument of requests rejects.
    body = json.dumps({"inputs": {name: value.tolist() for name, value in inputs.items()}})
    response = requests.post(f"http://{server}/v1/models/{urllib.parse.quote(model)}:predict", body, timeout=60)
    if not response.ok:
        raise RuntimeError(response.text)
    return {name: np.array(value) for name, value in response.json()["outputs"].items()}


def predict_grpc(server: str, model: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    tensors = {name: tf.make_tensor_proto(value.astype(INPUT_DTYPES[name])) for name, value in inputs.items()}
    request = predict_pb2.PredictRequest(model_spec={"name": model}, inputs=tensors)
    # The probabilities of a large tile exceed gRPC's default limit of 4 MB.
    with grpc.insecure_channel(server, [("grpc.max_receive_message_length", -1)]) as channel:
        response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)
    outputs = {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}
    if outputs["class_id"].dtype == object:  # String labels are returned as bytes.
        outputs["class_id"] = np.vectorize(bytes.decode)(outputs["class_id"])
    return outputs


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("request", type=Path, help="a JSON file like the export's example_request.json")
    parser.add_argument("--model", required=True, help="the model's name on the server")
    parser.add_argument("--grpc", action="store_true", help="use gRPC instead of REST")
    parser.add_argument("--server", metavar="HOST:PORT", help="default: localhost:8501, or localhost:8500 for gRPC")
    options = parser.parse_args(arguments)

    nested_lists = json.loads(options.request.read_bytes())["inputs"]
    inputs = {name: np.array(nested_lists[name], dtype) for name, dtype in INPUT_DTYPES.items()}
    predict, port = (predict_grpc, 8500) if options.grpc else (predict_rest, 8501)
    outputs = predict(options.server or f"localhost:{port}", options.model, inputs)
    print("class_id:", outputs["class_id"].tolist())
    print("confidence:", outputs["confidence"].astype(float).round(3).tolist())


if __name__ == "__main__":
    main()
