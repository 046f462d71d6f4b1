"""The command line: thin commands that import heavy libraries only when they run."""
