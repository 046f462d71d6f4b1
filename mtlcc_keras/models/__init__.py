"""Functional Keras models, one to a file, each with its settings and its two recipes."""
