"""The registry entries of users' own architectures."""

import keras
from keras import ops

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.layers import Observations
from mtlcc_keras.models.blocks import ParcelSettings
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import BuildFunction, build_inputs
from mtlcc_keras.models.settings import Settings, TileSettings


def build_custom_model(spec: ModelSpec, settings: Settings, build_function: BuildFunction | None = None) -> keras.Model:
    """Return the functional model of `build_function`, with the inputs and outputs that every model has.

    Raises:
        InputError: If there is no function, or its result does not fit the data.
    """
    if build_function is None:
        raise InputError("This model has an architecture of your own. Pass its build function as `model`, in Python.")
    inputs = build_inputs(spec, settings, (None, None) if isinstance(settings, TileSettings) else ())
    result = build_function(inputs)
    model = (
        inputs.build_model("custom", logits=result)
        if isinstance(result, keras.KerasTensor)
        else _add_standard_outputs(result)
    )
    expected = len(spec.bands), spec.calendar.start_month, spec.calendar.start_day
    observations = model.get_layer("observations")
    actual = model.input["reflectance"].shape[-1], observations.start_month, observations.start_day
    if actual != expected:
        raise InputError(
            "`model` was built for other data.\n"
            + "Expected: {} bands, and a season from month {}, day {}\nFound: {}, {} and {}".format(*expected, *actual)
        )
    expected_rank, logits_shape = len(inputs.observed.shape) + 1, model.output["logits"].shape
    if (len(logits_shape), logits_shape[-1]) != (expected_rank, spec.class_count):
        raise InputError(
            f"Expected logits of shape (batch, {'rows, columns, ' * (expected_rank > 2)}{spec.class_count}) from "
            f"`model`, and found {logits_shape}. Always end it with `keras.layers.Dense(inputs.spec.class_count)`."
        )
    return model


def _add_standard_outputs(model: object) -> keras.Model:
    """Return a functional model whose outputs are a dictionary with `logits` and `observed`."""
    layers = model.layers if isinstance(model, keras.Model) else []
    observations = [layer for layer in layers if isinstance(layer, Observations) and layer.name == "observations"]
    if not (isinstance(model, keras.Model) and observations and isinstance(getattr(model, "input", None), dict)):
        raise InputError(
            f"Expected logits or a functional model on our input layers from `model`, and found {type(model).__name__}."
            "\nBuild on the `ModelInputs` that the function receives, or on the `input` of a model from `build_model`."
        )
    outputs = dict(model.output) if isinstance(model.output, dict) else {"logits": model.output}
    if not isinstance(outputs.get("logits"), keras.KerasTensor):
        raise InputError(f"`model` needs one output, or one named logits. Found: {format_list(model.output)}.")
    # Keras flattens a layer's outputs. `observed` is the mask with the fewest axes.
    observed = min((tensor for tensor in observations[0].output if tensor.dtype == "bool"), key=ops.ndim)
    outputs |= {"logits": ops.cast(outputs["logits"], "float32"), "observed": observed}
    # Mixup blends the inputs, so the loss has to blend the labels.
    if any(layer.name == "mixup" for layer in layers):
        outputs["partner_share"] = model.get_layer("mixup").output[1]
    return keras.Model(model.input, outputs, name=model.name)


_STAGE_TITLES = {"scaled": "input"}
CUSTOM_TILES = ModelDefinition("tiles", build_custom_model, {"default": TileSettings()}, stage_titles=_STAGE_TITLES)
CUSTOM_PARCELS = ModelDefinition(
    "parcels", build_custom_model, {"default": ParcelSettings()}, stage_titles=_STAGE_TITLES
)
