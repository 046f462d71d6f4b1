"""The run format, and running a model."""
