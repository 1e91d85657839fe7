"""`measure` on whole requests and public sets, and what it says of them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import thinkclock
from tests.conftest import DATA
from tests.samples import ADD, FORMAT, TOOL_ROUND, call, calling, jsonl, picture, says


@pytest.fixture
def measure_rows(cli, script, write):
    def measure_rows(rows, flags="", *arguments, model="vllm:m", budgets="0,20"):
        write(jsonl(*rows), "tasks.jsonl")
        words = f"measure --model {model} --base-url {script.url} --budgets {budgets} --out run"
        return cli(f"{words} --tasks tasks.jsonl {flags}", *arguments)

    return measure_rows


def sums(count, gold=lambda n: n):
    return [{"prompt": f"need 1 say {n}", "answer": gold(n)} for n in range(count)]


def test_every_call_carries_the_whole_request_and_never_the_gold(measure_rows, script, cli):
    looking = says("user", [{"type": "text", "text": "Add these."}, picture()])
    sent = [*TOOL_ROUND[:-1], looking]
    fields = {"tools": [ADD], "tool_choice": "auto", "response_format": FORMAT}
    row = {"messages": [*sent, calling(call("add", b=2, a=1))], **fields}
    rows = measure_rows([row], "--json --answer-prefix So").json["rows"]
    assert [row["accuracy"] for row in rows] == [1, 1]
    for body in script.requests:
        assert body["messages"][: len(sent)] == sent
        assert {name: body[name] for name in fields} == fields
        forced = body["messages"][len(sent) :]
        assert all(message["content"].endswith("</think>\n") for message in forced)

    shown = cli("show run --limit 2").out
    for line in [
        "system    Use the tools.",
        'assistant add({"a": 3, "b": 4})',
        "tool      noon",
        "          [picture: image/png, 70 bytes]",
        "tools     add(a, b); tool_choice: auto",
        'calls     add({"a": 1, "b": 2})',
        'expected  add({"b": 2, "a": 1})',
        "earlier   6 messages, as above",
    ]:
        assert line in shown.splitlines()
    made = len(script.requests)
    assert measure_rows([row], "--answer-prefix So").code == 0
    assert len(script.requests) == made


@pytest.mark.parametrize("model", ["vllm:m", "anthropic:m"])
def test_a_dry_run_shows_the_request_that_the_server_then_gets(measure_rows, script, write, model):
    write("Be brief.\n", "system.txt")
    row = {"messages": TOOL_ROUND, "tools": [ADD], "answer": "3"}
    flags = "--system system.txt --no-check --attempts 1"
    dry = measure_rows([row], f"{flags} --dry-run --json", model=model, budgets="1024").json
    assert (script.requests, Path("run").exists()) == ([], False)
    measure_rows([row], flags, model=model, budgets="1024")
    assert dry["request"] == script.requests[0]
    assert "Be brief.\\n\\nUse the tools." in json.dumps(script.requests[0])


def test_the_first_lines_say_how_the_file_was_read(measure_rows):
    rows = [{"question": "?", "choices": ["a", "b"], "answer": 1, "passage": "Once"}]
    for text in (measure_rows(rows, "--dry-run").out, measure_rows(rows).err):
        words = " ".join(text.split())
        assert words.startswith("1 task from tasks.jsonl. Columns read: question (as prompt),")
        assert "counted from 0. Graded by choice." in words
    assert measure_rows(rows).err.count('"passage" is not used') == 1


@pytest.mark.parametrize(
    ("row", "flags", "phrase"),
    [
        ({"prompt": "?"}, "", 'row 2 has no gold: "answer" is empty'),
        ({"prompt": "?", "answer": "x"}, "--grader json", "row 2: the grader"),
        ({"prompt": "?", "answer": "x", "grader": "jsno"}, "", 'row 2, "grader": "jsno" is not'),
        ({"prompt": "?", "answer": "x", "grader": "operator:eq"}, "", "module of the current"),
        ({"prompt": "?", "answer": "f(a=1)", "grader": "tool-call"}, "", "is no tool call"),
        ({"prompt": "?", "answer": "1"}, "--system missing.txt", "missing.txt: no such file"),
        ({"prompt": "?", "answer": "1"}, "--rubric Strict", "--rubric are for a judge"),
        ({"prompt": "?", "answer": "1"}, "--column answr=x", 'Did you mean "answer"'),
    ],
)
def test_what_would_fail_later_is_refused_before_any_call(measure_rows, script, row, flags, phrase):
    outcome = measure_rows([*sums(1), row], flags)
    assert (outcome.code, script.requests) == (2, [])
    assert phrase in outcome.words


def test_a_grader_column_wins_over_the_runs(measure_rows, stored, write, cli):
    write("def anything(answer, expected):\n    return True\n", "kind_grader.py")
    graders = [None, "exact", "kind_grader:anything"]
    rows = [{"prompt": "need 1 say 007", "answer": "7", "grader": each} for each in graders]
    outcome = measure_rows(rows, "--attempts 1", budgets="20")
    assert "Graded by number (1), exact (1), kind_grader:anything (1)." in outcome.words
    assert [(t["correct"], t["extracted"]) for t in stored()] == [
        (True, "007"),
        (False, "007"),
        (True, None),
    ]
    assert "of their own keep it" in cli("grade run --grader text").err


def test_gsm8k_goes_through_measure_and_plan_as_published(public, virtual, cli):
    path = public / "gsm8k_test_300.jsonl"
    problems = [json.loads(line) for line in path.read_text().splitlines()]
    golds = {each["question"].strip(): each["answer"].split("#### ")[1] for each in problems}
    assert sum(int(gold.replace(",", "")) for gold in golds.values()) == 971_980
    virtual.answer = lambda prompt, thought: f"So it is **{golds[prompt]}{'' if thought else 1}**."
    outcome = cli("measure --model vllm:m --budgets 0,4 --attempts 1 --out run --tasks", path)
    assert "Graded by number." in outcome.words
    rows = cli("plan run --clock paused --json").json["rows"]
    assert [(row["budget"], row["tasks"], row["pass_1"]) for row in rows] == [
        (0, 300, 0),
        (4, 300, 1),
    ]


def test_a_grading_that_fails_everything_is_noticed_early_and_at_save(measure_rows, cli):
    outcome = measure_rows(sums(30, gold=lambda n: f"item-{n}"), "--attempts 1")
    early, _, _ = outcome.err.partition("Ctrl-C")
    assert "The grading may be broken: even at the best budget, 0% of replies pass" in early
    assert re.findall(r"answer +(\S+)\n.*\nexpected +(\S+)", outcome.err) == [
        (str(n), f"item-{n}") for n in range(3)
    ]
    assert "expected" not in outcome.out
    refused = cli("plan run --deadline 5s --save policy.json")
    assert "grading may be broken" in refused.words
    assert "No policy was saved" in refused.words
    warnings = thinkclock.plan("run", deadline="5s").with_policy("policy.json").warnings
    assert "The policy in policy.json is fitted to run, whose grading may be broken" in warnings[1]


def test_replies_with_no_answer_in_them_are_noticed(measure_rows, script):
    script.answer = lambda prompt, _: "Hard to say." if prompt[-1] in "01" else prompt[-1]
    outcome = measure_rows(sums(4), "--attempts 1")
    assert "no answer was found in 4 of 8 replies" in outcome.words
    assert outcome.out.count("(no answer was found)") == 2


def test_extending_a_released_run_grades_its_old_trials_by_todays_rules(cli, script):
    released = DATA / "release-37c08ce"
    shutil.copytree(released / "cut", "run")
    # The sample was later graded by a function. Without that line, it is as `auto` left it.
    lines = Path("run/log.jsonl").read_text().splitlines(keepends=True)
    Path("run/log.jsonl").write_text("".join(line for line in lines if "operator:" not in line))
    config = json.loads(Path("run/config.json").read_text())
    before = len(cli("show run --json --limit 999").json["rows"])
    flags = ["--tasks", released / "tasks.csv", "--answer-prefix", config["answer_prefix"]]
    words = f"measure --model {config['model']} --base-url {script.url} --budgets 7 --out run"
    assert "earlier trials were graded again" in cli(words, *flags).words
    trials = cli("show run --json --limit 999").json["rows"]
    assert len(trials) > before
    assert all(trial["extracted"] for trial in trials if trial["answered"])


def test_a_healthy_run_raises_no_alarm(measure_rows, cli):
    assert "broken" not in measure_rows(sums(12)).words
    assert "broken" not in cli("plan run --deadline 5s --save policy.json").words
