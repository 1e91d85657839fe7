"""The `thinkclock` command: how its subcommands are built, their help, and how errors end.

Typer keeps the classes of its help formatter and base context private, so they are typed as Any.
"""

import inspect
import io
import os
import shlex
import sys
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import thinkclock
from thinkclock.cli import commands
from thinkclock.cli.options import (
    GROUPS,
    Setting,
    description_of,
    flag_of,
    help_text,
    settings_of,
    with_flags,
)
from thinkclock.core.notices import settings_spelt_by

_COMMAND_GROUPS = {
    "Main commands": ["serve", "report", "measure", "plan"],
    "Other commands": ["demo", "show", "grade"],
    "Research commands": ["play", "simulate", "reproduce"],
}
_COMMANDS = [name for names in _COMMAND_GROUPS.values() for name in names]
FUNCTIONS = {"report": "traffic_report"}
"""A command's function has its name, except where that is the name of a package of ours."""

_COMMAND_COLUMN = 11
_FLAG_COLUMN = 24
"""The room for a flag and its metavar. A longer one gets a line of its own."""
_INDENT = "  "


# Building a command


def build_command(command: Callable[..., None], function: Callable[..., Any]) -> Any:
    """The Typer command that runs `command`, with a flag for each setting of `function`."""
    settings = settings_of(function)
    # Only the function's own settings become flags in help text: `json` there is a grader.
    flags = {flag_of(name) for name in settings}
    settings |= _own_settings(command, settings)
    takes_context = "context" in inspect.signature(command).parameters

    def run(context: typer.Context, **given: Any) -> None:
        arguments = {name: settings[name].value_of(value) for name, value in given.items()}
        if takes_context:
            arguments["context"] = context
        command(**arguments)

    # Typer reads a command's flags from its function's signature and annotations.
    parameters = [inspect.signature(run).parameters["context"]]
    parameters += [setting.parameter(flags) for setting in settings.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}

    # The summary of `command` is left out, since that of `function` says the same.
    paragraphs = [*description_of(function), *description_of(command)[1:]]
    help_paragraphs = [help_text(paragraph, flags) for paragraph in paragraphs]
    # A proxy is started by a container's settings more often than by hand.
    variables = {"auto_envvar_prefix": "THINKCLOCK"} if command is commands.serve else None
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(
        command.__name__,
        cls=_GroupedFlags,
        help="\n\n".join(filter(None, help_paragraphs)),
        context_settings=variables,
    )(run)
    return typer.main.get_command(single)


def _own_settings(
    command: Callable[..., None], inherited: Mapping[str, Setting]
) -> dict[str, Setting]:
    """The flags that a command adds to its function's, and the settings that it declares anew."""
    settings = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if name == "context" or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if name in inherited:
            annotation, meaning = parameter.annotation, inherited[name].help
        else:
            annotation, meaning = typing.get_args(parameter.annotation)
        is_positional = parameter.kind is not parameter.KEYWORD_ONLY
        settings[name] = Setting(name, annotation, parameter.default, meaning, is_positional)
    return settings


@cache
def _command_named(name: str) -> Any:
    return build_command(getattr(commands, name), getattr(thinkclock, FUNCTIONS.get(name, name)))


class _LazyCommands(Mapping[str, Any]):
    """The commands by name. Each is built when it is asked for, since that imports its function."""

    def __getitem__(self, name: str) -> Any:
        if name not in _COMMANDS:
            raise KeyError(name)
        return _command_named(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


# Help


class _GroupedFlags(TyperCommand):
    """A command whose help lists its flags under headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {each.name: _help_row(each, ctx) for each in self.get_params(ctx)}
        *_, last_heading = GROUPS
        for heading, names in GROUPS.items():
            rows = [records.pop(name, None) for name in names]
            if heading == last_heading:
                rows += records.values()
            _write_section(formatter, heading, filter(None, rows), _FLAG_COLUMN)


class _GroupedCommands(TyperGroup):
    """The root command. Its help lists the commands under headings, and builds none of them."""

    def __init__(self, **attributes: Any) -> None:
        attributes["commands"] = _LazyCommands()
        super().__init__(**attributes)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in _COMMAND_GROUPS.items():
            rows = [(name, description_of(getattr(commands, name))[0]) for name in names]
            _write_section(formatter, heading, rows, _COMMAND_COLUMN)


def _help_row(parameter: Any, context: Any) -> tuple[str, str] | None:
    """A parameter's term and meaning in the help, or None if it is hidden."""
    record = parameter.get_help_record(context)
    if record is None:
        return None
    term, meaning = record
    # Typer would add a positional argument's Python type, such as <list[str]>.
    is_positional = parameter.param_type_name == "argument"
    return parameter.metavar if is_positional else term, meaning


def _write_section(
    formatter: Any, heading: str, rows: Iterable[tuple[str, str]], column: int
) -> None:
    """Write terms and their meanings under a heading, or nothing if there are none.

    The formatter's own lists would break a flag at its hyphens, and align each section differently.
    """
    margin = _INDENT + " " * column
    lines = []
    for term, meaning in rows:
        start = _INDENT + f"{term}  ".ljust(column)
        if len(start) > len(margin):
            lines.append(start.rstrip())
            start = margin
        lines += textwrap.wrap(
            meaning,
            formatter.width,
            initial_indent=start,
            subsequent_indent=margin,
            break_on_hyphens=False,
        )
    if lines:
        formatter.write("\n".join(["", f"{heading}:", *lines, ""]))


# Running

app = typer.Typer(
    cls=_GroupedCommands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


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


def known_flags(names: Iterable[str] = _COMMANDS) -> set[str]:
    """The flags of these commands; by default, of all."""
    options = (option for name in names for option in _command_named(name).params)
    return {flag for option in options for flag in option.opts}


def _with_flags_of(names: Iterable[str], message: str) -> str:
    """Rewrite the settings that a message names in backticks as these commands' flags."""
    # Building a command is a slow import, so do it only while settings remain to rewrite.
    for name in names:
        if "`" in message:
            message = with_flags(message, known_flags([name]))
    return message


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Bad input ends it with a message and exit code 2, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Kubernetes sets this to the address of a service named thinkclock. It is not the user's flag.
    if os.environ.get("THINKCLOCK_PORT", "").startswith("tcp://"):
        del os.environ["THINKCLOCK_PORT"]
    arguments = sys.argv[1:] if arguments is None else arguments
    running = [name for name in arguments[:1] if name in _COMMANDS]
    running_first = [*running, *_COMMANDS]
    # Importing another command for one of the proxy's warnings would hold up its event loop.
    in_warnings = running if running == ["serve"] else running_first
    try:
        with settings_spelt_by(partial(_with_flags_of, in_warnings)):
            app(arguments, prog_name="thinkclock", obj=shlex.join(["thinkclock", *arguments]))
    except (thinkclock.InputError, OSError) as error:
        commands.tell(f"error: {_with_flags_of(running_first, str(error))}")
        sys.exit(2)
    except MemoryError:
        commands.tell("error: There is not enough memory for this input; give a part of it.")
        sys.exit(2)
