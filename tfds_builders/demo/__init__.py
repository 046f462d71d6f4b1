"""The full pipeline on a simulated season."""
