"""Crop maps and parcel classifiers from raw Sentinel-2 time series.

The public names are listed in `__init__.pyi`. They load on first use, so that `mtlcc --help` needs no TensorFlow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
