"""Parsing and validation of long tables of parcel series. This package does not import TensorFlow."""
