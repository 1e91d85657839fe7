"""A governed request whose model is called in the caller's own API loses nothing either way."""

import json

import httpx
import pytest

from tests.models.test_conformance import events_of, run, scripted
from tests.proxy.clients import APIS, Chat, Messages, Responses, body_for, root_of
from tests.samples import SCHEMA, says
from tests.scripted import SIGNATURE, item_done
from thinkclock.models.chat_stream import EventReader
from thinkclock.proxy.wires import messages as messages_wire
from thinkclock.proxy.wires.native import read_native

CLAUDE = {"model": "anthropic:m"}
OPENAI = {"model": "responses:m"}
HANDOVER = {"control": "handover"}
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
PAGE = {"url": "https://example.org", "title": "Seven"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
FOUND = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "encrypted_content": "e", **PAGE}],
}
CITATION = {"type": "web_search_result_location", "cited_text": "7", "encrypted_index": "i", **PAGE}

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
both_apis = pytest.mark.parametrize(("api", "served"), [(Messages, CLAUDE), (Responses, OPENAI)])


def without_tools(body):
    """The script would call a function."""
    return {name: value for name, value in body.items() if name != "tools"}


def searching(usual):
    """Claude, which searches the web between its thinking and its answer, and cites a page."""

    async def reply(body):
        async for event in usual(without_tools(body)):
            is_text = "text" in event.get("delta", {})
            if is_text:
                query = {"type": "input_json_delta", "partial_json": '{"query": "7"}'}
                yield {"type": "content_block_start", "content_block": SEARCH | {"input": {}}}
                yield {"type": "content_block_delta", "index": 0, "delta": query}
                yield {"type": "content_block_start", "content_block": FOUND}
            if event["type"] == "message_delta":
                event["usage"]["server_tool_use"] = {
                    "web_search_requests": 1,
                    "web_fetch_requests": 0,
                }
                event["delta"] = {"stop_reason": "pause_turn", "novel": 1}
            yield event
            if is_text:
                yield event | {"delta": {"type": "citations_delta", "citation": CITATION}}

    return reply


@both_ways
def test_claude_gets_what_its_caller_wrote_and_the_caller_what_claude_did(proxy, script, streamed):
    script.length = 2
    script.anthropic = searching(script.anthropic)
    client = Messages(root_of(proxy({0: 4096}, CLAUDE)), streamed)
    content = [
        {"type": "document", "source": PDF, "citations": {"enabled": True}, **MARK},
        {"type": "text", "text": "need 1 say 7"},
    ]
    fields = {
        "system": [{"type": "text", "text": "Be brief.", **MARK}],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "u"},
        "novel": {"a": None},
    }
    limit = {"type": "enabled", "budget_tokens": 2000}
    turn = client.say(
        content, thinking=limit, extra_body=fields, extra_headers={"anthropic-beta": "a,b"}
    )

    ours = {"model": "m", "stream": True, "thinking": limit | {"display": "summarized"}}
    messages = [{"role": "user", "content": content}]
    assert script.requests == [fields | ours | {"messages": messages, "max_tokens": 8000}]
    assert script.headers[0]["anthropic-beta"] == "a,b"
    blocks = [
        {"type": "thinking", "thinking": "t1 t2 ", "signature": SIGNATURE},
        SEARCH | {"input": {"query": "7"}},
        FOUND,
        {"type": "text", "text": "7", "citations": [CITATION]},
    ]
    assert [block.to_dict(exclude_none=True) for block in client.reply.content] == blocks
    assert (turn.tokens, client.reply.stop_reason) == ((200, 3), "pause_turn")
    assert client.reply.usage.server_tool_use.web_search_requests == 1
    if not streamed:
        assert (client.reply.novel, client.reply.thinkclock["budget"]) == (1, 2000)

    client.go_on()  # a paused turn is sent back as it is
    assert script.requests[1]["messages"][1]["content"] == blocks


@both_ways
def test_so_do_openai_and_its_caller(proxy, script, streamed):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    search["action"] = {"type": "search", "query": "7"}

    async def reply(body, usual=script.responses):
        async for event in usual(without_tools(body)):
            if event["type"] == "response.completed":
                yield {"type": "response.output_item.added", "output_index": 2, "item": search}
                yield item_done(2, search)
                event["response"]["novel"] = 1
            yield event

    script.length, script.responses = 2, reply
    client = Responses(root_of(proxy({0: "high"}, OPENAI)), streamed)
    fields = {"prompt_cache_key": "k", "tools": [{"type": "web_search"}], "novel": [1]}
    content = [
        {"type": "input_file", "file_id": "f"},
        {"type": "input_text", "text": "need 1 say 7"},
    ]
    reasoning = {"effort": "low", "summary": "detailed", "context": "all_turns"}
    turn = client.say(
        content, reasoning=reasoning, extra_body=fields, include=["web_search_call.results"]
    )

    ours = {"model": "m", "stream": True, "store": False, "max_output_tokens": None}
    ours["include"] = ["web_search_call.results", "reasoning.encrypted_content"]
    given = {"input": [{"role": "user", "content": content}], "reasoning": reasoning}
    assert script.requests == [fields | ours | given]
    thought, _, searched = client.reply.output
    assert (thought.id, thought.summary[0].text, searched.to_dict()) == ("rs_1", "t1 t2 ", search)
    assert (turn.text, turn.tokens, client.reply.novel) == ("7", (200, 3), 1)
    assert client.reply.thinkclock["budget"] == "low"

    client.sdk.responses.create(model="m", input="And?", previous_response_id=client.reply.id)
    assert script.requests[1]["input"][1]["encrypted_content"] == SIGNATURE
    assert "previous_response_id" not in script.requests[1]


def think_for_ever(script):
    script.length, script.token_s = 10**6, 0.002
    script.answer = lambda *_: "7"


@both_apis
@both_ways
def test_two_calls_make_one_reply_whose_history_the_provider_takes(
    proxy, script, api, served, streamed
):
    think_for_ever(script)
    client = api(root_of(proxy({0: 5}, served | HANDOVER)), streamed)
    assert client.say("hi").text == "7"
    assert len(script.requests) == 2
    if streamed:
        shown = client.reply.content if api is Messages else client.reply.output
        assert [each.type for each in shown] in (["thinking", "text"], ["reasoning", "message"])
        assert "t1 t2 " in shown[0].to_json()

    client.say("And?")
    sent = json.dumps(script.requests[2])
    assert "thinkclock" not in sent
    assert "t1" not in sent
    assert '"7"' in sent


@both_apis
def test_nor_does_our_signature_reach_it_in_a_relayed_turn(proxy, script, api, served):
    think_for_ever(script)
    governed = api(root_of(proxy({0: 5}, served | HANDOVER)), streamed=True)
    governed.say("hi")
    script.length = 1
    control = root_of(proxy({0: "low"}, served | {"share": 0}))
    history = [*governed.history, {"role": "user", "content": "And?"}]
    body = {"input" if api is Responses else "messages": history, "max_tokens": 9}
    content = json.dumps(body, default=lambda part: part.to_dict())
    assert "thinkclock" in content
    httpx.post(control + api.path, content=content).raise_for_status()
    assert "thinkclock" not in json.dumps(script.requests[2])


def test_an_answer_that_began_just_as_its_call_was_hung_up_on_is_not_sent(script):
    script.length = 2
    model = scripted("anthropic", script)
    body = {"messages": [{"role": "user", "content": "need 1 say 7"}]}
    request, writer = read_native(messages_wire.Messages(), body, {}, "m")

    async def two_calls():
        first = await events_of(model, request)
        return first[:1] + await events_of(model, request.followed_by([says("user", "Well?")]))

    chunks = run(model, two_calls())[:-1]
    sent = EventReader().feed(b"".join(map(writer.chunk, chunks)))
    assert [each["delta"]["text"] for each in sent if "text" in each.get("delta", {})] == ["-1"]
    assert [each["index"] for each in sent if each["type"] == "content_block_start"] == [0, 1, 2]


def long_conversation(api):
    """Sixty turns with tool calls, marked for the cache as each API's clients do it."""
    messages = []
    for number in range(20):
        messages.append({"role": "user", "content": f"Question {number}"})
        call_id = "functions.add:0"  # as Kimi writes it, in every turn
        if api is Messages:
            use = {"type": "tool_use", "id": call_id, "name": "add", "input": {}}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": "3"}
            messages += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ]
        else:
            call = {"id": call_id, "function": {"name": "add", "arguments": "{}"}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": "3"})
    messages.append({"role": "user", "content": [{"type": "text", "text": "Well?", **MARK}]})
    system = [{"type": "text", "text": "Use the tools.", **MARK}]
    if api is Messages:
        tools = [{"name": "add", "input_schema": SCHEMA, **MARK}]
        return {"system": system, "messages": messages, "tools": tools, "max_tokens": 8000}
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}, **MARK}]
    return {"messages": [{"role": "system", "content": system}, *messages], "tools": tools}


@pytest.mark.parametrize("api", [Messages, Chat])
def test_a_long_conversation_has_the_same_cacheable_prefix_cut_or_not(proxy, script, api):
    url = root_of(proxy({0: 5}, CLAUDE | HANDOVER)) + api.path
    script.length = 2
    httpx.post(url, json=long_conversation(api)).raise_for_status()
    think_for_ever(script)
    httpx.post(url, json=long_conversation(api)).raise_for_status()

    assert [len(body["messages"]) for body in script.requests] == [61, 61, 63]
    [prefix] = {
        json.dumps([body["tools"], body["system"], body["messages"][:61]])
        for body in script.requests
    }
    assert prefix.count(json.dumps(MARK)[1:-1]) == 3


@pytest.mark.parametrize("api", APIS)
def test_each_provider_gets_back_only_its_own_signed_thinking(proxy, script, api):
    script.length = 2
    roots = [root_of(proxy({0: "low"}, served)) for served in (CLAUDE, OPENAI)]
    claude, openai = map(api, roots)
    openai.history = claude.history
    calls = claude.say("hi", tools=True).calls
    for client in (openai, claude, openai):
        calls = client.give_result(calls[0][0], "3", tools=True).calls

    to_claude, to_openai = script.requests[2:]
    turns = [each["content"] for each in to_claude["messages"] if each["role"] == "assistant"]
    kinds = [[block["type"] for block in turn] for turn in turns]
    assert kinds == [["thinking", "tool_use", "tool_use"], ["tool_use"]]
    assert turns[0][0] == {"type": "thinking", "thinking": "t1 t2 ", "signature": SIGNATURE}
    [reasoning] = [each for each in to_openai["input"] if "encrypted_content" in each]
    assert (reasoning["id"], reasoning["encrypted_content"]) == ("rs_2", SIGNATURE)


@both_apis
def test_a_stream_that_breaks_off_says_so(proxy, script, api, served):
    script.rewrite = lambda event: None if "t3" in str(event) else event
    url = root_of(proxy({0: "unlimited"}, served)) + api.path
    reply = httpx.post(url, json=body_for(api, stream=True))
    assert "event: error" in reply.text
    assert "ended before the reply" in reply.text


@pytest.mark.parametrize(
    ("api", "served", "fields", "named"),
    [
        (Responses, OPENAI, {"background": True}, "background"),
        (Responses, OPENAI, {"reasoning": {"effort": "nnone"}}, "nnone"),
        (Responses, OPENAI, {"tools": [7]}, "not a Responses request"),
        (Messages, CLAUDE, {"messages": "hi"}, "messages"),
        (Messages, CLAUDE, {"messages": [{"role": "user", "content": [7]}]}, "not a Messages"),
    ],
)
def test_what_cannot_be_governed_is_refused_by_name(proxy, script, api, served, fields, named):
    url = root_of(proxy({0: "low"}, served)) + api.path
    reply = httpx.post(url, json=body_for(api) | fields)
    assert (reply.status_code, script.requests) == (400, [])
    assert named in reply.text
