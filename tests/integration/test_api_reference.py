"""The API reference covers every public module, and public functions have complete docstrings."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STUBS = {
    ".".join(path.parent.relative_to(ROOT).parts): path
    for package in ("mtlcc_keras", "tfds_builders", "tuning")
    for path in sorted((ROOT / package).rglob("__init__.pyi"))
}


def find_public_definitions(node_type):
    """Yield the syntax tree of each `node_type` that a stub exports. Parsing avoids importing TensorFlow."""
    for package, stub_path in STUBS.items():
        for statement in ast.parse(stub_path.read_bytes()).body:
            if not (isinstance(statement, ast.ImportFrom) and statement.module):
                continue
            module = importlib.util.resolve_name("." * statement.level + statement.module, package)
            module_path = ROOT.joinpath(*module.split("."))
            source_path = module_path / "__init__.py" if module_path.is_dir() else module_path.with_suffix(".py")
            # The last definition of a name is the implementation of its overloads.
            definitions = {getattr(node, "name", None): node for node in ast.parse(source_path.read_bytes()).body}
            for alias in statement.names:
                if isinstance(node := definitions.get(alias.name), node_type):
                    yield pytest.param(node, id=f"{package}.{alias.name}")


@pytest.mark.parametrize("function", list(find_public_definitions(ast.FunctionDef)))
def test_public_function_has_args_returns_and_example(function):
    docstring = ast.get_docstring(function) or ""
    expected_sections = {"Args", "Example"}
    if ast.unparse(function.returns) != "None":
        expected_sections.add("Returns")
    assert expected_sections <= set(re.findall(r"^(\w+):$", docstring, re.MULTILINE))


@pytest.mark.parametrize("definition", list(find_public_definitions(ast.ClassDef)))
def test_public_class_has_docstring(definition):
    assert ast.get_docstring(definition), "The API reference omits classes without a docstring."


def test_api_page_lists_every_public_module():
    modules = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {*STUBS, "mtlcc_keras.layers", "mtlcc_keras.losses", "mtlcc_keras.metrics"} <= set(modules)
