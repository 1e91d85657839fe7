"""What agents and frameworks rely on in a reply, beyond what an SDK checks."""

import json
import re

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.proxy.clients import APIS, Chat, Messages, Responses, body_for, root_of
from tests.scripted import Direct, Script, eventually, in_virtual_time, serving
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import Slo
from thinkclock.models.protocol import Control
from thinkclock.proxy.wires.base import HttpOutcome, prompt_tokens

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
MARK = {"cache_control": {"type": "ephemeral"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "crm",
        "description": "Customers.",
        "tools": [{"type": "function", "name": "find", "parameters": {"type": "object"}}],
    },
]


def call(index, name, arguments):
    return {"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}


def events_of(url, api, **fields):
    text = httpx.post(url + api.path, json=body_for(api, stream=True, **fields)).text
    return [json.loads(each) for each in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]


@pytest.mark.parametrize("api", APIS)
def test_usage_has_the_answering_calls_prompt_and_our_object_the_sum(proxy, script, api):
    usual = script.usage_of
    script.counts_each_chunk = True
    script.usage_of = lambda n: (
        usual(n)
        | {
            "prompt_tokens": 250,
            "prompt_tokens_details": {"cached_tokens": 240},
        }
    )
    client = api(root_of(proxy()))
    assert client.say("hi").tokens[0] == 250
    assert ": 240" in client.reply.usage.to_json()
    facts = client.reply.thinkclock
    assert (facts["calls"], facts["prompt_tokens"], facts["cached_tokens"]) == (2, 450, 240)


def test_usage_has_one_prompt_when_a_hedge_answers(policy):
    script = Script(length=10**6, token_s=lambda counts: 0.01 if counts["answer"] else 1)
    rules = read_policy(policy({0: "none", 1: "high"}))
    governor = AsyncGovernor(Direct(script, (Control.EFFORT,)), rules, hedge=True)
    outcome = HttpOutcome(
        slo=Slo(arrived_s=0, deadline_s=3),
        request=Request.of_prompt("hi"),
        api="chat",
        id="r",
        traceparent=None,
    )
    reply = in_virtual_time(governor.answer(outcome))
    assert (reply.fallback, reply.prompt_tokens, prompt_tokens(outcome)) == (True, 400, 200)


@both_ways
def test_custom_and_namespaced_tools_make_a_round_trip(proxy, script, monkeypatch, streamed):
    patch = json.dumps({"input": '*** Begin "Patch"\n'})
    rest = {"index": 0, "function": {"arguments": patch[5:]}}
    deltas = [call(0, "apply_patch", patch[:5]), rest, call(1, "crm__find", '{"q": 1}')]
    monkeypatch.setattr("tests.scripted.TOOL_CALL", deltas)
    client = Responses(root_of(proxy({0: 200})), streamed)
    client.say("hi", extra_body={"tools": CODEX_TOOLS})
    _, custom, found = client.reply.output
    assert (custom.type, custom.name) == ("custom_tool_call", "apply_patch")
    assert custom.input == '*** Begin "Patch"\n'
    assert (found.namespace, found.name, found.arguments) == ("crm", "find", '{"q": 1}')
    assert client.reply.thinkclock["left_out"] == ["tools.format"]  # it is shown, but not enforced
    patching, finding = (tool["function"] for tool in script.requests[0]["tools"])
    assert GRAMMAR["definition"] in patching["description"]
    assert (finding["name"], finding["description"]) == ("crm__find", "Customers.")

    client.history.append({"type": "custom_tool_call_output", "call_id": "c0", "output": "Done."})
    client.give_result("c1", "Ada")
    _, called, *results = script.requests[-1]["messages"]
    assert [each["function"] for each in called["tool_calls"]] == [
        {"name": "apply_patch", "arguments": patch},
        {"name": "crm__find", "arguments": '{"q": 1}'},
    ]
    assert [each["content"] for each in results] == ["Done.", "Ada"]


def test_tools_that_a_model_could_not_tell_apart_are_refused(proxy):
    tools = [*CODEX_TOOLS, {"type": "function", "name": "crm__find"}]
    reply = httpx.post(root_of(proxy()) + Responses.path, json=body_for(Responses, tools=tools))
    assert (reply.status_code, "crm__find" in reply.text) == (400, True)


@both_ways
def test_unsigned_thinking_has_a_signature_that_goes_no_further(proxy, script, streamed):
    client = Messages(root_of(proxy()), streamed)
    client.say("hi", tools=True)
    assert client.reply.content[0].signature
    client.give_result("call_1", "3")
    called = script.requests[-1]["messages"][1]
    assert ("reasoning_content" in called, "reasoning_details" in called) == (True, False)


def test_thinking_is_a_summary_too_and_may_come_back_as_that_alone(proxy, script):
    script.length = 2
    url = root_of(proxy())
    tools = [{"type": "function", "name": "add"}]
    events = events_of(url, Responses, tools=tools, include=["reasoning.encrypted_content"])
    summary = [each["delta"] for each in events if each["type"].endswith("summary_text.delta")]
    assert summary == ["t1 ", "t2 "]
    thought, called = events[-1]["response"]["output"]
    assert thought["encrypted_content"]
    del thought["content"]
    client = Responses(url)
    client.history = [{"role": "user", "content": "hi"}, thought, called]
    client.give_result("call_1", "3")
    assert script.requests[-1]["messages"][1]["reasoning_content"] == "t1 t2 "


@pytest.mark.parametrize(("is_counted", "tokens"), [(True, 200), (False, 100)])
def test_a_messages_stream_starts_with_the_prompts_count(proxy, script, is_counted, tokens):
    script.counts_each_chunk = is_counted
    start, *_ = events_of(root_of(proxy()), Messages, text="word" * 100)
    assert start["message"]["usage"]["input_tokens"] == tokens


@pytest.mark.parametrize(("status", "tokens"), [(200, 77), (404, 100)])
def test_tokens_are_counted_by_the_server_or_else_estimated(proxy, status, tokens):
    async def count(request):
        assert (await request.json())["model"] == "m"
        return JSONResponse({"input_tokens": 77}, status)

    routes = [Route("/v1/messages/count_tokens", count, methods=["POST"])]
    with serving(Starlette(routes=routes)) as url:
        sdk = Messages(root_of(proxy(served={"base_url": f"{url}/v1", "control": "budget"}))).sdk
        counted = sdk.messages.count_tokens(**body_for(Messages, "word" * 100, model="any"))
    assert counted.input_tokens == tokens
    assert counted.thinkclock["usage_estimated"] is (status != 200)


@pytest.mark.parametrize("api", APIS)
@both_ways
def test_calls_with_no_arguments_or_a_late_name_can_be_run(proxy, monkeypatch, api, streamed):
    late_name = {"index": 2, "function": {"name": "add", "arguments": '{"a": 1}'}}
    deltas = [call(0, "now", None), call(1, "now", ""), {"index": 2, "id": "c2"}, late_name]
    monkeypatch.setattr("tests.scripted.TOOL_CALL", deltas)
    calls = api(root_of(proxy({0: 0})), streamed).say("hi", tools=True).calls
    assert calls == [("c0", "now", {}), ("c1", "now", {}), ("c2", "add", {"a": 1})]


def test_a_call_that_is_cut_off_is_not_given_empty_arguments(proxy, script, monkeypatch):
    monkeypatch.setattr("tests.scripted.TOOL_CALL", [call(0, "delete", "")])
    ended = '"finish_reason": "tool_calls"'
    script.rewrite = lambda chunk: json.loads(
        json.dumps(chunk).replace(ended, '"finish_reason": "length"')
    )
    url = root_of(proxy({0: 0}))
    tools = [{"type": "function", "function": {"name": "delete"}}]
    for stream in (False, True):
        text = httpx.post(url + Chat.path, json=body_for(Chat, tools=tools, stream=stream)).text
        assert re.findall(r'"arguments":"(.*?)"', text) == [""]


@pytest.mark.parametrize(
    ("api", "fields", "left_out"),
    [
        (Chat, {"user": "u"}, []),
        (Responses, {"truncation": "disabled", "include": ["reasoning.encrypted_content"]}, []),
        (Responses, {"truncation": "auto", "service_tier": "flex"}, ["service_tier", "truncation"]),
        (Responses, {"include": ["message.output_text.logprobs"]}, ["include"]),
        (Responses, {"reasoning": {"mode": "pro", "summary": "auto"}}, ["reasoning.mode"]),
        (Messages, {"inference_geo": "us", "speed": None}, ["inference_geo"]),
        (Messages, {"system": [{"type": "text", "text": "A", **MARK}]}, ["content.cache_control"]),
        (Messages, {"tools": [{"name": "a", "input_schema": {}, **MARK}]}, ["tools.cache_control"]),
    ],
)
def test_a_hint_that_is_not_carried_over_is_named(proxy, api, fields, left_out):
    reply = httpx.post(root_of(proxy()) + api.path, json=body_for(api, **fields))
    assert reply.json()["thinkclock"]["left_out"] == left_out


def test_cache_marks_reach_claude_behind_a_gateway_and_no_other_server(proxy, script):
    marked = [{"type": "text", "text": "hi", **MARK}]
    body = body_for(Messages, marked, system=marked)
    for name, content, left_out in [
        ("anthropic/claude", marked, ["anthropic-beta"]),
        ("m", "hi", ["anthropic-beta", "content.cache_control"]),
    ]:
        url = root_of(proxy({0: 200}, {"model": f"vllm:{name}"})) + Messages.path
        reply = httpx.post(url, json=body, headers={"anthropic-beta": "new"})
        assert [each["content"] for each in script.requests[-1]["messages"]] == [content] * 2
        assert reply.json()["thinkclock"]["left_out"] == left_out


def test_the_metrics_time_a_miss_and_agree_on_every_outcome(proxy, script):
    url = root_of(proxy())
    script.first_s = 60
    assert httpx.post(url + Chat.path, json=body_for(Chat), headers={"X-Deadline": "1s"}).is_error
    script.fail = lambda _: 400
    assert httpx.post(url + Chat.path, json=body_for(Chat)).status_code == 400

    def values(name):
        pattern = rf'^thinkclock_{name}{{.*?(?:outcome="(\w+)".*)?}} (.*)'
        found = re.findall(pattern, httpx.get(f"{url}/metrics").text, re.MULTILINE)
        return {outcome: float(value) for outcome, value in found if float(value)}

    eventually(lambda: len(values("outcomes_total")) == 2)
    assert values("requests_total") == values("outcomes_total") == {"missed": 1, "invalid": 1}
    for name in ("request_seconds", "first_answer_seconds"):
        assert values(f"{name}_count") == {"": 1}
        assert values(f"{name}_sum")[""] > 0.9
