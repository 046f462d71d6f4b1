"""The `mtlcc` command, with the built-in subcommands and those of plugins."""

import importlib.metadata
import warnings
from typing import Any

import click

from mtlcc_keras.cli.analysis import explain, info
from mtlcc_keras.cli.evaluation import compare, evaluate
from mtlcc_keras.cli.messages import ARGUMENTS_KEY, format_message, print_message
from mtlcc_keras.cli.prediction import merge, predict
from mtlcc_keras.cli.serving import check_server, export
from mtlcc_keras.cli.training import import_model, train
from mtlcc_keras.core.errors import InputError, redact_urls


class _ErrorHandlingGroup(click.Group):
    """Prints warnings and expected errors without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS_KEY] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: print_message(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except click.UsageError as error:
            if (message := redact_urls(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None
        except (InputError, OSError) as error:
            raise click.ClickException(format_message(error)) from error
        except Exception as error:
            # TensorFlow's exception is matched by name, because importing TensorFlow is slow.
            if not isinstance(error, MemoryError) and type(error).__name__ != "ResourceExhaustedError":
                raise
            advice = "Reduce --batch-size or the model size in training (with --overwrite), or --window in prediction."
            raise click.ClickException(f"Out of memory or disk space. {advice}\n{str(error).strip()[-300:]}") from error


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="mtlcc-keras")
def main() -> None:
    """Crop maps from raw Sentinel-2 time series: prepare, train, evaluate, predict, export."""


for command in (info, train, evaluate, compare, explain, predict, merge, export, check_server, import_model):
    main.add_command(command)
for plugin in importlib.metadata.entry_points(group="mtlcc.commands"):
    main.add_command(plugin.load(), plugin.name)
