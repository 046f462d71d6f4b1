"""The cloud test: the attribution share of cloudy dates, and the effect of removing or adding such dates."""

import datetime as dt
from collections.abc import Callable, Iterator

import numpy as np

from mtlcc_keras.analysis.attention import normalize_weights
from mtlcc_keras.analysis.examples import Sample
from mtlcc_keras.analysis.result import CloudCell, CloudChange, CloudShare, CloudTest
from mtlcc_keras.analysis.sample_attributions import SampleAttributions
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.seasons import decode_date, encode_dates
from mtlcc_keras.runs.run import Run

ADDED_DATE_FRACTION = 0.25
_RANDOM_TRIAL_COUNT = 3
_BOOTSTRAP_COUNT = 1000
_MIN_BOOTSTRAP_EXAMPLES = 5
_MAX_REPORTED_CELLS = 10

Inputs = dict[str, np.ndarray]


def measure_cloud_sensitivity(
    run: Run,
    sample: Sample,
    attributions: SampleAttributions,
    source: str,
    compute_control: Callable[[], SampleAttributions],
) -> CloudTest | None:
    """Run the cloud test. Return None unless `sample` has both cloudy and clear valid observations.

    Args:
        run: The run to test.
        sample: The examples, with cloud labels.
        attributions: Those of `run` for `sample`.
        source: A description of the source of the cloud labels.
        compute_control: Returns the attributions of the untrained model. Only called for a differentiable model.
    """
    cloudy = np.where(attributions.valid, sample.cloudy, np.nan)
    if not ((cloudy == 1).any() and (cloudy == 0).any()):
        return None
    rng, trials = np.random.default_rng(0), range(_RANDOM_TRIAL_COUNT)
    perturbations = {
        "as they are": [sample.inputs],
        "cloudy dates removed": [remove_observations(sample, cloudy == 1)],
        "as many random dates removed": (remove_observations(sample, draw_control_mask(cloudy, rng)) for _ in trials),
        "cloudy dates added": (add_cloudy_dates(sample, cloudy, rng) for _ in trials),
    }
    baseline, changes = run.predictor(sample.inputs)["probabilities"], []
    for name, variants in perturbations.items():
        effects = [
            _compare_predictions(baseline, run.predictor(inputs)["probabilities"], sample.label) for inputs in variants
        ]
        changed, shift, accuracy = np.mean(effects, axis=0)
        changes.append(CloudChange(name=name, changed=changed, probability_shift=shift, accuracy=accuracy))
    cells = attributions.cell_correlations.drop_duplicates(["layer", "cell"]).head(_MAX_REPORTED_CELLS)
    control = attributions if attributions.gradient_magnitude is None else compute_control()
    share_pairs = zip(_compute_all_shares(attributions, cloudy), _compute_all_shares(control, cloudy), strict=True)
    return CloudTest(
        source=source,
        observations=(~np.isnan(cloudy)).sum(),
        unknown=(attributions.valid & np.isnan(cloudy)).sum(),
        cloudy_share=np.nanmean(cloudy, dtype=np.float64),
        shares=tuple(share.model_copy(update={"untrained": untrained.ratio}) for share, untrained in share_pairs),
        changes=tuple(changes),
        cells=tuple(CloudCell(**row) for row in cells.to_dict("records")),
        untrained_correlation=control.cell_correlations.correlation.abs().max(),
    )


def compute_cloud_share(
    name: str, weights: np.ndarray, uniform: np.ndarray, cloudy: np.ndarray, head: int | None = None
) -> CloudShare:
    """Compare the share of `weights` on cloudy dates with that of `uniform`.

    All arrays are `(examples, dates, [pixels])`. Pixels and parcels are weighted equally.
    """
    normalized = [normalize_weights(np.where(np.isnan(cloudy), 0, array)) for array in (weights, uniform)]
    is_included = normalized[0].any(axis=1) & normalized[1].any(axis=1)
    cloud_shares = [np.sum(array * (cloudy == 1), axis=1, dtype=np.float64) * is_included for array in normalized]
    sums = np.array([array.reshape(len(cloudy), -1).sum(axis=1) for array in cloud_shares])
    sums = sums[:, is_included.reshape(len(cloudy), -1).any(axis=1)]
    low = high = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        share, expected = sums.sum(axis=1) / is_included.sum()
        if np.count_nonzero(sums[1]) >= _MIN_BOOTSTRAP_EXAMPLES:
            resamples = np.random.default_rng(0).integers(sums.shape[1], size=(_BOOTSTRAP_COUNT, sums.shape[1]))
            low, high = np.nanquantile(np.divide(*sums[:, resamples].sum(axis=2)), [0.025, 0.975])
        return CloudShare(name=name, head=head, share=share, even=expected, ratio=share / expected, low=low, high=high)


def remove_observations(sample: Sample, mask: np.ndarray) -> Inputs:
    """Return the model inputs with NaN reflectance where `mask` is true."""
    return sample.inputs | {"reflectance": np.where(mask[..., None], np.float32(np.nan), sample.reflectance)}


def draw_control_mask(cloudy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Select, for each pixel or parcel, as many random dates with a cloud label as it has cloudy dates.

    All pixels of a tile use the same permutation of the dates.
    """
    sort_keys = rng.random(cloudy.shape[:2]).reshape(*cloudy.shape[:2], *[1] * (cloudy.ndim - 2))
    ranks = np.where(np.isnan(cloudy), np.inf, sort_keys).argsort(axis=1).argsort(axis=1)
    return ranks < (cloudy == 1).sum(axis=1, keepdims=True)


def add_cloudy_dates(sample: Sample, cloudy: np.ndarray, rng: np.random.Generator) -> Inputs:
    """Extend each series by `ADDED_DATE_FRACTION` with cloudy observations of `sample`, on unused days in its range.

    A tile receives only the cloudy pixels of an image. Images are sampled in proportion to their cloudy pixel count.
    """
    cloudy_counts = (cloudy == 1).reshape(*cloudy.shape[:2], -1).sum(axis=2)
    added_counts = np.ceil(ADDED_DATE_FRACTION * (sample.dates > 0).sum(axis=1)).astype(int)
    flat_indices = rng.choice(
        cloudy_counts.size, (len(sample), added_counts.max()), p=cloudy_counts.ravel() / cloudy_counts.sum()
    )
    source_indices = np.unravel_index(flat_indices, cloudy_counts.shape)
    values = np.where((cloudy[source_indices] == 1)[..., None], sample.reflectance[source_indices], np.float32(np.nan))
    added_dates = np.zeros(flat_indices.shape, np.int32)
    for row, dates, added_count in zip(added_dates, sample.dates, added_counts, strict=True):
        used_days = [decode_date(date).toordinal() for date in dates[dates > 0]]
        new_days = rng.permutation(np.setdiff1d(np.arange(min(used_days), max(used_days)), used_days))[:added_count]
        row[: len(new_days)] = encode_dates(map(dt.date.fromordinal, new_days))
    return sample.inputs | {
        "reflectance": np.concatenate([sample.reflectance, values], axis=1),
        "dates": np.concatenate([sample.dates, added_dates], axis=1),
    }


def _compute_all_shares(attributions: SampleAttributions, cloudy: np.ndarray) -> Iterator[CloudShare]:
    if attributions.gradient_magnitude is not None:
        yield compute_cloud_share("gradient", attributions.gradient_magnitude.sum(axis=-1), attributions.valid, cloudy)
    if layers := list(attributions.attention.values()):
        received = np.mean([layer.received.mean(axis=-1) for layer in layers], axis=0)
        yield compute_cloud_share("attention", received, np.mean([layer.uniform for layer in layers], axis=0), cloudy)
    for title, layer in attributions.attention.items():
        if len(layers) > 1 or layer.received.shape[-1] > 1:
            for head in range(layer.received.shape[-1]):
                yield compute_cloud_share(title, layer.received[..., head], layer.uniform, cloudy, head + 1)


def _compare_predictions(before: np.ndarray, after: np.ndarray, label: np.ndarray) -> tuple[float, float, float]:
    """Return the fraction of changed classes, the mean probability shift and the accuracy of `after`.

    A pixel or parcel that has no observation in `after` counts as changed and as incorrect.
    """
    observed = before.any(axis=-1)
    before, after, label = before[observed], after[observed], label[observed]
    old_class, new_class = before.argmax(axis=-1), np.where(after.any(axis=-1), after.argmax(axis=-1), UNLABELED)
    shift = np.abs(after - before)[np.arange(len(old_class)), old_class]
    is_correct = (new_class == label)[label != UNLABELED]
    accuracy = float(is_correct.mean()) if is_correct.size else np.nan
    return float((new_class != old_class).mean()), float(shift.mean()), accuracy
