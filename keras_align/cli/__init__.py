"""The `keras-align` command. Each subcommand imports the library inside its function, to keep the startup short."""

import collections
import os
from typing import Any

import click

from keras_align.cli.align import align
from keras_align.cli.caption import caption
from keras_align.cli.demo import demo
from keras_align.cli.export import export
from keras_align.cli.import_checkpoint import import_checkpoint
from keras_align.cli.reporting import log_to_stderr
from keras_align.cli.score import score
from keras_align.cli.train import train
from keras_align.cli.train_relations import train_relations
from keras_align.cli.translate import translate

_COMMANDS_THAT_NEED_STDOUT = (align, caption, score, translate)


class _CommandGroup(click.Group):
    """Rejects repeated options, and reports a user's error as one line. A bug keeps its traceback."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, command_arguments = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _reject_repeated_options(click.Context(command, ctx, name), command_arguments)
        return name, command, command_arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with log_to_stderr():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly when the reader of standard output has exited
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            from keras_align.runtime.console import format_user_error

            message = format_user_error(error)
            if message is None or os.environ.get("KERAS_ALIGN_DEBUG"):
                raise
            raise click.ClickException(message) from error


def _reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raises `click.UsageError` where click would silently keep only the last value of an option."""
    _, _, occurrences = context.command.make_parser(context).parse_args(list(arguments))
    for parameter, count in collections.Counter(occurrences).items():
        if count == 1 or not isinstance(parameter, click.Option) or parameter.multiple or parameter.count:
            continue
        if not parameter.is_flag or parameter.secondary_opts:
            names = "/".join([*parameter.opts, *parameter.secondary_opts])
            raise click.UsageError(f"{names} was given {count} times, but takes one value.", context)


@click.group(
    cls=_CommandGroup,
    commands=[demo, import_checkpoint, train, train_relations, export, translate, caption, align, score],
)
@click.version_option(package_name="keras-align")
@click.pass_context
def cli(context: click.Context) -> None:
    """Train, import, export, run and score attention models."""
    if context.invoked_subcommand in [command.name for command in _COMMANDS_THAT_NEED_STDOUT]:
        from keras_align.runtime.console import require_stdout

        require_stdout()
