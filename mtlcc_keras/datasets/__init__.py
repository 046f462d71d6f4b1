"""The dataset format, and reading it."""
