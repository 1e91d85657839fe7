"""Notices: the catalogue agrees with the source, and each caller reads its own spelling."""

import ast
import json
import re
from pathlib import Path

import pytest

import thinkclock
from thinkclock.cli.app import known_flags
from thinkclock.cli.options import flag_of
from thinkclock.core.notices import Notice
from thinkclock.report.catalogue import NOTES, WARNINGS
from thinkclock.report.notices import TEMPLATES, sentence

SOURCE = Path(thinkclock.__file__).parent


def notices_made():
    """For each `Notice(...)` in the source: its code and its keywords, with None for `**`."""
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_notice = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Notice"
            if is_notice and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value, {keyword.arg for keyword in node.keywords}


def test_the_catalogue_words_every_notice_from_the_figures_that_it_is_given():
    made = list(notices_made())
    assert {code for code, _ in made} == set(TEMPLATES)
    assert len(TEMPLATES) == len(NOTES) + sum(map(len, WARNINGS.values())), "a code is doubled"
    for code, given in made:
        always_shown = re.sub(r"\[.*?\]", "", TEMPLATES[code])
        if always_shown.startswith("{file}: in {trials"):
            given |= {"file", "trials"}  # added when a log's trials have been counted
        assert None in given or set(re.findall(r"\{(\w+)", always_shown)) <= given, code


def test_the_catalogue_names_settings_and_no_flags():
    text = " ".join(TEMPLATES.values())
    assert "--" not in text
    flags = known_flags()
    settings = set(re.findall(r"`(\w+)[`=]", text))
    assert {name for name in settings if flag_of(name) not in flags} == {"stop_rule"}


@pytest.mark.parametrize(
    ("notice", "text"),
    [
        (Notice("all_errors", budgets=["[{x}]"], clocks="ab"), "a, b: Every .*: \\[{x}\\]."),
        (Notice("flat", model=None), ".* any budget from the best."),
        (Notice("flat", model="m"), ".* any budget of m from the best."),
        (Notice("grading_suspect", run="r", pass_rate=0), ".* 0% of replies pass. Read .*"),
        (Notice("of_a_later_release", count=1), "of_a_later_release: {'count': 1}"),
    ],
)
def test_wording(notice, text):
    assert re.fullmatch(text, sentence(notice))


def test_a_warning_has_a_code_and_is_spelt_for_its_reader(cli, write):
    header = "task,budget,correct,seconds,first_token_seconds,output_tokens\n"
    trials = write(header + "a,64,1,4,3,64\nb,64,1,4,3,64\n")
    printed = cli("plan --deadline 9s --latency 10ms --json", trials)
    result = thinkclock.plan(trials, deadline="9s", latency="10ms")
    notices = [{"code": "first_token_omitted", "figures": {"wait_s": 3}}]
    assert printed.json["notices"] == result.notices == notices
    assert json.loads(json.dumps(result.to_dict()))["notices"] == notices
    assert result.warnings[0].endswith('add `first_token="3s"`.')
    assert printed.json["warnings"][0].endswith("add --first-token 3s.")
    assert "add --first-token 3s." in printed.err
