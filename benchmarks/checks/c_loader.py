"""A SavedModel in TensorFlow's C++ loader and session, on which TF Serving is built, through the C API.

This module imports no TensorFlow, so that a separate process can load another release's library. Run as a program,
it reads the pickled arguments of `run_requests` from standard input and writes the pickled result.
"""

import ctypes
import importlib.util
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

_DTYPES: dict[int, Any] = {1: np.float32, 3: np.int32, 9: np.int64}
_STRING, _STRING_BYTES = 7, 24
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class StatusError(Exception):
    """A C API call failed. `code` is the gRPC status code, such as 3 for an invalid argument."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Port(ctypes.Structure):
    _fields_ = (("operation", _POINTER), ("index", ctypes.c_int))


def find_installed_library() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin
    return next(Path(spec.origin).parent.glob("libtensorflow_cc.*"))


class LoadedModel:
    """A session. `tensors` gives the graph's tensor, such as `serving_default_dates:0`, for each input and output."""

    def __init__(self, library: Path, model_directory: Path, tensors: Mapping[str, str]) -> None:
        self._library = ctypes.CDLL(str(library))
        graph, options = (
            self._call_returning_pointer("TF_NewGraph"),
            self._call_returning_pointer("TF_NewSessionOptions"),
        )
        tags = (ctypes.c_char_p * 1)(b"serve")
        self._session = self._call_with_status(
            "TF_LoadSessionFromSavedModel", options, None, bytes(model_directory), tags, 1, graph, None
        )
        self._ports = {}
        for name, tensor in tensors.items():
            operation, index = tensor.split(":")
            self._ports[name] = _Port(
                self._call_returning_pointer("TF_GraphOperationByName", graph, operation.encode()), int(index)
            )

    def __call__(self, inputs: Arrays) -> Arrays:
        names = [name for name in self._ports if name not in inputs]
        feeds = (_POINTER * len(inputs))(*map(self._make_tensor, inputs.values()))
        results = (_POINTER * len(names))()
        try:
            input_arguments = (self._make_port_array(list(inputs)), feeds, len(inputs))
            output_arguments = (self._make_port_array(names), results, len(names))
            self._call_with_status(
                "TF_SessionRun", self._session, None, *input_arguments, *output_arguments, None, 0, None
            )
            return {name: self._read_tensor(_POINTER(tensor)) for name, tensor in zip(names, results, strict=True)}
        finally:
            for tensor in (*feeds, *results):
                self._call("TF_DeleteTensor", None, _POINTER(tensor))

    def _make_port_array(self, names: Sequence[str]) -> ctypes.Array[_Port]:
        return (_Port * len(names))(*(self._ports[name] for name in names))

    def _make_tensor(self, array: np.ndarray) -> ctypes.c_void_p:
        [code] = [code for code, dtype in _DTYPES.items() if dtype == array.dtype]
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        tensor = self._call_returning_pointer("TF_AllocateTensor", code, shape, array.ndim, _SIZE(array.nbytes))
        ctypes.memmove(self._call_returning_pointer("TF_TensorData", tensor), array.tobytes(), array.nbytes)
        return tensor

    def _read_tensor(self, tensor: ctypes.c_void_p) -> np.ndarray:
        rank, code = self._call("TF_NumDims", ctypes.c_int, tensor), self._call("TF_TensorType", ctypes.c_int, tensor)
        shape = [self._call("TF_Dim", ctypes.c_int64, tensor, axis) for axis in range(rank)]
        start, size = self._call("TF_TensorData", _POINTER, tensor), self._call("TF_TensorByteSize", _SIZE, tensor)
        if code != _STRING:
            return np.frombuffer(ctypes.string_at(start, size), _DTYPES[code]).reshape(shape)
        texts = [
            ctypes.string_at(
                self._call_returning_pointer("TF_StringGetDataPointer", text),
                self._call("TF_StringGetSize", _SIZE, text),
            )
            for text in map(_POINTER, range(start, start + size, _STRING_BYTES))
        ]
        return np.array([text.decode() for text in texts]).reshape(shape)

    def _call_with_status(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        status = self._call_returning_pointer("TF_NewStatus")
        try:
            result = self._call_returning_pointer(name, *arguments, status)
            if code := self._call("TF_GetCode", ctypes.c_int, status):
                raise StatusError(code, self._call("TF_Message", ctypes.c_char_p, status).decode())
            return result
        finally:
            self._call("TF_DeleteStatus", None, status)

    def _call_returning_pointer(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        return _POINTER(self._call(name, _POINTER, *arguments))

    def _call(self, name: str, return_type: Any, *arguments: Any) -> Any:
        function = self._library[name]
        function.restype = return_type
        return function(*arguments)


def run_requests(
    library: Path, model_directory: Path, tensors: Mapping[str, str], requests: list[Arrays]
) -> list[Arrays | str]:
    """Return the outputs of each request, or its error message if it was rejected."""
    model = LoadedModel(library, model_directory, tensors)
    responses: list[Arrays | str] = []
    for request in requests:
        try:
            responses.append(model(request))
        except StatusError as error:
            responses.append(str(error))
    return responses


if __name__ == "__main__":
    pickle.dump(run_requests(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
