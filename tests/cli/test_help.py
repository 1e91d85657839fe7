"""The command line is built from the public functions, and its help can be read."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import pytest
import typer

import thinkclock
from thinkclock.cli import commands
from thinkclock.cli.app import app, build_command
from thinkclock.cli.options import GROUPS

COMMANDS = typer.main.get_command(app).commands


def sections(text):
    """For each heading of a help text, the first word of each of its entries."""
    found = re.findall(r"^(\w[^\n:]*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (\S+)", body, re.MULTILINE) for heading, body in found}


def test_the_main_commands_come_first_and_the_research_commands_last(cli):
    assert list(sections(cli("--help").out).items()) == [
        ("Options", ["--version", "--help"]),
        ("Main commands", ["serve", "report", "measure", "plan"]),
        ("Other commands", ["demo", "show", "grade"]),
        ("Research commands", ["play", "simulate", "reproduce"]),
    ]


def test_flags_come_under_headings(cli):
    groups = sections(cli("measure --help").out)
    assert next(iter(groups)) == "Model"
    assert groups["Grading"] == ["--grader", "--judge-base-url", "--rubric"]
    assert groups["Deadline and clock"] == ["--deadline", "--clock", "--latency"]
    assert groups["Output"] == ["--out", "--json"]
    assert groups["Ray"] == ["--executor", "--ray-address", "--workers", "--gpus"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_flag_once_in_80_columns_without_python(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli(f"{name} --help").out
    groups = sections(text)
    groups.pop("Arguments", None)
    flags = [each.opts[0] for each in COMMANDS[name].params if each.param_type_name == "option"]
    shown = {*flags, "--help"} - {"--fallback"}
    assert sorted(flag for group in groups.values() for flag in group) == sorted(shown)
    assert set(groups["Other options"]) <= {"--seed", "--help"}
    assert max(map(len, text.splitlines())) <= 80
    assert re.findall(r"Python|[`{]\"|`|\w-$", text.partition("\n")[2], re.MULTILINE) == []


def test_every_grouped_setting_belongs_to_a_command():
    settings = {each.name for command in COMMANDS.values() for each in command.params}
    grouped = [name for group in GROUPS.values() for name in group]
    assert sorted(grouped) == sorted(settings - {"fallback"})


@pytest.mark.parametrize(
    "words", ["serve --api-key k", "serve --stop-rule f", "plan t.csv --stop-rule f"]
)
def test_an_argument_for_python_only_has_no_flag(cli, words):
    outcome = cli(words)
    assert (outcome.code, "No such option" in outcome.err) == (2, True)


def with_new_keywords(
    *,
    top_p: float = 1.0,
    warm_up: bool = True,
    headers: Mapping[str, Any] | None = None,
    on_reply: Callable[[str], None] | None = None,
) -> None:
    """Do something new.

    Args:
        top_p: The share to sample from. Needs `warm_up`. In Python, also a tensor.
        warm_up: Make a call first.
        headers: A header to send, as in `retries=2`. In Python, a dict.
        on_reply: In Python, a function to call.
    """


@pytest.fixture
def run_new(capsys):
    """Runs a command that knows nothing of those keywords. Gives what it got, and printed."""

    def run(words):
        received = {}

        def new(**settings):
            received.update(settings)

        build_command(new, with_new_keywords).main(words.split(), "new", standalone_mode=False)
        return received, capsys.readouterr().out

    return run


def test_a_new_keyword_becomes_a_flag_with_no_edit_to_the_command_line(run_new):
    assert run_new("")[0] == {"top_p": 1.0, "warm_up": True, "headers": None}
    received, _ = run_new("--top-p 0.5 --no-warm-up --headers retries=2 --headers to=me")
    assert received == {"top_p": 0.5, "warm_up": False, "headers": {"retries": 2, "to": "me"}}
    with pytest.raises(thinkclock.InputError, match='"retries" is not NAME=VALUE; write retries=2'):
        run_new("--headers retries")


def test_a_new_keyword_has_its_docstring_as_help(run_new):
    _, text = run_new("--help")
    assert sections(text) == {"Other options": ["--top-p", "--warm-up", "--headers", "--help"]}
    assert "The share to sample from. Needs --warm-up. [default: 1.0]" in " ".join(text.split())


def test_a_command_runs_though_python_has_dropped_the_docstrings(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(thinkclock.measure, "__doc__", None)
    command = build_command(commands.measure, thinkclock.measure)
    words = "--model vllm:m --tasks chains --budgets 8 --dry-run --json --out"
    command.main([*words.split(), str(tmp_path)], standalone_mode=False)
    assert '"rows"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "variable", "hedges"),
    [
        ("", None, False),
        ("--hedge", None, True),
        ("--fallback", None, True),
        ("", "THINKCLOCK_HEDGE", True),
        ("", "THINKCLOCK_FALLBACK", True),
    ],
)
def test_fallback_is_another_name_for_hedge(cli, monkeypatch, flags, variable, hedges):
    opened = []

    def open_backend(served, *_):
        opened.append(served)
        raise thinkclock.InputError("far enough")

    monkeypatch.setattr("thinkclock.proxy.backends.open_backend", open_backend)
    if variable:
        monkeypatch.setenv(variable, "1")
    cli(f"serve --model vllm:m --policy policy.json --port 0 {flags}")
    assert [served.hedge for served in opened] == [hedges]


def test_the_alias_is_shown_once(cli):
    assert cli("serve --help").out.count("--fallback") == 1
