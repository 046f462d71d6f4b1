import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.evaluation.metrics import MetricsAccumulator, compute_scores

CLASSES = [CropClass(id=class_id, name=str(class_id)) for class_id in range(5)]


def test_scores_match_known_values():
    # Class 2 is never predicted, class 3 is only predicted, and class 4 is absent altogether.
    confusion = np.zeros((5, 5), int)
    confusion[:3, :4] = [[6, 2, 0, 0], [1, 7, 0, 2], [1, 1, 0, 0]]
    scores = compute_scores(confusion, 0.5, CLASSES)
    assert (scores.count, scores.overall_accuracy, scores.largest_class_share) == (20, 0.65, 0.5)
    assert scores.kappa == pytest.approx((0.65 - 0.41) / (1 - 0.41))
    assert scores.macro_f1 == pytest.approx((0.75 + 0.7 + 0 + 0) / 4)
    assert scores.mean_iou == pytest.approx((6 / 10 + 7 / 13) / 4)
    by_class = [[crop.precision, crop.recall, crop.f1, crop.conditional_kappa] for crop in scores.classes]
    nan = math.nan
    expected = [[0.75, 0.75, 0.75, 0.35 / 0.6], [0.7, 0.7, 0.7, 0.4], [nan, 0, 0, 0], [0, nan, 0, nan], [nan] * 4]
    np.testing.assert_allclose(by_class, expected)


def test_kappa_is_undefined_for_one_class():
    scores = compute_scores(np.array([[9]]), 0.0, CLASSES[:1])
    assert scores.overall_accuracy == 1
    assert '"kappa":null' in scores.model_dump_json()


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 1000), st.integers(5, 40))
def test_scores_match_scikit_learn_on_labeled_pixels(seed, count):
    rng = np.random.default_rng(seed)
    labels, logits = rng.integers(-1, 4, (count, 2)), rng.normal(size=(count, 2, 5))
    accumulator = MetricsAccumulator(CLASSES)
    for part in (slice(3), slice(3, None)):
        accumulator.add(labels[part], {"logits": logits[part], "observed": np.ones(labels[part].shape, bool)})
    scores = accumulator.compute_scores()
    reference_labels, logits = labels[labels >= 0], logits[labels >= 0]
    predicted, all_classes = logits.argmax(axis=1), list(range(5))
    assert scores.loss == pytest.approx(metrics.log_loss(reference_labels, softmax(logits, axis=1), labels=all_classes))
    assert scores.overall_accuracy == pytest.approx(metrics.accuracy_score(reference_labels, predicted))
    assert scores.kappa == pytest.approx(metrics.cohen_kappa_score(reference_labels, predicted))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(reference_labels, predicted, average="macro"))
    assert scores.mean_iou == pytest.approx(metrics.jaccard_score(reference_labels, predicted, average="macro"))
    np.testing.assert_array_equal(
        scores.confusion_matrix, metrics.confusion_matrix(reference_labels, predicted, labels=all_classes)
    )
    np.testing.assert_allclose(
        [[crop.precision, crop.recall, crop.f1, crop.count] for crop in scores.classes],
        np.transpose(
            metrics.precision_recall_fscore_support(
                reference_labels, predicted, labels=all_classes, zero_division=np.nan
            )
        ),
    )
