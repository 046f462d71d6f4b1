"""Keras layers for satellite image time series, on the TensorFlow and JAX backends.

Importing this package registers the layers, so that `keras.saving.load_model` can load the `model.keras` of a run. The
examples in their docstrings assume these imports:

```python
import keras
import numpy as np

import mtlcc_keras.layers
```
"""

from mtlcc_keras.layers.attention import DateAttention, DatePooling, SelfAttention, SoftAttention
from mtlcc_keras.layers.band_features import BandRatios, SpectralIndices, StandardBands
from mtlcc_keras.layers.conv_rnn import ConvGRU, ConvLSTM
from mtlcc_keras.layers.date_encoding import PaperDateChannels, SeasonDateChannels, SinusoidalPositions
from mtlcc_keras.layers.decision_forest import DecisionForest
from mtlcc_keras.layers.normalization import BatchNorm, GateNorm, ValidBatchNorm
from mtlcc_keras.layers.observations import Observations
from mtlcc_keras.layers.recurrent import BidirectionalLSTM, SequenceGRU
from mtlcc_keras.layers.reflect_conv import ReflectConv
from mtlcc_keras.layers.regularization import Dropout, SeriesMixup
from mtlcc_keras.layers.resampling import EvenlySpacedDates, InterpolatedDates, LocalChange
from mtlcc_keras.layers.step_dense import StepDense

__all__ = [
    "BandRatios",
    "BatchNorm",
    "BidirectionalLSTM",
    "ConvGRU",
    "ConvLSTM",
    "DateAttention",
    "DatePooling",
    "DecisionForest",
    "Dropout",
    "EvenlySpacedDates",
    "GateNorm",
    "InterpolatedDates",
    "LocalChange",
    "Observations",
    "PaperDateChannels",
    "ReflectConv",
    "SeasonDateChannels",
    "SelfAttention",
    "SequenceGRU",
    "SeriesMixup",
    "SinusoidalPositions",
    "SoftAttention",
    "SpectralIndices",
    "StandardBands",
    "StepDense",
    "ValidBatchNorm",
]
