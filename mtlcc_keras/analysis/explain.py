"""`explain`: the analyses of both papers and the cloud test for a run."""

from collections.abc import Sequence
from pathlib import Path

from mtlcc_keras.analysis.clouds import CloudRule
from mtlcc_keras.analysis.context import ExplanationContext
from mtlcc_keras.analysis.embeddings import resolve_methods
from mtlcc_keras.analysis.page import ExplanationWriter
from mtlcc_keras.analysis.probe import ATTENTION_LAYERS
from mtlcc_keras.analysis.result import RESULT_FILE, Explanation
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.evaluation.metrics import Splits
from mtlcc_keras.layers.conv_rnn import ConvRNN
from mtlcc_keras.runs.run import Run


def explain(
    run: Run | Path | str,
    dataset: Path | str,
    out: Path | str,
    *,
    split: Splits = "validation",
    season: str | None = None,
    sample: int | None = None,
    examples: Sequence[str | int] | str = (),
    cells: Sequence[int] = (),
    beside: Run | Path | str | None = None,
    clouds: Path | str | None = None,
    cloud_rule: str | None = None,
    embeddings: Sequence[str] | str | None = None,
    any_level: bool = False,
    overwrite: bool = False,
) -> Explanation:
    """Write `explanation.html`, its figures as PNG files and their data to the directory `out`.

    Analyses that do not apply to the run's model are omitted.

    Args:
        run: A run or its directory.
        dataset: A directory from `prepare`. Its bands are matched to the run's by name and its classes by id.
        out: The output directory.
        split: The split to sample from, or `all`.
        season: The name of the only season to use.
        sample: The maximum number of tiles or parcels. By default 1,000 parcels, or tiles with 16,384 pixels in total.
        examples: The ids of the tiles or parcels to plot, from any split. By default a few examples of the sample.
        cells: The zero-based indices of the ConvGRU or ConvLSTM cells to plot. By default three are selected.
        beside: Another run, such as a DuPLO, whose attention weights are plotted below those of `run`.
        clouds: Scenes with a scene classification (SCL), or a directory of SCL files.
        cloud_rule: The cloud threshold as `BAND>VALUE`, if `clouds` is None. By default `B02>2000`.
        embeddings: Any of `pca`, `tsne` and `umap`. By default all that are installed.
        any_level: Whether to accept a processing level other than the run's.
        overwrite: Whether to replace an existing explanation in `out`.

    Returns:
        The results, whose `str` is the command's summary.

    Raises:
        InputError: If the dataset does not fit the run, an example is unknown, or `out` exists.

    Example:
        ```python
        print(mtlcc_keras.explain("run", "dataset", "explanation", embeddings="pca"))
        ```
    """
    if clouds is not None and cloud_rule is not None:
        raise InputError("`clouds` and `cloud_rule` are mutually exclusive. Pass only one of them.")
    if sample is not None and sample < 1:
        raise InputError(f"`sample` must be at least 1, got {sample}.")
    cloud_source = clouds if cloud_rule is None else CloudRule.parse(cloud_rule)
    methods = resolve_methods([embeddings] if isinstance(embeddings, str) else embeddings)
    evaluator, *other_evaluators = (
        Evaluator(source, dataset, split, season, None, any_level) for source in (run, beside) if source is not None
    )
    if cells:
        _check_cells(evaluator.run, cells)
    for other in other_evaluators:
        _check_attention(other.run)
    with stage_output(as_path(out), overwrite, RESULT_FILE, inputs=[dataset, clouds]) as staging_directory:
        context = ExplanationContext(evaluator, season, sample, examples, cloud_source)
        cloud_test, writer = context.run_cloud_test(), ExplanationWriter(context, staging_directory)
        unique_cells = list(dict.fromkeys(cells))
        with track_progress("Plotting examples", len(context.plotted_indices)) as advance:
            for index, (example, other_runs) in enumerate(context.compute_example_attributions(other_evaluators)):
                writer.add_example(example, other_runs, unique_cells, include_matrices=bool(examples) or index == 0)
                advance()
        writer.add_seasonal_gradient()
        if cloud_test:
            writer.add_cloud_test(cloud_test)
        writer.add_features(methods)
        return writer.write_result(cloud_test, list(context.list_notes(cloud_test)))


def _check_cells(run: Run, cells: Sequence[int]) -> None:
    cell_counts = [layer.cell.filters for layer in run.model.layers if isinstance(layer, ConvRNN)]
    if not cell_counts:
        raise InputError(
            f"`cells` requires a ConvGRU or ConvLSTM layer, but the {run.info.recipe.model} model in {run.folder} has "
            "none."
        )
    if invalid_cells := [cell for cell in cells if not 0 <= cell < min(cell_counts)]:
        raise InputError(f"`cells` must be from 0 to {min(cell_counts) - 1} for {run.folder}, got {invalid_cells[0]}.")


def _check_attention(run: Run) -> None:
    if not any(isinstance(layer, ATTENTION_LAYERS) for layer in run.model.layers):
        raise InputError(
            "`beside` requires a SelfAttention, SoftAttention or DateAttention layer, but the "
            f"{run.info.recipe.model} model in {run.folder} has none."
        )
