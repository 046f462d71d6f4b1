"""Command-line output, with flags in place of the Python parameters that a message refers to."""

import re
from collections.abc import Iterator

import click

from mtlcc_keras.core.errors import redact_urls

ARGUMENTS_KEY = "mtlcc.arguments"
"""The key of the unparsed command-line arguments in `click.Context.meta`."""

# A parameter is a separate word, so backticks within a path or a quoted value do not match.
_PARAMETER_PATTERN = r"(?<![^\s(])`(?P<name>[a-z_][a-z0-9_]*)(?:=(?P<value>[^`]+))?`(?=[.,:;)]*(?:\s|$))"


def format_message(message: object) -> str:
    """Return `message` without URL credentials, and with `block_size=80` in backticks written as --block-size 80.

    The invoked command's parameters take precedence over other commands' options of the same name. Unknown names, and
    file names from the command line that contain backticks, are not changed.
    """
    context = click.get_current_context()
    arguments = context.meta.get(ARGUMENTS_KEY, [])
    root_command = context.find_root().command
    parameters: dict[str | None, click.Parameter] = {
        option.name: option
        for command in _walk_commands(root_command)
        for option in command.params
        if isinstance(option, click.Option)
    }
    parameters |= {parameter.name: parameter for parameter in _find_invoked_command(root_command, arguments).params}

    def replace_parameter(match: re.Match[str]) -> str:
        return _format_parameter(parameters[match["name"]], match["value"]) if match["name"] in parameters else match[0]

    file_names = {name for argument in arguments for name in re.split(r"^--[\w-]+=|/", argument) if "`" in name}
    pattern = "|".join([*map(re.escape, sorted(file_names, key=len, reverse=True)), _PARAMETER_PATTERN])
    return re.sub(pattern, replace_parameter, redact_urls(str(message)))


def print_message(message: object, err: bool = False) -> None:
    click.echo(format_message(message), err=err)


def _format_parameter(parameter: click.Parameter, value: str | None) -> str:
    name = parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name.strip("[].")
    if value == "False":
        return parameter.secondary_opts[0] if parameter.secondary_opts else f"no {name}"
    return name if value in (None, "True") else " ".join([name, str(value).strip("\"'")])


def _find_invoked_command(command: click.Command, arguments: list[str]) -> click.Command:
    for argument in arguments:
        if not isinstance(command, click.Group):
            break
        command = command.commands.get(argument, command)
    return command


def _walk_commands(command: click.Command) -> Iterator[click.Command]:
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from _walk_commands(subcommand)
