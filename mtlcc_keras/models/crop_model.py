"""The Keras model class of every network, on any backend."""

from collections.abc import Mapping
from typing import Any, Self

import keras
from keras import ops

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.layers.base import Tensor, register
from mtlcc_keras.layers.regularization import enable_mixup, get_mixup_partners
from mtlcc_keras.models.losses import MaskedCrossEntropy, compute_mean_weights
from mtlcc_keras.models.metrics import CohenKappa
from mtlcc_keras.models.registry import Recipe


@register
class CropModel(keras.Model):
    """A functional model whose `fit` and `evaluate` handle masks, mixup, ensemble members and auxiliary outputs.

    Get one from `mtlcc_keras.build_model` or `Run.model`. It takes the dictionary `reflectance`, `dates`,
    `season_year`, and returns a dictionary with `logits` and `observed`. The targets are class indices, with -1 for
    unlabeled. Any Keras loss or metric for class indices works: it is applied to the logits (or to probabilities, where
    it expects those), and averaged over the pixels or parcels that are labeled and observed.

    Attributes:
        recipe: The model's name and settings.
    """

    recipe: Recipe

    @classmethod
    def from_graph(cls, model: keras.Model, recipe: Recipe) -> Self:
        """Return a model that shares the layers of the functional `model`."""
        result = cls(inputs=model.input, outputs=model.output, name=model.name)
        result.recipe, result.dtype_policy = recipe, model.dtype_policy
        return result

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> dict[str, Tensor]:
        with enable_mixup():
            return super().call(inputs, training=training, mask=mask)

    def compile(
        self,
        optimizer: Any = "auto",
        loss: Any = "auto",
        *,
        metrics: Any = "auto",
        weighted_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        """Configure the model for training. Each argument that is `"auto"` takes the recipe's value.

        Args:
            optimizer: A Keras optimizer. `"auto"` is the recipe's AdamW, with a learning rate schedule that ends after
                `recipe.settings.epochs` epochs, or after those of the first `fit` if they are more.
            loss: A Keras loss for class indices. `"auto"` is `MaskedCrossEntropy` with the recipe's settings.
            metrics: A list of Keras metrics for class indices. `"auto"` is accuracy and `CohenKappa`.
            weighted_metrics: More metrics. Any `sample_weight` applies to both lists.
            **kwargs: Further arguments of `keras.Model.compile`.

        Example:
            ```python
            model.compile()
            model.compile(optimizer="adamw", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
            ```
        """
        if not hasattr(self, "recipe"):
            raise ValueError("`clone_model` drops the recipe. Use `type(model).from_config(model.get_config())`.")
        loss = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
        loss, metrics = (value["logits"] if isinstance(value, Mapping) else value for value in (loss, metrics))
        metrics = ["accuracy", CohenKappa()] if metrics == "auto" else metrics
        super().compile(
            self._make_optimizer() if optimizer == "auto" else optimizer,
            self._make_loss() if loss == "auto" else loss,
            # Only weighted metrics receive the mask of labeled pixels.
            weighted_metrics=[metric for metric in keras.tree.flatten([metrics, weighted_metrics]) if metric],
            **kwargs,
        )

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def _make_optimizer(self) -> Any:
        raise ValueError(f'`optimizer="auto"` needs the TensorFlow backend, not {keras.backend.backend()}. Pass one.')

    def _make_loss(self) -> keras.losses.Loss:
        return MaskedCrossEntropy(getattr(self.recipe.settings, "label_smoothing", 0.0))

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        """Return the mean loss over the labeled and observed pixels or parcels.

        In training, each ensemble member and auxiliary output has a loss of its own, and mixup blends the losses for a
        series' label and for its partner's. All these terms go to the compiled loss as one batch.
        """
        labels, mask = mask_labels(y, y_pred)
        outputs, label_fractions = [(y_pred["logits"], 1.0)], [(labels, 1.0)]
        if training:
            if "member_logits" in y_pred:
                members = ops.unstack(y_pred["member_logits"], axis=1)
                outputs = [(logits, 1 / len(members)) for logits in members]
            outputs += [(y_pred[name], weight) for name, weight in self.recipe.definition.auxiliary_losses.items()]
            if "partner_share" in y_pred:
                fraction = y_pred["partner_share"] * get_mixup_partners(mask)
                label_fractions = [(labels, 1 - fraction), (get_mixup_partners(labels), fraction)]
        weights = _apply_sample_weight(compute_mean_weights(mask), sample_weight) * len(outputs) * len(label_fractions)
        terms = [
            (targets, logits, weights * fraction * weight)
            for logits, weight in outputs
            for targets, fraction in label_fractions
        ]
        targets, logits, weights = (ops.concatenate(list(column)) for column in zip(*terms, strict=True))
        return super().compute_loss(x, targets, ops.softmax(logits) if self._needs_softmax() else logits, weights)

    def _needs_softmax(self) -> bool:
        loss = keras.losses.get(getattr(self, "loss", None))
        if isinstance(loss, keras.losses.Loss):
            return not loss.get_config().get("from_logits", True)
        return loss is keras.losses.sparse_categorical_crossentropy

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        labels, mask = mask_labels(y, y_pred)
        weights = _apply_sample_weight(mask, sample_weight)
        return super().compute_metrics(x, labels, ops.softmax(y_pred["logits"]), weights)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"recipe": self.recipe.model_dump_json()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        recipe = Recipe.model_validate_json(config.pop("recipe"))
        return cls.from_graph(keras.Model.from_config(config, custom_objects), recipe)


def mask_labels(labels: Tensor, outputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return valid class indices, and a float mask that is 1 where they are labeled and observed."""
    labels = ops.reshape(ops.cast(labels, "int32"), ops.shape(outputs["observed"]))
    return ops.maximum(labels, 0), ops.cast((labels != UNLABELED) & outputs["observed"], "float32")


def _apply_sample_weight(weights: Tensor, sample_weight: Tensor) -> Tensor:
    if sample_weight is None:
        return weights
    while len(sample_weight.shape) < len(weights.shape):
        sample_weight = sample_weight[..., None]
    return weights * ops.cast(sample_weight, weights.dtype)
