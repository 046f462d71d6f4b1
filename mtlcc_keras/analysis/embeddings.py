"""Two-dimensional embeddings of features."""

import importlib.util
import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from mtlcc_keras.core.errors import InputError, format_list

METHOD_TITLES = {"pca": "PCA", "tsne": "t-SNE", "umap": "UMAP"}
MIN_POINT_COUNT = 5
_MAX_POINT_COUNT = 800
_MAX_COMPONENT_COUNT = 50


def resolve_methods(requested: Sequence[str] | None) -> list[str]:
    """Validate the `requested` method names. None selects all installed methods."""
    available = [name for name in METHOD_TITLES if name != "umap" or importlib.util.find_spec("umap")]
    if unknown := [name for name in requested or () if name not in METHOD_TITLES]:
        raise InputError(f"`embeddings` must be among {format_list(METHOD_TITLES)}, got {format_list(unknown)}.")
    if missing := set(requested or ()) - set(available):
        raise InputError(f"{METHOD_TITLES[missing.pop()]} is not installed. Run `pip install 'mtlcc-keras[umap]'`.")
    return [name for name in available if requested is None or name in requested]


def select_points(labels: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_POINT_COUNT` flat indices in random order. The largest classes are subsampled first."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))
    classes = labels.ravel()[indices]
    rank_in_class = np.zeros(len(indices), int)
    for label in np.unique(classes):
        rank_in_class[classes == label] = np.arange(np.sum(classes == label))
    return indices[np.sort(np.argsort(rank_in_class, kind="stable")[:_MAX_POINT_COUNT])]


def embed_features(features: np.ndarray, method: str) -> np.ndarray:
    """Reduce `(points, features)` to `(points, 2)`. t-SNE and UMAP run on the leading principal components."""
    if not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2))
    components = PCA(min(_MAX_COMPONENT_COUNT, *features.shape), random_state=0).fit_transform(features)
    components = np.pad(components, [(0, 0), (0, max(0, 2 - components.shape[1]))])
    if method == "pca":
        return components[:, :2]
    neighbor_count = (len(features) - 1) // 3
    if method == "tsne":
        return TSNE(perplexity=min(30, neighbor_count), max_iter=500, random_state=0).fit_transform(components)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # UMAP warns about optional dependencies and disconnected graphs.
        import umap

        return umap.UMAP(n_neighbors=np.clip(neighbor_count, 2, 15), random_state=0, n_jobs=1).fit_transform(components)
