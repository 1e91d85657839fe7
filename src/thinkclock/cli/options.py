"""The settings of a public function as flags: their names, types, help and groups.

A setting is declared once, in its function's signature and docstring. Whatever a docstring's
entry says from "In Python," onwards is left out of the help. An entry that starts with those words
is for Python only, and has no flag.
"""

import inspect
import json
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any

import docstring_parser
import typer

from thinkclock.api.arguments import kinds_of
from thinkclock.core.errors import InputError, quoted

GROUPS: dict[str, dict[str, str | None]] = {
    "Arguments": {"trials": "FILE", "run": "RUN_DIR", "world": "WORLD,...", "logs": "LOG"},
    "Model": {
        "model": "PROVIDER:NAME",
        "config": "SERVE.toml",
        "base_url": "URL",
        "api_key_env": "NAME",
        "control": "HOW",
        "budget_field": "PATH",
        "precision": "TYPE",
        "temperature": "T",
    },
    "Input": {
        "tasks": "FILE|FAMILY",
        "count": "N",
        "columns": "OURS=THEIRS",
        "system": "TEXT_OR_FILE",
        "score": "NAME",
        "as_recorded": None,
        "curve": "CURVE",
        "difficulty": "SIGMA",
    },
    "Thinking and answers": {
        "budgets": "B,...",
        "policy": "POLICY.json",
        "hedge": None,
        "endings": "brief,full",
        "probes": None,
        "max_thinking": "N",
        "answer_prefix": "TEXT",
        "answer_tokens": "N",
    },
    "Worlds and agents": {
        "episodes": "N",
        "world_seeds": "S,...",
        "options": "NAME=VALUE",
        "observe": "HOW",
        "agent": "KIND",
        "quick_budget": "B",
        "history": "N",
        "history_pictures": "N",
    },
    "Grading": {"grader": "NAME", "judge_base_url": "URL", "rubric": "TEXT_OR_FILE"},
    "Running": {
        "attempts": "N",
        "concurrency": "N",
        "watchdog": "T",
        "retry_errors": None,
        "check": None,
        "dry_run": None,
    },
    "Measuring in rounds": {"until_clear": None, "tolerance": "RATE", "token_cap": "N"},
    "Deadline and clock": {
        "deadline": "D",
        "deadline_for": "WHAT",
        "redraw_deadlines": None,
        "clock": "C,...",
        "latency": "L,...",
        "first_token": "T",
        "jitter": "SIGMA",
        "shared_jitter": None,
        "speed": "BENCH.json",
    },
    "Reliability": {"k": "N", "on_time": "SHARE", "require": "RATE", "steps": "N"},
    "Self-tuning": {"max_changed": "SHARE", "audit": "SHARE", "state": "STATE.json"},
    "Rollout": {"shadow": None, "share": "SHARE"},
    "Cost": {"price": "IN,OUT", "max_cost": "DOLLARS", "mean_tokens": "N"},
    "Listening": {
        "host": "ADDRESS",
        "port": "P",
        "max_body_mib": "N",
        "client_timeout": "D",
        "drain": "D",
    },
    "Load": {"slots": "N", "max_in_flight": "N", "capacity": "RATE", "per_stream": "T"},
    "Filters": {"task": "ID", "budget": "B", "outcome": "NAME", "cause": "NAME", "limit": "N"},
    "Output": {
        "out": "DIR",
        "as_json": None,
        "save": "POLICY.json",
        "report": "OUT.html",
        "chart": "OUT.png",
        "csv": "OUT.csv",
        "log": "REQUESTS.jsonl",
        "log_bodies": None,
    },
    "Ray": {"executor": "WHERE", "ray_address": "HOST:PORT", "workers": "N", "gpus": "N"},
    "Other options": {"seed": "N"},
}
"""The headings of a command's help. Under each are its settings, with their metavars.

A setting that is not listed comes under the last heading.
"""

_METAVARS = {name: metavar for group in GROUPS.values() for name, metavar in group.items()}
_OTHER_FLAGS = {"k": "-k", "columns": "--column", "options": "--option", "as_json": "--json"}
_ALIASES = {"fallback"}
"""Other names of settings. They have no entry in the help, since the main name's mentions them."""

_PYTHON_ONLY = "In Python,"
_SETTING = re.compile(r"`(\w+)(?:=([^`]*))?`")
_CODE = re.compile(r'`"?(.*?)"?`')


# Declaring


@dataclass(frozen=True)
class Setting:
    """An argument of a function, as the command line takes it.

    Attributes:
        name: The argument's name.
        annotation: Its type in Python.
        default: Its default, or `inspect.Parameter.empty` if it is required.
        help: What it means, as a docstring says it.
        is_positional: Whether it is given without a flag.
    """

    name: str
    annotation: Any
    default: Any
    help: str
    is_positional: bool = False

    @property
    def kinds(self) -> list[Any]:
        """The classes that it may be in Python, apart from None."""
        return [kind for kind in kinds_of(self.annotation) if kind is not NoneType]

    @property
    def parsed_as(self) -> Any:
        """The type that Typer reads it as. A list means that its flag may be repeated."""
        if self.kinds in ([bool], [int], [float], [Path]):
            return self.kinds[0]
        if self.kinds in ([list], [Mapping]):
            return list[str]
        # A repeated flag would replace a default that is written as one text.
        if Sequence in self.kinds and self.default is None:
            return list[str]
        return str

    def parameter(self, flags: Collection[str]) -> inspect.Parameter:
        """The parameter from which Typer makes it. Its help may mention any of `flags`."""
        shown: dict[str, Any] = {
            "metavar": _METAVARS.get(self.name),
            "help": help_text(self.help, flags),
            "hidden": self.name in _ALIASES,
            "show_envvar": False,
        }
        flag = flag_of(self.name)
        if self.is_positional:
            declaration = typer.Argument(**shown)
        elif self.default is True:
            declaration = typer.Option(f"{flag}/{_negated(flag)}", **shown)
        else:
            declaration = typer.Option(flag, **shown)

        default = self.default
        if self.parsed_as is str and default not in (None, inspect.Parameter.empty):
            default = str(default)
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[self.parsed_as, declaration],
        )

    def value_of(self, given: Any) -> Any:
        """What was given on the command line, as the function takes it."""
        if self.kinds != [Mapping] or given is None:
            return given
        pairs = [self._pair(text) for text in given]
        if self.name == "columns":
            return {ours.lower(): theirs for ours, theirs in pairs}
        return {name: _json_or_text(value) for name, value in pairs}

    def _pair(self, text: str) -> tuple[str, str]:
        """The two sides of NAME=VALUE."""
        name, _, value = text.partition("=")
        leaves_column_out = self.name == "columns" and text.endswith("=")
        if not value.strip() and not leaves_column_out:
            example = re.search(r"`(\w+=[^`]+)`", self.help)
            remedy = f"; write {example[1]}" if example else ""
            raise InputError(f"{flag_of(self.name)}: {quoted(text)} is not NAME=VALUE{remedy}.")
        return name.strip(), value


def settings_of(function: Callable[..., Any]) -> dict[str, Setting]:
    """The arguments of a public function, without those that are for Python only."""
    meanings = {entry.arg_name: entry.description for entry in _docstring(function).params}
    annotations = typing.get_type_hints(function)
    settings = {}
    for name, parameter in inspect.signature(function).parameters.items():
        meaning = meanings.get(name) or ""
        if not meaning.startswith(_PYTHON_ONLY):
            settings[name] = Setting(name, annotations[name], parameter.default, meaning)
    return settings


def description_of(function: Callable[..., Any]) -> list[str]:
    """The paragraphs of a docstring that come before its sections."""
    return (_docstring(function).description or "").strip().split("\n\n")


def _docstring(function: Callable[..., Any]) -> docstring_parser.Docstring:
    # Python drops docstrings under -OO. The commands still have to run then, if without help.
    text = inspect.getdoc(function) or ""
    return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)


def _json_or_text(text: str) -> object:
    """A value as JSON where it is JSON, so that `tickets=10` gives a number; or else as text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


# Spelling


def flag_of(setting: str) -> str:
    """The flag for a keyword of a public function."""
    return _OTHER_FLAGS.get(setting, f"--{setting.replace('_', '-')}")


def _negated(flag: str) -> str:
    return flag.replace("--", "--no-", 1)


def with_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite each setting in backticks as its flag. Anything that is not in `flags` stays.

    >>> with_flags('Add `first_token="1s"`, not `ls`.', {"--first-token"})
    'Add --first-token 1s, not `ls`.'
    """

    def spell(mention: re.Match[str]) -> str:
        setting, value = mention.groups()
        flag = flag_of(setting)
        if flag not in flags:
            return mention[0]
        if value is None or value == "True":
            return flag
        if value == "False":
            return _negated(flag)
        unquoted = value.strip('"')
        return f"{flag} {unquoted}"

    return _SETTING.sub(spell, message)


def help_text(documented: str, flags: Collection[str]) -> str:
    """A docstring's text as help: on one line, with flags for settings, and no Python syntax.

    >>> help_text('Such as `"1s"`. Needs `latency`. In Python, also a list.', {"--latency"})
    'Such as 1s. Needs --latency.'
    """
    one_line = " ".join(documented.split())
    for_everyone = one_line.partition(_PYTHON_ONLY)[0].strip()
    return _CODE.sub(r"\1", with_flags(for_everyone, flags))
