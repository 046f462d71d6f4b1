"""Losses for `keras.Model.compile`."""

from mtlcc_keras.models.losses import MaskedCrossEntropy

__all__ = ["MaskedCrossEntropy"]
