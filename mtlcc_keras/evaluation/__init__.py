"""Scoring runs and maps: `evaluate`, `compare` and crop areas."""
