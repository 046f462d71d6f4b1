"""The file names in a run's directory."""

RUN_FILE = "run.json"
MODEL_FILE = "model.keras"
EXAMPLES_FILE = "examples.parquet"
HISTORY_FILE = "history.csv"
CHECKPOINT_FILE = "checkpoint.npz"
LOGS_DIRECTORY = "logs"
LOCK_FILE = ".lock"
