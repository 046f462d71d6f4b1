"""Every layer class documents its arguments and has an example that runs."""

import inspect
import re
import sys
import textwrap

import keras
import pytest

import mtlcc_keras.layers

LAYER_CLASSES = [
    member
    for module_name, module in sorted(sys.modules.items())
    if module_name.startswith("mtlcc_keras.layers.")
    for member in vars(module).values()
    if inspect.isclass(member) and issubclass(member, keras.Layer) and member.__module__ == module_name
]


def extract_example(docstring):
    [code] = re.findall(r"```python\n(.*?)```", docstring, re.DOTALL)
    return textwrap.dedent(code)


def list_parameters(function):
    return inspect.signature(function).parameters.keys() - {"self", "kwargs"}


def test_all_exported_layers_are_collected():
    assert {layer_class.__name__ for layer_class in LAYER_CLASSES} >= set(mtlcc_keras.layers.__all__)


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_docstring_lists_arguments_and_example_runs(layer_class):
    docstring = inspect.cleandoc(layer_class.__doc__)
    sections = dict(re.findall(r"^([A-Z][a-z ]+):\n((?:(?:    .*)?\n)+)", docstring + "\n", re.MULTILINE))
    assert sections.keys() >= {"Args", "Call arguments", "Returns", "Example"}
    for title, method_name in (("Args", "__init__"), ("Call arguments", "call")):
        method = getattr(layer_class, method_name)
        if method.__module__.startswith("mtlcc_keras"):
            assert set(re.findall(r"^    (\w+):", sections[title], re.MULTILINE)) == list_parameters(method)
    example = extract_example(sections["Example"])
    assert layer_class.__name__ in example
    exec(extract_example(mtlcc_keras.layers.__doc__) + example, {"__name__": "example"})
