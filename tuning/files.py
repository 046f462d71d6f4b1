"""The file names in a search directory."""

SEARCH_FILE = "search.json"
TRIALS_FILE = "trials.csv"
BEST_FILE = "best.toml"
PLOT_FILE = "trials.png"
RUNS_DIRECTORY = "running"
LOGS_DIRECTORY = "logs"
