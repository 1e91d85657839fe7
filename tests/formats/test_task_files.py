"""Task files as people have them: public sets, fine-tuning files, logs and batches."""

import csv
import gzip
import io
import json

import polars as pl
import pytest

from tests.samples import (
    ADD,
    FORMAT,
    TOOL_ROUND,
    call,
    calling,
    jsonl,
    picture,
    says,
)
from thinkclock import InputError
from thinkclock.core.chat import Request, ToolCall
from thinkclock.formats.tasks import read_tasks
from thinkclock.report.notices import sentence, sentences

ASKED = says("user", "What is 1 + 2?")
GOOD_ROW = {"messages": [ASKED], "answer": "3"}
CAPITALS = {"question": "The capital of France?", "choices": ["Lyon", "Paris", "Nice"]}


@pytest.fixture
def read(write):
    return lambda *rows, **renames: read_tasks(write(jsonl(*rows), "tasks.jsonl"), renames)


def as_csv(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue()


@pytest.mark.parametrize("column", ["messages", "prompt"])
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_whole_request_is_read_as_it_is_given(write, tmp_path, column, form):
    choice = {"type": "function", "function": {"name": "add"}}
    fields = {"tools": [ADD], "tool_choice": choice, "response_format": FORMAT}
    row = {column: [says("system", "Be brief."), ASKED, calling(call("add", a=1, b=2))], **fields}
    path = write(jsonl(row) if form == "jsonl" else as_csv(row), f"tasks.{form}")
    if form == "parquet":
        pl.read_ndjson(jsonl(row).encode()).write_parquet(path)
    [task] = read_tasks(path).tasks
    assert task.request == Request(row[column][:2], **fields)
    assert (task.answer, task.tool_calls) == (
        None,
        (ToolCall("add", '{"a": 1, "b": 2}', "call_1"),),
    )


def test_a_fine_tuning_file_gives_its_last_reply_as_gold_without_the_thinking(read):
    earlier = says("assistant", "Hello") | {"weight": 0}
    gold = says("assistant", "<think>4? No.</think>\n3")
    [task] = read({"messages": [says("user", "Hi"), earlier, ASKED, gold]}).tasks
    assert task.request.messages == [says("user", "Hi"), says("assistant", "Hello"), ASKED]
    assert task.answer == "3"


def test_a_completion_may_be_a_list_of_messages(read):
    [task] = read({"prompt": [ASKED], "completion": [says("assistant", "3")]}).tasks
    assert (task.request.messages, task.answer, task.answer_is_list) == ([ASKED], "3", False)


def test_a_batch_file_keeps_its_ids_and_says_which_settings_it_drops(read):
    body = {"model": "gpt", "messages": TOOL_ROUND, "tools": [ADD], "max_tokens": 9}
    file = read({"custom_id": "r-7", "method": "POST", "url": "/v1/chat/completions", "body": body})
    [task] = file.tasks
    assert (task.id, task.request, task.has_gold) == ("r-7", Request(TOOL_ROUND, [ADD]), False)
    [warning] = sentences(file.warnings)
    assert '"max_tokens" is not used' in warning


def test_a_batch_file_may_be_gzipped(tmp_path):
    path = tmp_path / "batch.jsonl.gz"
    path.write_bytes(gzip.compress(jsonl({"custom_id": "r-7", "body": GOOD_ROW}).encode()))
    assert [(task.id, task.answer) for task in read_tasks(path, {}).tasks] == [("r-7", "3")]


def test_a_system_column_goes_before_the_rows_own(read):
    file = read(
        {"system": "A", "prompt": "Hi"}, {"system": "A", "messages": [says("system", "B"), ASKED]}
    )
    assert [task.request.messages[0] for task in file.tasks] == [
        says("system", "A"),
        says("system", "A\n\nB"),
    ]


@pytest.mark.parametrize(
    "row",
    [
        CAPITALS | {"subject": "geography", "answer": 1},
        CAPITALS | {"answer": "b"},
        CAPITALS | {"answer": "Paris"},
        CAPITALS | {"choices": ["A) Lyon", "B) Paris", "C) Nice"], "answer": "B"},
        CAPITALS | {"choices": {"A": "Lyon", "B": "Paris", "C": "Nice"}, "answer": "B"},
        CAPITALS | {"choices": {"text": CAPITALS["choices"], "label": [1, 2, 3]}, "answerKey": "2"},
    ],
)
def test_choices_are_lettered_however_the_gold_names_one(read, row):
    [task] = read(row).tasks
    assert task.request.prompt.startswith("The capital of France?\n\nA. Lyon\nB. Paris\nC. Nice\n")
    assert task.answer == "B"


def test_a_number_is_an_index_unless_only_the_text_fits_the_whole_file(read):
    numbers = {"question": "?", "choices": ["2", "3", "40"]}
    by_index = read(numbers | {"answer": 2}, numbers | {"answer": 0})
    by_text = read(numbers | {"answer": 2}, numbers | {"answer": 40})
    assert [task.answer for task in by_index.tasks] == ["C", "A"]
    assert [task.answer for task in by_text.tasks] == ["A", "C"]
    assert "also the text of a choice" in sentence(read(numbers | {"answer": 2}).warnings[0])


def test_choices_that_the_prompt_lists_are_not_listed_again(read):
    prompt = "Which? A) Lyon B) Paris C) Nice"
    [task] = read({"prompt": prompt, "choices": CAPITALS["choices"], "answer": "B"}).tasks
    assert task.request.prompt == prompt


def test_options_in_columns_of_their_own_are_choices(write):
    [task] = read_tasks(write("question,A,B,C,answer\nWhich?,x,y,z,B\n")).tasks
    assert (task.choices, task.answer) == (("x", "y", "z"), "B")
    [task] = read_tasks(write("question,a,b,answer\nAdd 1 and 2,1,2,3\n")).tasks
    assert task.request.prompt == "Add 1 and 2"


@pytest.mark.parametrize("options", [{"temperature": 0.2, "num_ctx": 4096}, "fast|cheap"])
def test_options_that_are_no_choices_are_warned_of_and_not_sent(read, options):
    file = read(GOOD_ROW | {"options": options})
    assert file.tasks[0].request == Request([ASKED])
    assert '"options" is not used' in sentence(file.warnings[0])


def test_indexes_that_may_count_from_one_are_warned_of(read):
    file = read(*[CAPITALS | {"answer": 1 + n % 2} for n in range(6)])
    assert "counts from 1" in sentence(file.warnings[0])


def test_a_column_can_be_left_out_and_a_system_text_may_be_parts(read):
    row = GOOD_ROW | {"system": [{"type": "text", "text": "Be brief."}]}
    assert read(row).tasks[0].request.messages == [says("system", "Be brief."), ASKED]
    assert read(row, system="").tasks[0].request.messages == [ASKED]


def test_a_list_is_a_choice_of_answers_unless_an_assistant_wrote_it(read):
    written = {"messages": [ASKED, says("assistant", '["a", "b"]')]}
    file = read(GOOD_ROW | {"answer": '["a", "b"]'}, GOOD_ROW | {"answer": [1, 2]}, written)
    assert [task.answer_is_list for task in file.tasks] == [True, True, False]


def test_math_500_and_aime_give_their_answer_and_not_their_solution(read):
    math_500 = {"problem": "P", "solution": r"So \boxed{4}", "answer": "4", "unique_id": "x"}
    aime = {"ID": "2024-I-1", "Problem": "P", "Solution": "Long", "Answer": 204}
    assert [(t.request.prompt, t.answer) for t in read(math_500).tasks] == [("P", "4")]
    assert [(t.id, t.answer) for t in read(aime).tasks] == [("2024-I-1", "204")]
    assert read(math_500).warnings == []


def test_a_mapped_column_is_read_and_one_that_looks_important_is_warned_of(read):
    row = {"q": "Who?", "label": "Ann", "context": "Ann did it.", "source": "web"}
    file = read(row, prompt="q", answer="label")
    assert [(task.request.prompt, task.answer) for task in file.tasks] == [("Who?", "Ann")]
    assert file.notes == [
        "Columns read: q (as prompt), label (as answer).",
        "Not used: context, source.",
    ]
    [warning] = sentences(file.warnings)
    assert '"context" is not used' in warning


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"messages": [says("system", "Hi")]}, "no user message"),
        ({"messages": [says("user", " ")]}, "no user message"),
        ({"messages": []}, "no user message"),
        ({"messages": [ASKED, says("robot", "Hi")]}, 'message 2 has the unknown role "robot"'),
        ({"messages": [ASKED, says("assistant", "3"), says("assistant", "4")]}, "two assistant"),
        ({"messages": [says("user", 7)]}, "neither text nor"),
        ({"messages": "[{'role': 'user'}]"}, "double quotes"),
        ({"prompt": "[{'role': 'user', 'content': 'Hi'}]"}, "double quotes"),
        ({"prompt": ["Hi", "there"]}, 'message 1 has no "role"'),
        ({"messages": [says("user", [{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [says("user", [picture(bytes(20_100_000))])]}, "20.1 MB, past the limit"),
        (
            {"messages": [says("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])]},
            "could not fetch",
        ),
        (GOOD_ROW | {"tools": [{"name": "add"}]}, '"tools" cannot be read'),
        (GOOD_ROW | {"tools": [ADD], "tool_choice": "add"}, '"tool_choice" is "add"'),
        (GOOD_ROW | {"response_format": {"type": "json_schema"}}, '"response_format" cannot'),
        (GOOD_ROW | {"tools": json.loads("[" * 200 + "]" * 200)}, "nested past 100"),
        (CAPITALS | {"answer": 3}, 'the gold "3" is not among its 3 choices'),
        (CAPITALS | {"choices": "Lyon, Paris", "answer": 0}, "cannot be read as JSON"),
        ({"answer": "3"}, '"prompt" is empty'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_by_its_number(read, row, phrase):
    with pytest.raises(InputError, match=f"tasks.jsonl, row 2: .*{phrase}"):
        read(GOOD_ROW, row)
