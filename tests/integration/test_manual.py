"""The commands, names and links in the documentation exist."""

import ast
import itertools
import re
import shlex
from pathlib import Path

import click
import pytest

from mtlcc_keras import Recipe
from mtlcc_keras.cli.main import main
from mtlcc_keras.models.registry import MODELS

ROOT = Path(__file__).parents[2]
PAGE_PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path: path.read_text(encoding="utf-8") for path in PAGE_PATHS}
parametrize_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def walk_leaf_commands(group=main, prefix="mtlcc"):
    for name, command in group.commands.items():
        command_name = f"{prefix} {name}"
        yield from (
            walk_leaf_commands(command, command_name) if isinstance(command, click.Group) else [(command_name, command)]
        )


COMMANDS = dict(walk_leaf_commands())


def extract_command_lines(text):
    """Yield the command lines in code blocks and in the first table column, with shell loops expanded."""
    blocks = "\n".join(text.split("```")[1::2]).replace("\\\n", "")
    loops = {name: values.split() for name, values in re.findall(r"for (\w+) in (.*?);", blocks)}
    lines = re.findall(r"(?<![\w/-])mtlcc [^&#\n]*", blocks) + re.findall(r"^\| `(mtlcc [^`]*)`", text, re.MULTILINE)
    for line, values in itertools.product(lines, itertools.product(*loops.values())):
        yield re.sub(r"\$(\w+)", lambda name, values=values: values[list(loops).index(name[1])], line)


@parametrize_page
def test_commands_parse(page):
    for line in set(extract_command_lines(PAGES[page])):
        [name] = [name for name in COMMANDS if f"{line} ".startswith(f"{name} ")]
        command = COMMANDS[name]
        values, extra, _ = command.make_parser(click.Context(command)).parse_args(shlex.split(line.removeprefix(name)))
        assert not extra, line
        for parameter in command.params:
            value = values.get(parameter.name)
            assert isinstance(value, str | tuple) or not parameter.required, line
            if isinstance(value, str) and isinstance(parameter.type, click.Choice | click.IntRange):
                parameter.type(value)
        if "model" in values:
            overrides = dict(text.split("=") for text in values.get("changes", ()))
            Recipe.named(values["model"], values.get("recipe", "default"), overrides)


def test_replacements_for_original_flags_exist():
    replacements = " ".join(re.findall(r"^\|.*\|(.*)\|$", PAGES[ROOT / "docs/originals.md"], re.MULTILINE))
    options = {option for command in COMMANDS.values() for parameter in command.params for option in parameter.opts}
    settings = {name for model in MODELS.values() for name, _ in model.recipes["default"]}
    assert set() < set(re.findall(r"--\w[\w-]*", replacements)) <= options
    assert set() < set(re.findall(r"(\w+)=", replacements)) <= settings


def test_every_command_and_public_name_is_listed():
    text = PAGES[ROOT / "docs/commands.md"]
    assert not [name for name in COMMANDS if f"`{name}" not in text]
    stubs = [ast.parse(stub.read_text()) for stub in [*ROOT.glob("*/__init__.pyi"), *ROOT.glob("[!.]*/*/__init__.pyi")]]
    names = {alias.name for stub in stubs for line in stub.body for alias in line.names}
    assert "train" in names and names <= set(re.findall(r"[`.](\w+)`", text))


@parametrize_page
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], f"{file}#{anchor}"
