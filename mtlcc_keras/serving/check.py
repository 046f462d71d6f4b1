"""Comparison of the outputs of a SavedModel or a server with those of the run."""

import dataclasses
import time
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.runs.predictor import run_inference
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.serving.client import Endpoint, InvalidRequestError, ServerUnavailableError
from mtlcc_keras.serving.graph import get_class_ids
from mtlcc_keras.serving.synthetic_requests import Arrays, make_edge_case_request, make_example_request

_DATE_COUNTS = (1, 6, 23)
_REQUEST_TIMEOUT_SECONDS = 60
_RETRY_INTERVAL_SECONDS = 1


class OutputMismatchError(Exception):
    """The outputs of a SavedModel or a server differ from those of the run."""


def compare_outputs(run: Run, request: Arrays, response: Arrays, tolerance: float) -> float:
    """Return the maximum absolute difference between the probabilities in `response` and those of `run` on the CPU.

    Raises:
        OutputMismatchError: The output shapes differ, fewer than the model's `min_agreement_fraction` of the
            predictions are within `tolerance`, or `confidence` or `class_id` contradict `probabilities`.
    """
    with tf.device("CPU"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using a softmax")  # Attention over a single date.
        inputs = {name: tf.constant(value) for name, value in request.items()}
        expected = run_inference(run.model, inputs)["probabilities"].numpy()
    label_shape = expected.shape[:-1]
    expected_shapes = {"class_id": label_shape, "confidence": label_shape, "probabilities": expected.shape}
    if (actual_shapes := {name: response[name].shape for name in sorted(response)}) != expected_shapes:
        raise OutputMismatchError(
            f"Expected the outputs: {_format_shapes(expected_shapes)}\nFound: {_format_shapes(actual_shapes)}"
        )

    probabilities = response["probabilities"]
    differences = np.abs(probabilities - expected).max(axis=-1)
    if not np.quantile(differences, run.info.recipe.definition.min_agreement_fraction) <= tolerance:
        raise OutputMismatchError(
            f"The probabilities differ by up to {differences.max():.2g}; the tolerance is {tolerance:g}."
        )

    confidence = probabilities.max(axis=-1, keepdims=True)
    if not np.allclose(response["confidence"], confidence[..., 0], rtol=0, atol=tolerance):
        raise OutputMismatchError("The confidence output is not the maximum of the probabilities output.")
    class_ids, actual_ids = get_class_ids(run.info.classes), response["class_id"]
    is_argmax = np.concatenate([(probabilities == confidence) & (confidence > 0), confidence == 0], axis=-1)
    is_correct = (is_argmax & (actual_ids.astype(object)[..., None] == class_ids.astype(object))).any(axis=-1)
    if not is_correct.all():
        actual_id, expected_id = actual_ids[~is_correct][0].item(), class_ids[is_argmax[~is_correct][0]][0].item()
        raise OutputMismatchError(f"Expected class_id {expected_id!r}, got {actual_id!r}.")
    return float(differences.max())


def _format_shapes(shapes: dict[str, tuple[int, ...]]) -> str:
    return format_list(f"{name} {shape}" for name, shape in shapes.items())


@dataclasses.dataclass(frozen=True)
class ServerCheck:
    """The result of a successful `check_server` call.

    Attributes:
        url: The model's URL, without credentials.
        run: The run directory.
        dates: The number of dates in each request.
        difference: The maximum absolute difference between a served probability and that of the run.
    """

    url: str
    run: str
    dates: tuple[int, ...]
    difference: float

    def __str__(self) -> str:
        return (
            f"{self.url} matches the run {self.run}.\n"
            f"Requests with {', '.join(map(str, self.dates))} dates, missing values and padding return the same "
            f"classes; probabilities differ by at most {self.difference:.1e}.\nA wrong band count is rejected."
        )


def check_server(run: Run | Path | str, url: str, *, tolerance: float = 1e-3, wait: float = 0) -> ServerCheck:
    """Send synthetic requests to a TF Serving model, and check that its outputs match those of `run`.

    Args:
        run: The exported run, or its directory.
        url: `http://HOST:8501/v1/models/NAME`, optionally followed by `/versions/N` or `/labels/LABEL`. The schemes
            `https`, `grpc` and `grpcs` have the same form.
        tolerance: The maximum absolute difference in a probability.
        wait: The timeout in seconds for retrying a failed check, while the server starts or loads a new version.

    Returns:
        The result, with the maximum difference in a probability as `difference`.

    Raises:
        InputError: `url` is invalid, the server is unavailable, its outputs differ from those of `run`, or it accepts
            a wrong band count.

    Example:
        ```python
        result = mtlcc_keras.check_server("run", "http://localhost:8501/v1/models/crops", wait=60)
        print(result.difference)
        ```
    """
    endpoint, run = Endpoint.parse(url), load_run(run)
    deadline = time.monotonic() + wait
    while True:
        try:
            return _check_endpoint(run, endpoint, tolerance)
        except InputError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _check_endpoint(run: Run, endpoint: Endpoint, tolerance: float) -> ServerCheck:
    differences = []
    try:
        for date_count in _DATE_COUNTS:
            request = make_edge_case_request(run.info, date_count)
            response = endpoint.predict(request, _REQUEST_TIMEOUT_SECONDS)
            differences.append(compare_outputs(run, request, response, tolerance))
        request, band_count = make_example_request(run.info), len(run.info.bands)
        band_indices = [0] if band_count > 1 else [0, 0]  # A single band could broadcast.
        if _is_accepted(endpoint, request | {"reflectance": request["reflectance"][..., band_indices]}):
            raise OutputMismatchError(f"The server accepts {len(band_indices)} band(s), but the run has {band_count}.")
    except ServerUnavailableError as error:
        raise InputError(
            f"{endpoint} is unavailable.\n{error}\nCheck that the server is running, the model name and version, and "
            "the port: usually 8501 for http and 8500 for grpc. Set `wait` to retry while the server starts."
        ) from error
    except (InvalidRequestError, OutputMismatchError) as error:
        raise InputError(
            f"{endpoint} does not match the run {run.folder}.\n{error}\nIf it serves another run, export this one or "
            "append /versions/N to the URL. A server on a GPU can require a higher `tolerance`."
        ) from error
    return ServerCheck(str(endpoint), str(run.folder), _DATE_COUNTS, max(differences))


def _is_accepted(endpoint: Endpoint, request: Arrays) -> bool:
    try:
        endpoint.predict(request, _REQUEST_TIMEOUT_SECONDS)
    except InvalidRequestError:
        return False
    return True
