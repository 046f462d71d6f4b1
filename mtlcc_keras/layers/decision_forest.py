"""A fitted random forest as a layer, so that it is saved, evaluated and exported like a network, without pickle."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, register


@register
class DecisionForest(keras.layers.Layer):
    """A fitted random forest with non-trainable weights. Create it with `from_trees`.

    The nodes of all trees are stored in one table. A leaf is its own child, and indexes a row of class probabilities.

    Args:
        trees: The number of trees.
        nodes: The total number of nodes.
        votes: The number of distinct rows of class probabilities in the leaves.
        classes: The number of classes.
        depth: The maximum depth of a tree.

    Call arguments:
        features: Float tensor of shape `(batch, features)`, without NaN.

    Returns:
        The logarithm of the mean class probabilities of the trees, of shape `(batch, classes)`.

    Example:
        ```python
        from sklearn.ensemble import RandomForestClassifier

        features = np.array([[0.0], [1.0], [8.0], [9.0]])
        forest = RandomForestClassifier(5).fit(features, [0, 0, 1, 1])
        trees = [estimator.tree_ for estimator in forest.estimators_]
        layer = mtlcc_keras.layers.DecisionForest.from_trees(trees, forest.classes_, classes=2, name="forest")
        assert np.allclose(np.exp(layer(features)), forest.predict_proba(features), atol=1e-5)
        ```
    """

    def __init__(self, trees: int, nodes: int, votes: int, classes: int, depth: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.depth = depth

        def add_table(name: str, dtype: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape=shape, dtype=dtype, initializer="zeros", trainable=False, name=name)

        self.roots = add_table("roots", "int32", trees)
        self.feature = add_table("feature", "int32", nodes)
        self.threshold = add_table("threshold", "float32", nodes)
        self.children = add_table("children", "int32", 2 * nodes)
        self.vote = add_table("vote", "int32", nodes)
        self.votes = add_table("votes", "float32", votes, classes)

    @classmethod
    def from_trees(cls, trees: Sequence[Any], class_indices: np.ndarray, classes: int, name: str) -> Self:
        """Create the layer from fitted scikit-learn trees.

        Args:
            trees: The `tree_` attribute of each estimator.
            class_indices: The class indices that the trees were fitted on: the forest's `classes_`.
            classes: The number of output classes. Those that are not in `class_indices` get probability 0.
            name: The layer name.
        """
        roots = np.cumsum([0, *(tree.node_count for tree in trees)])
        children, vote, votes = [], [], {}  # type: ignore[var-annotated]
        for root, tree in zip(roots, trees, strict=False):
            is_leaf = tree.children_left < 0
            node_indices = np.arange(tree.node_count)[:, None]
            children.append(
                root + np.where(is_leaf[:, None], node_indices, np.c_[tree.children_left, tree.children_right])
            )
            unique_votes, vote_indices = np.unique(tree.value[is_leaf, 0], axis=0, return_inverse=True)
            vote.append(np.zeros(tree.node_count, np.int32))
            vote[-1][is_leaf] = np.array([votes.setdefault(tuple(row), len(votes)) for row in unique_votes])[
                vote_indices
            ]
        vote_table = np.zeros((len(votes), classes), np.float32)
        vote_table[:, class_indices] = list(votes)
        # Rounding each threshold down keeps every comparison with a float32 feature as it is in float64.
        exact_threshold = np.concatenate([tree.threshold for tree in trees])
        threshold = exact_threshold.astype(np.float32)
        threshold = np.where(threshold > exact_threshold, np.nextafter(threshold, np.float32(-np.inf)), threshold)
        feature = np.concatenate([tree.feature for tree in trees]).clip(0)
        depth = max(int(tree.max_depth) for tree in trees)
        forest = cls(len(trees), int(roots[-1]), len(votes), classes, depth, name=name)
        forest.set_weights(
            [roots[:-1], feature, threshold, np.concatenate(children).ravel(), np.concatenate(vote), vote_table]
        )
        return forest

    def call(self, features: Tensor) -> Tensor:
        batch, width = ops.shape(features)
        flat_features, row_offsets = ops.reshape(features, (-1,)), width * ops.arange(batch, dtype="int32")[:, None]

        def select_children(_: Tensor, nodes: Tensor) -> Tensor:
            is_right = ops.take(flat_features, row_offsets + ops.take(self.feature, nodes)) > ops.take(
                self.threshold, nodes
            )
            return ops.take(self.children, 2 * nodes + ops.cast(is_right, "int32"))

        leaves = ops.fori_loop(0, self.depth, select_children, 0 * row_offsets + self.roots)
        return ops.log(ops.mean(ops.take(self.votes, ops.take(self.vote, leaves), axis=0), axis=1) + 1e-7)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.votes.shape[1])
