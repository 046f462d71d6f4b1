"""Prediction with a trained run: maps, labeled polygons and labeled tables."""
