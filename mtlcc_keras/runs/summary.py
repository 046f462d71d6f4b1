"""A run in a few lines."""

from pathlib import Path

from mtlcc_keras.core.errors import format_list
from mtlcc_keras.runs.files import HISTORY_FILE, MODEL_FILE
from mtlcc_keras.runs.history import get_best_epoch, read_history
from mtlcc_keras.runs.info import RunInfo


def summarize_run(run_directory: Path, info: RunInfo) -> str:
    """Return what `train`, `import` and `info` print."""
    recipe = info.recipe
    changes = dict(recipe.settings).items() - dict(recipe.definition.recipes[recipe.name]).items()
    classes = [crop.name if crop.name == str(crop.id) else f"{crop.id} {crop.name}" for crop in info.classes]
    lines = [
        f"Run {run_directory}: {recipe.model} for {info.kind}, {recipe.name} recipe"
        + (", simulated data" if info.simulated else ""),
        f"Settings beyond the recipe: {format_list(f'{key}={value}' for key, value in sorted(changes))}",
        f"Bands: {', '.join(info.bands)}" + (f" ({info.level})" if info.level else ""),
        f"Classes: {format_list(classes)}",
        f"Season: {info.calendar}",
        *([f"Trained on {len(info.datasets)} datasets"] if len(info.datasets) > 1 else []),
        *([f"Held out: season {format_list(info.held_out)}"] if info.held_out else []),
        *([f"Fine-tuned from the model {info.init[:12]}"] if info.init else []),
        *([f"Scenes are read with {info.filters}"] if info.filters else []),
    ]
    if (run_directory / HISTORY_FILE).is_file() and len(history := read_history(run_directory)):
        best, seconds = get_best_epoch(history), history.seconds.sum()
        scores = f"validation accuracy {best.validation_accuracy:.3f}, kappa {best.validation_kappa:.3f}"
        if info.trainer == "fit":
            lines.append(f"Trained with Keras's fit, and stored by save_run: {scores}")
        else:
            rate = history.examples.sum() / seconds
            lines += [
                f"Trained: {len(history)} epoch(s) in {seconds:,.0f} s, {rate:,.1f} {info.kind}/s",
                f"Weights of epoch {best.epoch}: {scores}",
            ]
    if not (run_directory / MODEL_FILE).is_file():
        lines.append("Training has not ended. If it was stopped, the same `mtlcc train` resumes it.")
    return "\n".join(lines)
