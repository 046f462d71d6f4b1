"""Mapping attention weights from a layer's time steps to an example's dates."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Attention:
    """The attention weights of one layer.

    Attributes:
        received: `(batch, dates, [rows, columns,] heads)`, the weight of each date. Sums to 1 over the dates.
        uniform: `(batch, dates, [rows, columns])`, the value of `received` if all time steps had equal weights.
        pairwise_weights: For self-attention, `(batch, heads, query, key)` over the layer's time steps.
        resampling_matrix: `(batch, steps, dates)`, the contribution of each date to each time step.
    """

    received: np.ndarray
    uniform: np.ndarray
    pairwise_weights: np.ndarray | None = None
    resampling_matrix: np.ndarray | None = None

    def compute_date_matrices(self, example_index: int) -> np.ndarray | None:
        """Return `(heads, query, key)` over dates. A row sums to 1, or to 0 for a date that the layer does not use."""
        if self.pairwise_weights is None or self.resampling_matrix is None:
            return None
        resampling_matrix = self.resampling_matrix[example_index]
        return normalize_weights(resampling_matrix, axis=0).T @ self.pairwise_weights[example_index] @ resampling_matrix


def normalize_weights(weights: np.ndarray, axis: int = 1) -> np.ndarray:
    """Scale `weights` to a sum of 1 along `axis`. All-zero slices remain zero."""
    total = weights.sum(axis, keepdims=True)
    return weights / np.where(total > 0, total, 1)


def map_attention_to_dates(weights: np.ndarray, valid: np.ndarray, resampling_matrix: np.ndarray | None) -> Attention:
    """Map a layer's weights from its time steps to the dates.

    Args:
        weights: `(batch, steps)`, `(batch, heads, query, key)` or, for tiles, `(batch, dates, rows, columns, heads)`.
        valid: `(batch, dates, [rows, columns])`.
        resampling_matrix: `(batch, steps, dates)`, or None if the time steps are the dates.
    """
    if valid.ndim > 2:
        return Attention(weights * valid[..., None], normalize_weights(valid.astype(np.float32)))
    if resampling_matrix is None:
        resampling_matrix = np.eye(valid.shape[1], dtype=np.float32)
    resampling_matrix = resampling_matrix * valid[:, None]
    step_weights = normalize_weights(resampling_matrix.sum(axis=2))
    uniform = np.einsum("bs,bsd->bd", step_weights, resampling_matrix)
    if weights.ndim == 2:
        return Attention(np.einsum("bs,bsd->bd", weights, resampling_matrix)[..., None], uniform)
    received = np.einsum("bq,bhqk->bhk", step_weights, weights) @ resampling_matrix
    return Attention(received.swapaxes(1, 2), uniform, weights, resampling_matrix)


def make_attention_titles(layer_names: Sequence[str]) -> dict[str, str]:
    """Map each layer name to a title, sorted by ensemble member and block. Any other name is its own title."""
    sort_keys = {}
    for name in layer_names:
        match = re.fullmatch(r"(?:member(\d+)_)?block(\d+)_attention", name)
        sort_keys[name] = (int(match[1] or 1), int(match[2])) if match else (0, 0)
    is_ensemble = any(member > 1 for member, _ in sort_keys.values())
    return {
        name: f"member {member}, " * is_ensemble + f"layer {block}" if block else name.replace("_", " ")
        for name, (member, block) in sorted(sort_keys.items(), key=lambda item: item[1])
    }
