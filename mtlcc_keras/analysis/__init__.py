"""Describing datasets and explaining runs: `info` and `explain`."""
