"""Making labeled polygons disjoint, so that no location has two labels or belongs to two examples."""

from collections import Counter, defaultdict

import numpy as np
import shapely

_MAX_PART_VERTICES = 512
_MAX_SUBDIVISION_DEPTH = 24


def make_disjoint(geometries: np.ndarray, classes: np.ndarray, sliver: float) -> tuple[np.ndarray, Counter[str]]:
    """Remove duplicates and overlaps. The result does not depend on the order of the polygons.

    An overlap of different classes is removed from both polygons. An overlap within a class goes to the smaller one.

    Args:
        geometries: Valid polygons, or None.
        classes: The class index of each polygon.
        sliver: The maximum area of an overlap that is ignored as an artefact of digitising or reprojection.

    Returns:
        The geometries, with None where no area remains, and notes.
    """
    notes: Counter[str] = Counter()
    geometries = geometries.copy()
    unique_keys = set()
    for index, wkb in enumerate(shapely.to_wkb(shapely.normalize(geometries))):
        if wkb is not None and (wkb, classes[index]) in unique_keys:
            geometries[index] = None
            notes["duplicate polygons, skipped"] += 1
        unique_keys.add((wkb, classes[index]))

    parts, polygon_indices = _subdivide(geometries)
    first, second = shapely.STRtree(parts).query(parts, predicate="intersects")
    first, second = (indices[polygon_indices[first] < polygon_indices[second]] for indices in (first, second))
    pairs, pair_indices = np.unique(
        np.column_stack([polygon_indices[first], polygon_indices[second]]), axis=0, return_inverse=True
    )
    overlap_areas = np.bincount(pair_indices, shapely.area(shapely.intersection(parts[first], parts[second])))
    is_overlap = overlap_areas > sliver
    has_conflict = classes[pairs[:, 0]] != classes[pairs[:, 1]]
    notes["overlaps within one class, counted once"] = int((is_overlap & ~has_conflict).sum())
    notes["overlaps of different classes, left unlabeled"] = int((is_overlap & has_conflict).sum())

    size_ranks = np.argsort(np.lexsort([*shapely.bounds(geometries).T[::-1], shapely.area(geometries)]))
    removed_parts = defaultdict(set)
    for pair in zip(first[is_overlap[pair_indices]], second[is_overlap[pair_indices]], strict=True):
        smaller, larger = sorted(pair, key=lambda part_index: size_ranks[polygon_indices[part_index]])
        removed_parts[polygon_indices[larger]].add(smaller)
        if classes[polygon_indices[smaller]] != classes[polygon_indices[larger]]:
            removed_parts[polygon_indices[smaller]].add(larger)
    result = geometries.copy()
    for index, part_indices in removed_parts.items():
        # One difference per polygon: each difference costs as much as all holes that the polygon already has.
        result[index] = result[index].difference(shapely.union_all(parts[sorted(part_indices)]))
    is_covered = (shapely.area(result) <= sliver) & (shapely.area(result) < shapely.area(geometries))
    result[is_covered] = None
    notes["polygons completely covered by others, skipped"] = int(is_covered.sum())
    return result, +notes


def _subdivide(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bisect complex polygons, so that an operation with a small neighbor does not visit all their vertices.

    Returns:
        The parts, and for each the index of its polygon.
    """
    parts, polygon_indices = geometries, np.arange(len(geometries))
    for _ in range(_MAX_SUBDIVISION_DEPTH):
        is_complex = shapely.get_num_coordinates(parts) > _MAX_PART_VERTICES
        if not is_complex.any():
            break
        lower, upper = np.split(shapely.bounds(parts[is_complex]), 2, axis=1)
        # The padding keeps the outer edges of the halves clear of the polygon.
        lower, upper = lower - (upper - lower) / 8, upper + (upper - lower) / 8
        is_split_axis = np.eye(2, dtype=bool)[(upper - lower).argmax(axis=1)]
        middle = (lower + upper) / 2
        boxes = [
            shapely.box(*lower.T, *np.where(is_split_axis, middle, upper).T),
            shapely.box(*np.where(is_split_axis, middle, lower).T, *upper.T),
        ]
        halves, sources = shapely.get_parts(shapely.intersection(parts[is_complex], boxes).ravel(), return_index=True)
        has_area = shapely.area(halves) > 0
        parts = np.concatenate([parts[~is_complex], halves[has_area]])
        polygon_indices = np.concatenate(
            [polygon_indices[~is_complex], np.tile(polygon_indices[is_complex], 2)[sources[has_area]]]
        )
    return parts, polygon_indices
