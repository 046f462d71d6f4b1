"""Conversion of the recorded PyTorch parcel models to Keras models."""

import json

import numpy as np

from mtlcc_keras.core.bands import SENTINEL2_BANDS
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.models.definition import ModelSpec
from mtlcc_keras.models.registry import Recipe

SETTING_NAMES = {"hidden_dims": "width", "n_heads": "heads", "n_layers": "layers", "num_layers": "layers"}
SETTING_NAMES |= {"kernel_size": "kernel_size", "dropout": "dropout", "samplet": "sample_dates"}


def load_recorded_model(case):
    config = json.loads(case["config"].item())
    name = {"rnn": "lstm"}.get(config["model"], config["model"])
    setting_fields = type(Recipe.named(name).settings).model_fields
    settings = {SETTING_NAMES[key]: value for key, value in config.items() if SETTING_NAMES.get(key) in setting_fields}
    recipe = Recipe.named(name, "paper", settings)
    bands = SENTINEL2_BANDS[: case["input"].shape[-1]]
    model = recipe.build(ModelSpec(bands, config["nclasses"], SeasonCalendar(start_month=1, start_day=1, days=365)))
    state = {key.removeprefix("state/"): value for key, value in case.items() if key.startswith("state/")}
    converters = {
        "transformer": convert_transformer,
        "lstm": convert_lstm,
        "tempcnn": convert_tempcnn,
        "msresnet": convert_msresnet,
    }
    weights = converters[name](state, recipe.settings)
    assert weights.keys() == {layer.name for layer in model.layers if layer.weights}
    for layer_name, values in weights.items():
        layer = model.get_layer(layer_name)
        layer.set_weights([value.reshape(weight.shape) for value, weight in zip(values, layer.weights, strict=True)])
    return model


def convert_module(state, name):
    """Return the arrays of a linear, convolution or normalization module in Keras's order and layout."""
    keys = [f"{name}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
    return [state[key].T for key in keys if key in state]


def convert_modules(state, **names):
    return {keras_name: convert_module(state, torch_name) for keras_name, torch_name in names.items()}


def convert_transformer(state, settings):
    weights = convert_modules(
        state,
        input_norm="inlayernorm",
        projection="inconv",
        projection_norm="convlayernorm",
        output_norm="outlayernorm",
        classes="outlinear",
    )
    for index in range(settings.layers):
        keras_name, torch_name = f"block{index + 1}", f"encoder.layer_stack.{index}"
        projections = zip(*(convert_module(state, f"{torch_name}.slf_attn.w_{part}s") for part in "qkv"), strict=True)
        weights |= {
            f"{keras_name}_attention": [np.concatenate(arrays, -1) for arrays in projections]
            + convert_module(state, f"{torch_name}.slf_attn.fc"),
            f"{keras_name}_attention_norm": convert_module(state, f"{torch_name}.slf_attn.layer_norm"),
            f"{keras_name}_expand": convert_module(state, f"{torch_name}.pos_ffn.w_1"),
            f"{keras_name}_contract": convert_module(state, f"{torch_name}.pos_ffn.w_2"),
            f"{keras_name}_dense_norm": convert_module(state, f"{torch_name}.pos_ffn.layer_norm"),
        }
    return weights


def convert_lstm(state, settings):
    return convert_modules(state, input_norm="inlayernorm", pooled="clayernorm", classes="linear_class") | {
        f"lstm{index + 1}": [
            state[f"lstm.weight_{kind}_l{index}{direction}"].T
            for direction in ("", "_reverse")
            for kind in ("ih", "hh")
        ]
        for index in range(settings.layers)
    }


def convert_tempcnn(state, settings):
    weights = convert_modules(state, dense="dense.block.0", dense_norm="dense.block.1", classes="logsoftmax.0")
    # PyTorch flattens channel by channel, and Keras date by date.
    weights["dense"][0] = weights["dense"][0].reshape(settings.width, settings.sample_dates, -1).swapaxes(0, 1)
    for block_number in (1, 2, 3):
        weights |= convert_modules(
            state,
            **{
                f"conv{block_number}": f"conv_bn_relu{block_number}.block.0",
                f"conv{block_number}_norm": f"conv_bn_relu{block_number}.block.1",
            },
        )
    return weights


def convert_msresnet(state, settings):
    names = {"stem": "conv1", "stem_norm": "bn1", "classes": "fc"}
    parts = {"first": ("conv1", "bn1"), "second": ("conv2", "bn2"), "shortcut": ("downsample.0", "downsample.1")}
    for size in (3, 5, 7):
        for depth in (1, 2, 3):
            for part, (conv, norm) in parts.items():
                keras_name, torch_name = f"branch{size}_{depth}_{part}", f"layer{size}x{size}_{depth}.0"
                names |= {keras_name: f"{torch_name}.{conv}", f"{keras_name}_norm": f"{torch_name}.{norm}"}
    return convert_modules(state, **names)
