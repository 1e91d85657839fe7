"""Writes the reference pages from the source's docstrings. Run it as `make reference`.

An argument or a stored field that no docstring describes stops it, so the pages cannot leave
one out. `tests/test_docs.py` checks that they are up to date.
"""

import ast
import dataclasses
import enum
import inspect
import itertools
import json
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import docstring_parser
import msgspec
import typer

import thinkclock
from thinkclock.cli.app import FUNCTIONS, app
from thinkclock.core import records
from thinkclock.core.policy import FittedRule, Policy, Step
from thinkclock.core.reply import End, Reply, Sequel
from thinkclock.formats import policies, state
from thinkclock.report import catalogue

FOLDER = Path(__file__).parent
NOTICE = "<!-- Written by `make reference` from the source. Edit the docstrings, not this page. -->"
LINE_WIDTH = 120

DESCRIBED_BY = {
    records.TaskRecord: [thinkclock.Task, thinkclock.Request],
    records.ToolCallRecord: [thinkclock.ToolCall],
    records.TrialRecord: [Reply, thinkclock.Usage],
    records.SequelRecord: [Sequel, End],
    policies.StoredPolicy: [Policy],
    policies.StoredStep: [Step],
    policies.StoredRule: [FittedRule],
}
"""For a stored record, the classes whose docstrings describe the fields that it shares."""


def pages() -> dict[Path, str]:
    """The text of each generated page."""
    blocks = {
        "commands.md": commands(),
        "classes.md": classes(),
        "formats.md": formats(),
        "warnings.md": warnings(),
    }
    return {
        FOLDER / name: "\n\n".join([NOTICE, *filter(None, page)]) + "\n"
        for name, page in blocks.items()
    }


# Commands


def commands() -> Iterator[str]:
    """A section for each command, with the function of the same name."""
    yield "# Commands and functions"
    yield paragraph(
        "Each command is a function of the same name in `thinkclock`, and its flags are that "
        'function\'s arguments: `--first-token 200ms` is `first_token="200ms"`. Where an argument '
        "takes a list or a mapping, `thinkclock COMMAND --help` shows how to write its flag. "
        "[Classes](classes.md) has the results, and [Output](output.md) their JSON."
    )
    for name, command in typer.main.get_command(app).commands.items():
        function = getattr(thinkclock, FUNCTIONS.get(name, name))
        yield f"## {name}"
        if name in FUNCTIONS:
            yield f"In Python, this is `{FUNCTIONS[name]}`."
        yield from description(function)

        flags = {flag.name: flag for flag in command.params}
        rows = [
            [f"`{argument}`", flag_cell(flags.pop(argument, None)), default, meaning]
            for argument, default, meaning in arguments(function)
        ]
        # Those that are left are the command's own, such as --json.
        rows += [["", flag_cell(flag), "", flag.help] for flag in flags.values()]
        yield table(["Argument", "Flag", "Default", "Meaning"], rows)
        yield from outcomes(function)


def flag_cell(flag: typing.Any) -> str:
    if flag is None:
        return ""
    if flag.param_type_name == "argument":
        return f"`{flag.metavar}`"
    return ", ".join(f"`{spelling}`" for spelling in flag.opts + flag.secondary_opts)


# Classes


def classes() -> Iterator[str]:
    """A section for each public name that is not a command."""
    yield "# Classes"
    yield paragraph(
        "These names and the [commands](commands.md) are all that is public. A program that uses "
        "only them keeps working in later releases."
    )
    command_names = typer.main.get_command(app).commands
    names = [name for name in thinkclock.__all__ if name not in command_names]
    # Results come first, and their base before them.
    names.sort(key=lambda name: (name != "Result", not name.endswith("Result")))
    for name in names:
        public = getattr(thinkclock, name)
        yield f"## {name}"
        blocking = name.removesuffix("_async")
        if blocking in command_names:
            yield paragraph(
                f"[`{blocking}`](commands.md#{blocking}) as a coroutine, with the same arguments."
            )
            continue
        yield from description(public)
        if isinstance(public, enum.EnumType):
            yield table(["Member", "Value", "Meaning"], members(public))
            continue
        yield from documented_names(public)
        yield from outcomes(public)
        # Users only read the fields of a value such as a Request. Its methods are our own.
        if inspect.isclass(public) and not dataclasses.is_dataclass(public):
            yield from methods(public)


def documented_names(owner: typing.Any) -> Iterator[str]:
    """A table of the arguments that a docstring describes, and one of the attributes."""
    entries = parsed(owner).params
    if any(entry.args[0] == "param" for entry in entries):
        rows = [[f"`{name}`", *rest] for name, *rest in arguments(owner)]
        yield table(["Argument", "Default", "Meaning"], rows)
    attributes = [entry for entry in entries if entry.args[0] == "attribute"]
    if attributes:
        rows = [[f"`{entry.arg_name}`", entry.description] for entry in attributes]
        yield table(["Attribute", "Meaning"], rows)


def members(owner: enum.EnumType) -> Iterator[list[str]]:
    """Each member of an enum. The docstring under a member is kept only in the source."""
    [definition] = ast.parse(inspect.getsource(owner)).body
    for statement, following in itertools.pairwise(definition.body):
        if isinstance(statement, ast.Assign):
            member = owner[statement.targets[0].id]
            yield [f"`{member.name}`", f"`{member.value}`", following.value.value]


def methods(owner: type) -> Iterator[str]:
    """A class's public methods, apart from those that it has from a public base class."""
    bases = [base for base in owner.__mro__[1:] if base.__name__ in thinkclock.__all__]
    if bases:
        yield f"It also has all that a [`{bases[0].__name__}`](#{bases[0].__name__.lower()}) has."
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        is_private = name.startswith("_") and name != "__call__"
        if is_private or any(hasattr(base, name) for base in bases):
            continue
        prefix = "async " if inspect.iscoroutinefunction(method) else ""
        yield f"### {prefix}{owner.__name__}.{name}()"
        yield from description(method)
        yield from documented_names(method)
        yield from outcomes(method)


# Formats


def formats() -> Iterator[str]:
    """A table for each kind of record that is stored, from the class that checks it."""
    yield "# Stored formats"
    yield paragraph(
        "Each file names its `format` and `version`. [Upgrading](../upgrading.md) says which "
        "versions open. A key with a default may be absent. A budget is a number of tokens or a "
        "word, and a moment is in seconds since 1970."
    )
    described: set[type] = set()

    yield "## A run"
    yield paragraph(
        "A run is [a folder](../measure.md#runs). `config.json` holds a `RunConfig`, "
        "with `format` (`thinkclock.run`), `version`, the release of `thinkclock` that wrote it, "
        "and when it was `created`. Each line of `tasks.jsonl` is a `TaskRecord`, and each line "
        "of `log.jsonl` is one of the records that have a `type`. A later record of a trial "
        "replaces the earlier one. `pictures/` has each picture of an episode, named by its hash."
    )
    for record in (records.RunConfig, records.TaskRecord, *typing.get_args(records.Record)):
        yield from record_sections(record, described)

    yield "## A policy"
    yield paragraph(
        "A policy is one JSON document. [Serving](../serving.md#policies) shows how to write one."
    )
    yield from record_sections(policies.StoredPolicy, described)

    yield "## A state file"
    yield paragraph("[Self-tuning](../deploy.md#self-tuning) keeps one JSON document.")
    yield from record_sections(state.StoredState, described)

    yield "## A request log"
    yield paragraph("[The log](../watch.md#the-request-log) has one JSON line for each request.")
    yield from record_sections(records.LoggedRequest, described)
    yield from record_sections(records.LoggedFeedback, described)


def record_sections(record: type, described: set[type]) -> Iterator[str]:
    """A record's table, and then those of the records inside it that have had none yet."""
    if record in described:
        return
    described.add(record)

    meanings = {}
    for base in reversed(record.__mro__):
        for owner in [*DESCRIBED_BY.get(base, []), base]:
            meanings |= meanings_in(owner)

    rows = []
    tag = record.__struct_config__.tag
    if tag is not None:
        rows.append(["`type`", "string", "", f"Always `{tag}`."])
    inner: list[type] = []
    for field in msgspec.inspect.type_info(record).fields:
        kind = json_type(field.type, inner)
        meaning = meaning_of(field.name, meanings, record)
        rows.append([f"`{field.name}`", kind, stored_default(field), meaning])

    yield f"### {record.__name__}"
    yield from description(record)
    yield table(["Key", "Type", "Default", "Meaning"], rows)
    for each in inner:
        yield from record_sections(each, described)


def json_type(kind: msgspec.inspect.Type, inner: list[type]) -> str:
    """A field's type in the words of JSON. Any record that it holds is added to `inner`."""
    types = msgspec.inspect
    match kind:
        case types.StructType(cls=record):
            inner.append(record)
            return f"[{record.__name__}](#{record.__name__.lower()})"
        case types.UnionType(types=options):
            return " or ".join(json_type(option, inner) for option in options)
        case types.ListType(item_type=item) | types.VarTupleType(item_type=item):
            return f"list of {json_type(item, inner)}"
        case types.TupleType(item_types=items):
            return f"({', '.join(json_type(item, inner) for item in items)})"
        case types.EnumType():
            return "string"
        case types.DictType(value_type=types.StructType() as value):
            return f"object of {json_type(value, inner)}"
        case types.NamedTupleType(fields=fields):
            return f"({', '.join(field.name for field in fields)})"
    return {
        types.AnyType: "anything",
        types.BoolType: "boolean",
        types.BytesType: "base64",
        types.DictType: "object",
        types.FloatType: "number",
        types.IntType: "integer",
        types.NoneType: "null",
        types.StrType: "string",
    }[type(kind)]


def stored_default(field: msgspec.inspect.Field) -> str:
    if field.required:
        return "required"
    if field.default_factory is not msgspec.NODEFAULT:
        return f"`{json.dumps(field.default_factory())}`"
    if field.default is msgspec.NODEFAULT:
        return "absent"
    return f"`{json.dumps(field.default)}`"


# Warnings


def warnings() -> Iterator[str]:
    """A table of codes for each group of the catalogue."""
    yield "# Warnings"
    yield paragraph(
        "A result's `warnings` are sentences. Its `notices` are the same warnings in the same "
        "order, each as a `code` and its `figures`. Both are attributes, and keys of the JSON. "
        "Match on the code, since the wording may change."
    )
    yield paragraph(
        "Each `{name}` below is a figure. A part in square brackets is left out if its figure is "
        "absent, null or empty. In a plan with several clocks, a warning that depends on the clock "
        "has the figure `clocks`. The command line prints settings as its flags."
    )
    for heading, templates in catalogue.WARNINGS.items():
        yield f"## {heading}"
        rows = [[f"`{code}`", wording(template)] for code, template in templates.items()]
        yield table(["Code", "Wording"], rows)


def wording(template: str) -> str:
    """A template as Markdown. Of its format specs, only the nouns of counts are kept."""
    with_nouns = re.sub(r"\{(\w+):#([^}]*)\}", r"{\1} \2s", template)
    return re.sub(r"\{(\w+):[^}]*\}", r"{\1}", with_nouns).replace("[", r"\[")


# Docstrings


def parsed(owner: typing.Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.getdoc(owner), docstring_parser.DocstringStyle.GOOGLE)


def description(owner: typing.Any) -> Iterator[str]:
    """What a docstring says before its sections, paragraph by paragraph."""
    yield from (parsed(owner).description or "").strip().split("\n\n")


def outcomes(function: typing.Any) -> Iterator[str]:
    """What a function returns and raises."""
    docstring = parsed(function)
    if docstring.returns is not None:
        yield paragraph(f"**Returns:** {docstring.returns.description}")
    for error in docstring.raises:
        yield paragraph(f"**Raises** `{error.type_name}`: {error.description}")


def meanings_in(owner: typing.Any) -> dict[str, str]:
    """What a docstring says of each argument or attribute."""
    return {entry.arg_name.lstrip("*"): entry.description for entry in parsed(owner).params}


def meaning_of(name: str, meanings: dict[str, str], owner: typing.Any) -> str:
    if name not in meanings:
        raise LookupError(f"The docstring of {owner.__qualname__} does not describe {name}.")
    return meanings[name]


def arguments(function: typing.Any) -> Iterator[tuple[str, str, str]]:
    """Each argument's name, default and meaning."""
    meanings = meanings_in(function)
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self":
            continue
        if parameter.kind is parameter.VAR_KEYWORD or parameter.default is None:
            default = ""
        elif parameter.default is parameter.empty:
            default = "required"
        else:
            default = f"`{parameter.default!r}`"
        yield name, default, meaning_of(name, meanings, function)


# Markdown


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), LINE_WIDTH, break_on_hyphens=False)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for cells in [header, ["---"] * len(header), *rows]:
        one_line = (re.sub(r"\s+", " ", cell).replace("|", r"\|") for cell in cells)
        lines.append(f"| {' | '.join(one_line)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
