"""The public surface explains itself, and only the command line speaks in flags."""

import ast
import inspect
import re
import typing
from pathlib import Path

import pytest

import thinkclock
from thinkclock.cli.app import known_flags
from thinkclock.cli.options import flag_of

SOURCE = Path(thinkclock.__file__).parent
FUNCTIONS = [
    *filter(inspect.isfunction, (getattr(thinkclock, name) for name in thinkclock.__all__)),
    thinkclock.Governor,
    thinkclock.Governor.ask,
    thinkclock.Governor.ask_async,
    thinkclock.GovernedReply,
    thinkclock.Request,
    thinkclock.Task,
    thinkclock.ToolCall,
    thinkclock.Usage,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_every_argument_is_documented(function):
    documented = re.findall(r"^    \**(\w+):", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) - {"self"} <= set(documented)


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, FUNCTIONS)))
def test_every_returned_type_is_exported(function):
    returned = typing.get_type_hints(function)["return"]
    for kind in typing.get_args(returned) or [returned]:
        assert kind is type(None) or getattr(thinkclock, kind.__name__) is kind


def texts_of_raised_errors():
    for path in sorted(SOURCE.rglob("*.py")):
        if path.parent.name == "cli":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Error", "_range")):
                for part in ast.walk(node):
                    if isinstance(part, ast.Constant) and isinstance(part.value, str):
                        yield path.relative_to(SOURCE), part.value


def test_errors_name_settings_that_the_command_line_can_spell_and_no_flags():
    flags = known_flags()
    texts = list(texts_of_raised_errors())
    assert [each for each in texts if flags & set(re.findall(r"--[\w-]+", each[1]))] == []
    settings = {name for _, text in texts for name in re.findall(r"`(\w+)[`=]", text)}
    assert len(settings) > 20
    only_in_python = {"api_key", "messages", "stop_rule"}
    assert {name for name in settings if flag_of(name) not in flags} == only_in_python
