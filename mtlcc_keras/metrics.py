"""Metrics for `keras.Model.compile`."""

from mtlcc_keras.models.metrics import CohenKappa

__all__ = ["CohenKappa"]
