"""Conversations, tools, schemas and pictures, in each provider's own form."""

import base64
import json
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from tests.models.test_conformance import run, scripted
from tests.samples import ADD, FORMAT, NOW, PNG, SCHEMA, TOOL_ROUND, jsonl, picture, says
from tests.scripted import one_call
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request, tool_calls_of
from thinkclock.models.answers import CallReader, whole_fields
from thinkclock.models.embedded.prompts import Prompts
from thinkclock.models.protocol import Answer, Call, ModelError, Prefill
from thinkclock.models.providers import ModelSpec

LOOKING = says("user", [{"type": "text", "text": "And this?"}, picture()])
ADD_ONLY = {"type": "function", "function": {"name": "add"}}
WHOLE = Request([*TOOL_ROUND[:-1], LOOKING], [ADD, NOW], ADD_ONLY, FORMAT)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def in_full(value):
    """A value with its iterators read, since pydantic checks their items only then."""
    if isinstance(value, dict):
        return {name: in_full(item) for name, item in value.items()}
    return [in_full(item) for item in value] if isinstance(value, list | Iterator) else value


def test_anthropic_gets_a_body_that_its_sdk_declares(script):
    from anthropic.types import MessageParam, OutputConfigParam, ToolChoiceParam, ToolParam
    from pydantic import TypeAdapter

    model = scripted("anthropic", script)
    reply = run(model, one_call(model, WHOLE))
    assert (calls_of(reply), reply.finish) == (
        [("add", {"a": 1, "b": 2}), ("now", {})],
        "tool_calls",
    )

    [body] = script.requests
    kinds = {
        "messages": list[MessageParam],
        "tools": list[ToolParam],
        "tool_choice": ToolChoiceParam,
        "output_config": OutputConfigParam,
    }
    for name, kind in kinds.items():
        # Whatever the SDK does not declare is lost on this trip.
        assert in_full(TypeAdapter(kind).validate_python(body[name])) == body[name]

    _, calling, results, _, looking = body["messages"]
    assert [(block["id"], block["input"]) for block in calling["content"]] == [
        ("c1", {"a": 3, "b": 4}),
        ("c2", {}),
    ]
    assert [(b["tool_use_id"], b["content"]) for b in results["content"]] == [
        ("c2", "noon"),
        ("c1", "7"),
    ]
    assert base64.b64decode(looking["content"][1]["source"]["data"]) == PNG
    assert body["system"] == "Use the tools."
    assert body["tools"][0]["input_schema"] == body["output_config"]["format"]["schema"] == SCHEMA
    assert body["tool_choice"] == {"type": "tool", "name": "add"}


def test_gemini_gets_what_its_sdk_makes_of_the_request(script):
    from google.genai import types

    model = scripted("gemini", script)
    reply = run(model, one_call(model, WHOLE))
    assert (calls_of(reply), reply.finish) == (
        [("add", {"a": 1, "b": 2}), ("now", {})],
        "tool_calls",
    )

    [body] = script.requests
    contents = [types.Content.model_validate_json(json.dumps(each)) for each in body["contents"]]
    _, calling, results, _, looking = contents
    assert [each.role for each in contents] == ["user", "model", "user", "model", "user"]
    assert calling.parts[0].function_call.args == {"a": 3, "b": 4}
    responses = [part.function_response for part in results.parts]
    assert [(each.name, each.response["output"]) for each in responses] == [
        ("now", "noon"),
        ("add", "7"),
    ]
    assert looking.parts[1].inline_data.data == PNG
    declared = types.Tool.model_validate(body["tools"][0]).function_declarations
    assert declared[0].parameters_json_schema == SCHEMA
    choice = types.ToolConfig.model_validate(body["toolConfig"]).function_calling_config
    assert (choice.mode, choice.allowed_function_names) == ("ANY", ["add"])
    assert body["generationConfig"]["responseJsonSchema"] == SCHEMA


@pytest.mark.usefixtures("script")
@pytest.mark.parametrize(
    ("model", "request_", "phrase"),
    [
        ("anthropic:m", Request([LOOKING], [ADD], "required"), "requires a call"),
        ("anthropic:m", Request([LOOKING], response_format={"type": "json_object"}), "no schema"),
        ("anthropic:m", Request([says("user", [picture(bytes(6_000_000))])]), "8.0 MB"),
        ("gemini:m", Request([LOOKING, TOOL_ROUND[3]]), "follows no call"),
        ("gemini:m", Request([LOOKING], tools=[7]), "not a Chat Completions request"),
        ("local:never-loaded", Request(TOOL_ROUND[:2], response_format=FORMAT), "response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_provider_cannot_take_is_refused_and_not_dropped(model, request_, phrase):
    with pytest.raises(ModelError, match=phrase):
        ModelSpec(model).previewer()(Call(request_, Budget(2048)))


def test_an_embedded_model_that_cannot_see_refuses_pictures(small_model):
    with pytest.raises(ModelError, match="pictures"):
        ModelSpec(f"local:{small_model}").previewer()(Call(Request([LOOKING]), Budget(2048)))


@pytest.fixture(scope="module")
def model_with_tools(small_model, tmp_path_factory):
    """The small model's weights under the chat template of SmolLM3, which offers tools."""
    from huggingface_hub import hf_hub_download

    try:
        template = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    except OSError as error:
        pytest.skip(f"SmolLM3's chat template cannot be downloaded: {error}")
    folder = tmp_path_factory.mktemp("with-tools")
    for file in Path(small_model).iterdir():
        (folder / file.name).symlink_to(file.resolve())
    shutil.copy(template, folder)
    return str(folder)


def test_a_real_template_shows_the_tools_and_the_calls_so_far(model_with_tools):
    prompts = Prompts(model_with_tools)
    text = prompts.render(prompts.chat_of(Request(TOOL_ROUND, [ADD, NOW])))
    tools, _, conversation = text.rpartition("</tools>")
    assert "'description': 'Sum'" in tools
    assert (
        '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>' in conversation
    )
    assert "noon" in conversation


def test_a_template_that_would_drop_the_tools_is_refused_before_the_run(small_model, cli, write):
    tasks = write(jsonl({"messages": TOOL_ROUND, "tools": [ADD], "answer": "3"}), "tasks.jsonl")
    outcome = cli(f"measure --model local:{small_model} --budgets 0 --out run --tasks", tasks)
    assert (outcome.code, Path("run").exists()) == (2, False)
    assert "row 1: The chat template" in outcome.words


def test_the_embedded_model_is_cut_and_forced_into_a_tool_call(model_with_tools, write, tmp_path):
    def round_of(a, b):
        function = {"name": "add", "arguments": {"a": a, "b": b}}
        written = (
            f"<think>\nI call add.\n</think>\n<tool_call>\n{json.dumps(function)}\n</tool_call>"
        )
        return [says("user", f"Add {a} and {b}."), says("assistant", written)]

    # So small a model calls a tool only if it is shown how.
    messages = [says("system", "Call add."), *round_of(3, 4), *round_of(8, 5), *round_of(6, 9)]
    gold = {"name": "add", "arguments": {"a": 1, "b": 2}}
    row = {"messages": [*messages, says("user", "Add 1 and 2.")], "tools": [ADD], "answer": gold}
    flags = {"budgets": [2], "attempts": 1, "temperature": 0, "answer_tokens": 48}
    tasks = write(jsonl(row), "tasks.jsonl")
    measured = thinkclock.measure(
        f"local:{model_with_tools}", tasks=tasks, out=tmp_path / "run", **flags
    )
    [trial] = thinkclock.show(measured).to_dict()["rows"]
    assert (trial["forced"], trial["finish"], trial["outcome"]) == (True, "tool_calls", "right")


def forced_by(url, thought, prefix="", **fields):
    """The text and the tool calls that a llama-server gives after a thought."""
    model = ModelSpec("llamacpp:m", url).open()
    request = Request([says("user", "Add 1 and 2.")], max_tokens=40, temperature=0, **fields)

    async def work():
        call = Call(request, Budget(), thought, prefix, prefill=Prefill.FIELD)
        return [each async for each in model.stream(call)]

    *answers, _ = run(model, work())
    assert all(isinstance(answer, Answer) for answer in answers)
    fields = whole_fields(answer.fields or {} for answer in answers)
    return "".join(answer.text for answer in answers), tool_calls_of(fields)


@pytest.mark.parametrize("thought", ["", "I call add"])
def test_a_real_server_is_forced_into_a_schema_a_tool_call_or_words(llama_with_qwen3, thought):
    text, _ = forced_by(llama_with_qwen3, thought, response_format=FORMAT)
    assert json.loads(text) == {"a": 1, "b": 2}
    _, calls = forced_by(llama_with_qwen3, thought, tools=[ADD], tool_choice="required")
    assert (calls[0].name, json.loads(calls[0].arguments)) == ("add", {"a": 1, "b": 2})
    text, _ = forced_by(llama_with_qwen3, thought, "1 + 2 =")
    assert text.startswith(" 3")


@given(cuts=st.lists(st.integers(0, 160), max_size=12))
def test_calls_are_found_wherever_the_chunks_split_them(cuts):
    text = (
        'a < b <tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
        '<tool_call>broken</tool_call><tool_call>{"name": "now"}'
    )
    edges = [0, *sorted(cuts), len(text)]
    reader = CallReader()
    events = []
    for start, end in pairwise(edges):
        events += reader.read(Answer(text[start:end], 1))
    events += reader.flush()
    message = whole_fields(event.fields or {} for event in events)
    assert [(call.name, call.arguments) for call in tool_calls_of(message)] == [
        ("add", '{"a": 1}'),
        ("now", "{}"),
    ]
    assert "".join(event.text for event in events) == "a < b <tool_call>broken</tool_call>"
    assert sum(event.tokens for event in events) == len(edges) - 1
