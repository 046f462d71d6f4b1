"""Building the untrained model of a planned run."""

import keras

from mtlcc_keras.models.date_limits import attends_to_all_dates, check_date_count
from mtlcc_keras.models.settings import NetworkSettings, Precision
from mtlcc_keras.runs.custom_models import describe_custom_model
from mtlcc_keras.runs.info import ModelOrigin, RunInfo
from mtlcc_keras.runs.microbatches import choose_max_microbatch_size
from mtlcc_keras.training.data import TrainingData, compute_statistics
from mtlcc_keras.training.fine_tuning import transfer_weights
from mtlcc_keras.training.plan import RunPlan, count_steps_per_epoch


def complete_info(plan: RunPlan, data: TrainingData) -> RunInfo:
    """Check the data's radiometry, and add their statistics and the description of a custom model to `plan.info`."""
    data.check_scales(plan.any_level)
    info = plan.info if plan.init else plan.info.model_copy(update={"statistics": compute_statistics(data)})
    if plan.build_function is None:
        return info
    graph = info.recipe.build(info.spec, build_function=plan.build_function)
    return info.model_copy(update={"custom_model": describe_custom_model(graph, info.spec)})


def build_graph(plan: RunPlan, info: RunInfo, precision: Precision = "float32") -> keras.Model:
    """Return the functional model, with the weights of `plan.init` if there is one."""
    graph = info.recipe.build(info.spec, precision, plan.build_function)
    if plan.init:
        transfer_weights(plan.init, info, graph, plan.build_function)
    return graph


def describe_origin(
    plan: RunPlan, info: RunInfo, data: TrainingData, graph: keras.Model, replica_count: int = 1
) -> ModelOrigin:
    """Return what the training of `graph` takes from the data.

    Raises:
        InputError: If the series are too long for the model.
    """
    settings = info.recipe.settings
    assert isinstance(settings, NetworkSettings) and settings.batch_size
    date_count = min(settings.sample_dates or data.get_max_date_count("train"), data.get_max_date_count("train"))
    if attends_to_all_dates(graph):
        check_date_count(
            max(data.get_max_date_count("train"), data.get_max_date_count("validation")), "A training series"
        )
    elif getattr(settings, "mixup", 0):
        check_date_count(date_count, "A training series")
    return ModelOrigin(
        info=info,
        run_directory=str(plan.init.folder.resolve()) if plan.init else None,
        steps_per_epoch=count_steps_per_epoch(data.count_examples("train"), settings.batch_size, replica_count),
        class_weights=data.compute_class_weights(),
        max_microbatch_size=choose_max_microbatch_size(graph, settings.batch_size, date_count),
    )
