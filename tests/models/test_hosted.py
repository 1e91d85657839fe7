"""Hosted providers: their routes, their clouds, and what their models refuse.

Each error is in the words that the provider's users have reported.
"""

import base64
import json
import re
import struct
import zlib

import openai
import pytest
from openai.types.responses import ResponseInputParam, ResponseTextConfigParam, ToolParam
from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.conftest import KEY
from tests.models.test_conformance import PROMPT, events_of, run, scripted
from tests.models.test_mismatches import refusing, reply_of
from tests.models.test_whole_requests import WHOLE, calls_of, in_full
from tests.samples import ADD, says
from tests.scripted import SIGNATURE, TOOL_CALL, in_blocks, one_call, serving
from thinkclock.core.budgets import Budget, take_ceiling
from thinkclock.core.chat import Original, Request
from thinkclock.core.errors import InputError
from thinkclock.core.reply import PromptCounts
from thinkclock.models.protocol import Call, ModelError
from thinkclock.models.providers import ModelSpec

OFF = Budget(label="none")
LOW = Budget(label="low")


def preview(model, request, budget=LOW):
    return ModelSpec(model).open().preview(Call(request, budget))


def twice(model, call):
    async def work():
        for _ in range(2):
            events = [event async for event in model.stream(call)]
        return events

    return run(model, work())


def tool_round(*call_ids, **fields):
    messages = [says("user", "need 40 say 7")]
    for call_id in call_ids:
        call = {"id": call_id, "type": "function", "function": {"name": "add", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call], **fields})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": "3"})
    return Request(messages, [ADD])


@pytest.fixture(autouse=True)
def _no_addresses_from_the_environment(monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_VERSION", "AZURE_OPENAI_AD_TOKEN"):
        monkeypatch.delenv(name, raising=False)


def test_responses_gets_a_body_that_its_sdk_declares(script):
    model = scripted("responses", script)
    reply = run(model, one_call(model, WHOLE))
    assert (calls_of(reply), reply.finish) == ([("add", {"a": 1, "b": 2})], "tool_calls")
    assert reply.thinking.startswith("t1 t2")

    [body] = script.requests
    kinds = {"input": ResponseInputParam, "tools": list[ToolParam], "text": ResponseTextConfigParam}
    for name, kind in kinds.items():
        adapter = TypeAdapter(kind)
        assert in_full(adapter.validate_python(body[name])) == body[name]
    assert (body["store"], body["tool_choice"]) == (False, {"type": "function", "name": "add"})

    answered = Request([*PROMPT, {"role": "assistant", **reply.fields}])
    reasoning = model.preview(Call(answered))["input"][1]
    assert (reasoning["id"], reasoning["encrypted_content"]) == ("rs_1", SIGNATURE)


@pytest.mark.parametrize(
    ("fields", "route"),
    [
        ({}, "input"),
        ({"top_p": 1, "frequency_penalty": 0, "logprobs": False, "user": "u"}, "input"),
        ({"tools": [ADD], "seed": 1, "stop": "."}, "input"),
        ({"logprobs": True}, "messages"),
        ({"stop": "."}, "messages"),
        ({"seed": 1}, "messages"),
        ({"max_tokens": 5}, "messages"),
        ({"tools": [{"type": "custom", "custom": {"name": "sh"}}]}, "messages"),
    ],
)
def test_openai_is_called_by_responses_unless_only_chat_takes_the_request(fields, route):
    body = preview("openai:m", Request.of_fields(PROMPT, fields))
    assert route in body
    assert route == "input" or all(body.get(name, 5) == value for name, value in fields.items())


def test_a_runs_seed_does_not_cost_a_handover_its_summaries():
    body = preview("openai:m", Request(PROMPT, seed=1), Budget())
    assert (body["reasoning"], "seed" in body) == ({"summary": "auto"}, False)


def test_a_cap_of_the_governors_is_no_lower_than_openai_takes():
    original = Original("responses", {"input": "hi", "max_output_tokens": 40})
    body = preview("openai:m", Request(PROMPT, max_tokens=10, original=original))
    assert body["max_output_tokens"] == 16


NO_DISABLED = (
    '"thinking.type.disabled" is not supported for this model. Thinking defaults to adaptive mode '
    'when not specified; use "thinking.type.enabled" with "budget_tokens" for extended thinking.'
)
USE_BETWEEN_TOOLS = (
    'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead of '
    '{"type": "disabled"}.'
)
NO_ENABLED = (
    '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive" and '
    '"output_config.effort" to control thinking behavior.'
)
NO_EFFORTS = {
    f'"{effort}"': f"Unsupported value: '{effort}' is not supported with the 'm' model. Supported "
    "values are: 'low', 'medium', and 'high'."
    for effort in ("none", "minimal")
}
NO_REASONING = "Unsupported parameter: 'reasoning.effort' is not supported with this model."


@pytest.mark.parametrize(
    ("provider", "budget", "errors", "taken"),
    [
        ("anthropic", OFF, {"disabled": USE_BETWEEN_TOOLS}, "between_tools"),
        (
            "anthropic",
            Budget(0),
            {"disabled": NO_DISABLED, "between": NO_DISABLED.replace("disabled", "between_tools")},
            'adaptive.*"effort": "low"',
        ),
        ("anthropic", Budget(9000), {"enabled": NO_ENABLED}, '"effort": "medium"'),
        (
            "anthropic",
            Budget(),
            {"adaptive": "adaptive thinking is not supported on this model"},
            '"budget_tokens": 6144, "display": "summarized"',
        ),
        ("responses", Budget(0), NO_EFFORTS, '"effort": "low"'),
        ("openai", Budget(0), NO_EFFORTS, '"reasoning_effort": "low"'),
        ("responses", OFF, {"effort": NO_REASONING}, '"stream": true, "include"'),
        (
            "responses",
            LOW,
            {"summary": "Your organization must be verified to generate reasoning summaries."},
            '{"effort": "low"}',
        ),
        (
            "gemini",
            OFF,
            {
                'udget": 0': "Budget 0 is invalid. This model only works in thinking mode.",
                "MINIMAL": "Thinking level MINIMAL is not supported for this model.",
            },
            "LOW",
        ),
    ],
)
def test_a_model_is_sent_the_nearest_thinking_that_it_takes(
    script, caplog, provider, budget, errors, taken
):
    def fail(body):
        messages = [text for sign, text in errors.items() if sign in json.dumps(body)]
        return (400, {"message": messages[0]}) if messages else None

    script.length, script.fail = 3, fail
    assert twice(scripted(provider, script), Call(Request(PROMPT), budget))[-1].finish == "stop"
    assert len(script.requests) == len(errors) + 2
    assert re.search(taken, json.dumps(script.requests[-1]))
    assert caplog.text.count("nearest that it takes") == len(errors)


def test_an_error_that_echoes_one_caller_teaches_nothing(script):
    script.fail = lambda _: (400, {"message": NO_DISABLED})
    model = scripted("anthropic", script)
    with pytest.raises(ModelError):
        twice(model, Call(Request(PROMPT), OFF))
    assert model.preview(Call(Request(PROMPT), OFF))["thinking"] == {"type": "disabled"}


def test_no_model_is_sent_a_least_that_it_is_known_to_lack():
    def of_gemini(name):
        return preview(f"gemini:{name}", Request(PROMPT), OFF)["config"]["thinking_config"]

    assert of_gemini("gemini-2.5-pro")["thinking_budget"] == 128
    assert of_gemini("gemini-3-pro")["thinking_level"] == "LOW"
    assert preview("ollama:gpt-oss:20b", Request(PROMPT), OFF)["think"] == "low"
    assert preview("llamacpp:m", Request(PROMPT), OFF)["reasoning_budget_tokens"] == 0
    minimal = preview("anthropic:m", Request(PROMPT), Budget(label="minimal"))
    assert minimal["output_config"] == {"effort": "low"}
    _, ceiling = take_ceiling(Request(PROMPT, extra={"thinking": {"type": "between_tools"}}))
    assert ceiling.is_off


@pytest.mark.parametrize("model", ["anthropic:m", "gemini:m", "ollama:m"])
def test_fields_that_ask_for_nothing_are_taken_and_others_named(model):
    idle = {"top_p": 1, "frequency_penalty": 0, "prompt_cache_key": "k", "service_tier": "auto"}
    preview(model, Request(PROMPT, extra=idle))
    for name, value in {"logit_bias": {"1": 5}, "service_tier": "scale"}.items():
        with pytest.raises(ModelError, match=name):
            preview(model, Request(PROMPT, extra={name: value}))


def test_claudes_temperature_is_sent_or_else_warned_of(caplog):
    request = Request(PROMPT, temperature=0)
    assert preview("anthropic:warm", request, OFF)["temperature"] == 0
    assert not caplog.text
    assert "temperature" not in preview("anthropic:warm", request)
    assert '"temperature"' in caplog.text


@pytest.mark.parametrize(
    ("provider", "usual", "reason"),
    [
        ("anthropic", "end_turn", "schema_enforcement_failed"),
        ("gemini", "STOP", "MALFORMED_FUNCTION_CALL"),
        ("gemini", "STOP", "OTHER"),
    ],
)
def test_a_broken_reply_is_an_error(script, provider, usual, reason):
    script.length = 1
    script.rewrite = lambda event: json.loads(json.dumps(event).replace(usual, reason))
    with pytest.raises(ModelError, match=reason):
        reply_of(script, provider)


@pytest.mark.parametrize("counted_in", ["message_start", "message_delta"])
def test_claudes_prompt_is_counted_whenever_it_says_with_its_cache_writes(script, counted_in):
    counts = {"input_tokens": 5, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 700}
    counts["cache_creation"] = {"ephemeral_1h_input_tokens": 400, "ephemeral_5m_input_tokens": 300}

    def count(event):
        usage = event.get("message", event).get("usage", {})
        usage |= counts if event["type"] == counted_in else {"input_tokens": 0}
        return event

    script.length, script.rewrite = 2, count
    model = scripted("anthropic", script)
    first, *_, end = run(model, events_of(model, Request(PROMPT)))
    expected = (765, 60, 700, 400)
    assert first.prompt == (PromptCounts(*expected) if counted_in == "message_start" else None)
    written = (end.cache_write_tokens, end.long_cache_write_tokens)
    assert (end.prompt_tokens, end.cached_tokens, *written) == expected


@pytest.mark.parametrize("first", [{}, {"function": None}, {"function": {"arguments": ""}}])
def test_a_call_whose_first_delta_names_no_function_is_read(script, monkeypatch, first):
    opening = {"index": 0, "id": "call_1", "type": "function"} | first
    naming = {"index": 0, "function": {"name": "add"}}
    monkeypatch.setattr("tests.scripted.TOOL_CALL", [opening, naming, *TOOL_CALL[1:]])
    script.length = 1
    assert calls_of(reply_of(script, tools=[ADD])) == [("add", {"a": 1, "b": 2})]


def sent_to_claude(budget, **fields):
    """What Claude is sent for a request that came in its own API."""
    body = {"messages": [says("user", PROMPT)], "max_tokens": 4000, **fields}
    request = Request(body["messages"], original=Original("messages", body))
    return preview("anthropic:m", request, budget)


def test_an_edit_that_clears_thinking_goes_only_with_thinking():
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    for budget, kept in [(Budget(1024), edits), (Budget(0), edits[1:])]:
        body = sent_to_claude(budget, context_management={"edits": edits})
        assert body["context_management"] == {"edits": kept}


def test_a_temperature_with_no_thinking_asked_for_is_sent_as_it_came():
    body = sent_to_claude(Budget(), temperature=0)
    assert body["temperature"] == 0
    assert "thinking" not in body


def test_ollama_gets_back_the_thinking_that_led_to_a_call():
    body = preview("ollama:m", tool_round("c", reasoning_content="I add."))
    assert body["messages"][1]["thinking"] == "I add."


@pytest.mark.parametrize(
    ("model", "by_chat"), [("anthropic:m", False), ("openai:m", False), ("openai:m", True)]
)
def test_another_models_call_ids_are_made_acceptable(model, by_chat):
    request = tool_round("call_0", "call_0", "functions.add:2", "c" * 90, None, reasoning="Hm.")
    if by_chat:
        request = Request(request.messages, seed=1)
    sent = json.dumps(preview(model, request))
    ids = re.findall(r'"(?:id|call_id|tool_use_id|tool_call_id)": "(.*?)"', sent)
    assert ids[::2] == ids[1::2]
    assert len(set(ids)) == 5
    assert all(re.fullmatch(r"[\w-]{1,40}", each) for each in ids)
    assert "Hm." not in sent


def test_claude_does_not_think_amid_a_round_of_calls_that_it_did_not_sign():
    def thinking(request):
        return preview("anthropic:m", request, Budget(2048))["thinking"]["type"]

    own = {"type": "reasoning.text", "signature": "s", "format": "anthropic-claude-v1"}
    assert thinking(tool_round("c", reasoning_details=[own])) == "enabled"
    foreign = tool_round("c", reasoning_details=[own | {"format": "google-gemini-v1"}])
    assert thinking(foreign) == "disabled"
    assert thinking(foreign.followed_by([says("assistant", "3"), *PROMPT])) == "enabled"


@pytest.mark.parametrize(
    ("provider", "kind", "message", "calls"),
    [
        ("anthropic", "anthropic-claude-v1", "Invalid `signature` in `thinking` block", 4),
        ("responses", "openai-responses-v1", "The encrypted content x could not be verified.", 4),
        ("openai", "any", "'messages.1': property 'reasoning_details' is unsupported", 3),
    ],
)
def test_signed_thinking_that_a_server_refuses_is_taken_out(script, provider, kind, message, calls):
    detail = {"type": "reasoning.encrypted", "data": "another account's", "format": kind}
    script.length = 1
    script.fail = refusing(lambda body: "another account" in str(body), message)
    events = twice(scripted(provider, script), Call(tool_round("c", reasoning_details=[detail])))
    assert (events[-1].finish, len(script.requests)) == ("tool_calls", calls)


@pytest.mark.parametrize("chat_only", [{}, {"logit_bias": {"1": 5}}])
def test_azures_dated_routes_are_called_as_its_sdk_calls_them(script, monkeypatch, chat_only):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    script.length, version = 40, "2025-04-01-preview"
    address = f"{script.url}/openai/deployments/d/chat/completions?api-version={version}"
    model = ModelSpec("azure:d", address).open()
    assert run(model, one_call(model, Request(PROMPT, extra=chat_only))).answer == "7"

    with openai.AzureOpenAI(azure_endpoint=script.url, api_version=version) as sdk:
        if chat_only:
            sdk.chat.completions.create(model="d", messages=PROMPT)
        else:
            list(sdk.responses.create(model="d", input="hi", stream=True))
    assert script.urls[0] == script.urls[1]
    assert [each["api-key"] for each in script.headers] == [KEY, KEY]


def test_azure_takes_an_endpoint_and_a_token_and_no_other_query(script, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", script.url)
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "a-token-of-entra")
    script.fail = lambda _: 401
    model = ModelSpec("azure:d").open()
    with pytest.raises(ModelError, match=r"Bearer \[key\]"):
        run(model, one_call(model, Request(PROMPT)))
    assert script.urls == [f"{script.url}/openai/v1/responses"]
    with pytest.raises(InputError, match="a query"):
        ModelSpec("azure:d", f"{script.url}?api-key=secret&api-version=1")


@pytest.mark.parametrize(
    ("name", "route"),
    [("claude-m", "anthropic/models/claude-m:streamRawPredict"), ("gemini-m", "google/models/")],
)
def test_vertex_serves_claude_and_gemini(script, monkeypatch, name, route):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west1")
    monkeypatch.setenv("TOKEN", "an-access-token")
    script.length = 40
    model = ModelSpec(f"vertex:{name}", script.url, api_key_env="TOKEN").open()
    assert run(model, one_call(model, Request(PROMPT))).answer == "7"
    assert f"/projects/p/locations/europe-west1/publishers/{route}" in script.urls[0]
    assert script.keys == ["Bearer an-access-token"]


def aws_frame(event):
    """An event in AWS's binary event stream encoding."""
    headers = b"".join(
        struct.pack(">B", len(name)) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in {b":event-type": b"chunk", b":message-type": b"event"}.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def test_bedrock_gets_a_signed_call_and_its_errors_hold_no_token(script, monkeypatch):
    fakes = {"ACCESS_KEY_ID": "AKIAFAKE", "SECRET_ACCESS_KEY": "fake", "SESSION_TOKEN": KEY}
    for name, value in (fakes | {"REGION": "eu-west-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)
    script.length = 40

    async def invoke(request):
        script.keys.append(request.headers["authorization"])
        if len(script.keys) > 1:
            return JSONResponse(
                {"message": f"It should have been {request.headers['x-amz-security-token']}"}, 403
            )
        events = in_blocks(script.anthropic(await request.json()))
        return Response(b"".join([aws_frame(event) async for event in events]))

    route = Route("/model/eu.claude/invoke-with-response-stream", invoke, methods=["POST"])
    with serving(Starlette(routes=[route])) as url:
        model = ModelSpec("bedrock:eu.claude", url).open()
        with pytest.raises(ModelError, match="should have been") as failure:
            twice(model, Call(Request(PROMPT)))
    assert script.generated == 41
    assert re.match(r"AWS4-HMAC-SHA256 Credential=AKIAFAKE/\d+/eu-west-1/bedrock/", script.keys[0])
    assert KEY not in str(failure.value)
