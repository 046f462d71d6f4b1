"""A Griffe extension that adds the names in each `__init__.pyi` to the API reference."""

import ast
from typing import Any

import griffe


class StubExports(griffe.Extension):
    """Marks `from module import name as name` as public, as type checkers do. Griffe only recognizes `__all__`."""

    def on_alias_instance(self, *, node: ast.AST | griffe.ObjectNode, alias: griffe.Alias, **kwargs: Any) -> None:
        if isinstance(node, ast.ImportFrom) and any(name.name == name.asname == alias.name for name in node.names):
            alias.public = True
