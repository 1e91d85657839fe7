"""The `thinkclock` command: its subcommands, and how their errors end."""

import io
import shlex
import sys
from typing import Annotated, Any

import typer

import thinkclock
from thinkclock.cli.commands import (
    demo,
    grade,
    measure,
    plan,
    play,
    reproduce,
    serve,
    show,
    simulate,
)
from thinkclock.cli.output import tell
from thinkclock.cli.spelling import with_flags
from thinkclock.core.notices import settings_spelt_by

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    measure.measure,
    show.show,
    grade.grade,
    plan.plan,
    serve.serve,
    play.play,
    simulate.simulate,
    reproduce.reproduce,
):
    # A proxy is started by a container's settings more often than by hand.
    variables = {"auto_envvar_prefix": "THINKCLOCK"} if command is serve.serve else None
    app.command(context_settings=variables)(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"thinkclock {thinkclock.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """How long should your model think, given your latency and your deadlines?"""


def known_flags() -> set[str]:
    """The flags of all commands."""
    root: Any = typer.main.get_command(app)
    commands = root.commands.values()
    return {flag for command in commands for option in command.params for flag in option.opts}


def _with_known_flags(message: str) -> str:
    # Listing the flags builds every command, so it is skipped if no setting is named.
    return with_flags(message, known_flags()) if "`" in message else message


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Bad input ends it with a message and exit code 2, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with settings_spelt_by(_with_known_flags):
            app(arguments, prog_name="thinkclock", obj=shlex.join(["thinkclock", *arguments]))
    except (thinkclock.InputError, OSError) as error:
        tell(f"error: {_with_known_flags(str(error))}")
        sys.exit(2)
