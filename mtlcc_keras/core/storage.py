"""The encoding of band values in a dataset's records."""

from typing import Literal

import numpy as np

from mtlcc_keras.core.records import Record


class Storage(Record):
    """The stored dtype. In uint16, 0 is missing and `value = stored + offset`. In float32, NaN is missing."""

    dtype: Literal["uint16", "float32"] = "float32"
    offset: int = 0

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Convert float `values`, in which NaN is missing, to `dtype`. Raise `ValueError` if that would be lossy."""
        if self.dtype == "float32":
            return values.astype(np.float32, copy=False)
        shifted = values - np.float32(self.offset)
        missing = np.isnan(shifted)
        stored = np.where(missing, 0, shifted.clip(1, 65535)).astype(np.uint16)
        if not ((stored == shifted) | missing).all():
            raise ValueError(f"`values` minus offset {self.offset} must be NaN or integers from 1 to 65535 for uint16")
        return stored
