"""Notices: the catalogue agrees with the source, and each caller reads its own spelling."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest

import thinkclock
from tests.conftest import DATA
from thinkclock.cli.app import known_flags
from thinkclock.cli.options import flag_of
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Unprobed
from thinkclock.govern.promise import Cause
from thinkclock.report.catalogue import NOTES, TEMPLATES, WARNINGS
from thinkclock.report.notices import sentence

SOURCE = Path(thinkclock.__file__).parent


def nodes_of_the_source():
    """Each node of its syntax trees, with the name of its file."""
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(SOURCE).as_posix(), node


def notices_made():
    """For each `Notice(...)` in the source: its code and its keywords, with None for `**`."""
    for _, node in nodes_of_the_source():
        is_notice = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Notice"
        if is_notice and isinstance(node.args[0], ast.Constant):
            yield node.args[0].value, {keyword.arg for keyword in node.keywords}
    # These codes are put together.
    for reason in Unprobed:
        yield f"unprobed_for_{reason}", {"model", "form", "requests", "audits", "changed"}
    for cause in Cause:
        yield f"promise_broken_by_{cause}", {"on_time", "share", "requests"}


def test_the_catalogue_words_every_notice_from_the_figures_that_it_is_given():
    made = list(notices_made())
    assert {code for code, _ in made} == set(TEMPLATES)
    assert len(TEMPLATES) == len(NOTES) + sum(map(len, WARNINGS.values())), "a code is doubled"
    for code, given in made:
        always_shown = re.sub(r"\[.*?\]", "", TEMPLATES[code])
        if always_shown.startswith("{file}: in {trials"):
            given |= {"file", "trials"}  # added when a log's trials have been counted
        if always_shown.startswith("{file}: {columns"):
            given |= {"file", "columns"}  # added when such columns have been found
        assert None in given or set(re.findall(r"\{(\w+)", always_shown)) <= given, code


def test_the_catalogue_names_settings_and_no_flags():
    text = " ".join(TEMPLATES.values())
    assert "--" not in text
    flags = known_flags()
    settings = set(re.findall(r"`(\w+)[`=]", text))
    assert {name for name in settings if flag_of(name) not in flags} == {"stop_rule"}


def test_outside_the_command_line_only_a_suggested_command_spells_a_flag():
    flags = known_flags()
    nodes = [(file, node) for file, node in nodes_of_the_source() if not file.startswith("cli/")]
    docstrings = {node.value for _, node in nodes if isinstance(node, ast.Expr)}
    texts = [
        node.value
        for _, node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]
    with_flags = [text for text in texts if flags & set(re.findall(r"--[\w-]+", text))]
    assert with_flags == [" --deadline 5s"]  # in "Next: thinkclock plan RUN"


def test_no_warning_is_logged_as_a_sentence():
    messages = [
        (file, node.args[0])
        for file, node in nodes_of_the_source()
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("_log.warning", "_log.error")
    ]
    assert messages
    sentence_nodes = ast.Constant | ast.JoinedStr
    assert [file for file, message in messages if isinstance(message, sentence_nodes)] == []


@pytest.mark.parametrize(
    ("notice", "text"),
    [
        (Notice("all_errors", budgets=["[{x}]"], clocks="ab"), "a, b: Every .*: \\[{x}\\]."),
        (Notice("flat", model=None), ".* any budget from the best."),
        (Notice("flat", model="m"), ".* any budget of m from the best."),
        (Notice("grading_suspect", run="r", pass_rate=0), ".* 0% of replies pass. Read .*"),
        (Notice("gold_column_unused", file="f", columns=["a"]), 'f: "a" is not used; .*'),
        (Notice("gold_column_unused", file="f", columns=["a", "b"]), 'f: "a", "b" are not .*'),
        (Notice("read_as_version1", file="f", left_out=range(20)), '.* "18", "19". To use .*'),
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


def test_a_logged_warning_is_worded_and_its_record_has_the_code(script, policy, caplog):
    thinkclock.Governor("vllm:m", policy({0: 50}, model="vllm:100%"), base_url=script.url).close()
    [record] = caplog.records
    assert record.getMessage() == "The policy was fitted to 'vllm:100%', not 'vllm:m'."
    figures = {"fitted_to": "vllm:100%", "model": "vllm:m"}
    assert record.notice == {"code": "policy_of_other_model", "figures": figures}


def test_a_stored_warning_of_the_check_is_spelt_for_whoever_opens_the_run(measure, script):
    script.chunk_tokens = 4
    script.rewrite = lambda chunk: json.loads(re.sub(r"(t\d+) ", r"\1", json.dumps(chunk)))
    assert "--control budget avoids that" in measure("--attempts 1", "32", "openai:m").words
    reopened = thinkclock.grade("run")
    assert reopened.notices[0]["code"] == "chunks_miscounted"
    assert reopened.warnings[0].endswith('`control="budget"` avoids that.')


def test_a_warning_that_an_earlier_release_stored_as_a_sentence_is_kept(tmp_path):
    run = shutil.copytree(DATA / "release-4be39af" / "cut", tmp_path / "run")
    log = run / "log.jsonl"
    log.write_text(re.sub(r'"warnings": ?\[\]', '"warnings":["Odd {server}."]', log.read_text()))
    assert thinkclock.grade(run).warnings[0] == "Odd {server}."
