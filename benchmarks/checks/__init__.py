"""Checks of robustness and parity that are too slow for the test suite."""
