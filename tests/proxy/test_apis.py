"""The three APIs, through their official SDKs, over each kind of provider."""

import json

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse

from tests.proxy.clients import APIS, STATUS_ERRORS, Chat, Messages, Responses, body_for, root_of
from tests.real_servers import is_checking
from tests.scripted import ANTHROPIC_CALLS, GEMINI_CALLS, TOOL_CALL, eventually

every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
FIFTY = "".join(f"t{n} " for n in range(1, 51))
SIGNED = [
    {"type": "reasoning.text", "text": "t1 t2 ", "signature": "sig", "format": "f", "index": 0},
    {"type": "reasoning.encrypted", "data": "opaque", "format": "f", "index": 1},
]


@every_api
@both_ways
def test_a_tool_conversation_of_two_turns(proxy, script, api, streamed):
    client = api(root_of(proxy()), streamed)
    first = client.say("need 40 say 7", tools=True)
    assert first == (FIFTY, "", [("call_1", "add", {"a": 1, "b": 2})], (200, 51))
    assert client.streamed or client.reply.thinkclock["prompt_tokens"] == 350  # of both calls
    second = client.give_result("call_1", "3")
    assert (second.thinking, second.text, second.calls) == (FIFTY, "7", [])

    question, called, result = script.requests[2]["messages"]
    assert question == {"role": "user", "content": "need 40 say 7"}
    assert called["tool_calls"][0]["id"] == "call_1"
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"a": 1, "b": 2}
    assert called["reasoning_content"] == FIFTY
    assert result == {"role": "tool", "tool_call_id": "call_1", "content": "3"}


@every_api
@both_ways
def test_signed_reasoning_reaches_the_client_and_comes_back(proxy, script, api, streamed):
    def sign(chunk):
        """As OpenRouter does: the text in pieces, and the signature after them."""
        for choice in chunk["choices"]:
            delta = choice["delta"]
            if "reasoning_content" in delta:
                piece = {"text": delta["reasoning_content"], "signature": ""}
                delta["reasoning_details"] = [SIGNED[0] | piece]
            elif "id" in delta.get("tool_calls", [{}])[0]:
                delta["reasoning_details"] = [SIGNED[0] | {"text": ""}, SIGNED[1]]
        return chunk

    script.length = 2
    script.rewrite = sign
    client = api(root_of(proxy()), streamed)
    client.say("need 1 say 7", tools=True)
    client.give_result("call_1", "3")
    assert script.requests[-1]["messages"][1]["reasoning_details"] == SIGNED


@every_api
@both_ways
def test_anthropics_own_thinking_blocks_come_back_to_it(proxy, script, api, streamed):
    block = {"type": "thinking", "thinking": "t1 t2 ", "signature": "signed"}

    async def reply(body, usual=script.anthropic):
        async for event in usual(body):
            if event.get("delta", {}).get("thinking") == "t1 ":
                empty = block | {"thinking": "", "signature": ""}
                yield {"type": "content_block_start", "index": 0, "content_block": empty}
            if event is ANTHROPIC_CALLS[0]:
                delta = {"type": "signature_delta", "signature": "signed"}
                yield {"type": "content_block_delta", "index": 0, "delta": delta}
            yield event

    script.length = 2
    script.anthropic = reply
    client = api(root_of(proxy({0: 1024}, {"model": "anthropic:m"})), streamed)
    calls = client.say("need 1 say 7", tools=True).calls
    assert calls == [("toolu_1", "add", {"a": 1, "b": 2}), ("toolu_2", "now", {})]
    if api is Messages:
        assert client.reply.content[0].to_dict() == block
    client.give_result("toolu_1", "3")
    assert script.requests[-1]["messages"][1]["content"][0] == block


@every_api
def test_a_request_for_one_call_reaches_anthropic_in_its_own_form(proxy, script, api):
    client = api(root_of(proxy({0: 0}, {"model": "anthropic:m"})))
    client.say("hi", tools=True, must_call=True)
    assert script.requests[0]["tool_choice"] == {"type": "any", "disable_parallel_tool_use": True}


@every_api
def test_geminis_signature_comes_back_on_its_call(proxy, script, monkeypatch, api):
    monkeypatch.setitem(GEMINI_CALLS[0], "thoughtSignature", "c2lnbmVk")
    client = api(root_of(proxy({0: 8}, {"model": "gemini:m"})))
    headers = {"X-Request-Id": "r1"}
    call_id, _, _ = client.say("need 1 say 7", tools=True, extra_headers=headers).calls[0]
    client.give_result(call_id, "3")
    assert script.requests[-1]["contents"][1]["parts"][0]["thoughtSignature"] == "c2lnbmVk"
    assert script.headers[0]["x-request-id"] == "r1"


@pytest.mark.parametrize(("api", "streamed"), [(Chat, False), (Responses, True), (Messages, True)])
def test_a_real_server_is_called_with_tools_and_given_the_result(
    proxy, llama_with_qwen3, api, streamed
):
    served = {"model": "llamacpp:m", "base_url": llama_with_qwen3}
    url = root_of(proxy({0: 0}, served, {"control": "cut"}))
    eventually(lambda: not is_checking(url), 120)  # this policy does not say which prefill works
    client = api(url, streamed)
    greedy = {"extra_body": {"temperature": 0}}
    first = client.say("Add 1 and 2.", tools=True, must_call=True, max_tokens=64, **greedy)
    [(call_id, name, arguments)] = first.calls
    assert (name, arguments) == ("add", {"a": 1, "b": 2})
    second = client.give_result(call_id, "3", max_tokens=3, **greedy)
    assert second.text
    assert second.tokens[0] > 30  # the server has read the call and its result


def test_system_texts_pictures_and_schemas_are_carried_over(proxy, script):
    url = root_of(proxy({0: 200}))
    schema = {"type": "object"}
    picture = "data:image/png;base64,AAAA"
    Responses(url).say(
        [{"type": "input_text", "text": "see"}, {"type": "input_image", "image_url": picture}],
        instructions="Be brief.",
        text={"format": {"type": "json_schema", "name": "reply", "schema": schema}},
        max_tokens=900,
        store=False,
    )
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    Messages(url).say(
        [{"type": "text", "text": "see"}, {"type": "image", "source": source}],
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        output_config={"format": {"type": "json_schema", "schema": schema}},
        max_tokens=900,
        metadata={"user_id": "u"},
    )
    parts = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": picture}}]
    Chat(url).go_on(
        messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}],
        response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
        max_tokens=900,
    )
    by_responses, by_messages, by_chat = script.requests
    assert by_responses == by_messages == by_chat


@pytest.mark.parametrize(
    ("api", "fields", "named"),
    [
        (Responses, {"conversation": "conv_1"}, "conversation"),
        (Responses, {"background": True}, "background"),
        (Responses, {"tools": [{"type": "file_search"}]}, "file_search"),
        (Responses, {"tools": [{"type": "web_search"}]}, "web_search"),
        (Responses, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "file"),
        (Messages, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search"),
        (Messages, {"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        (Messages, {"messages": [{"role": "assistant", "content": "The"}]}, "begun"),
        (Messages, {"messages": [{"role": "user", "content": [7]}]}, "block"),
        (Chat, {"messages": [{"role": "user", "content": [7]}]}, "parts"),
        (Chat, {"thinkclock": {"dedline": "2s"}}, 'Did you mean "deadline"'),
        (Messages, {"thinkclock": {"deadline": 2}}, "2s"),
        (Responses, {"thinkclock": {"calls_left": 0}}, "calls_left"),
        (Chat, {"reasoning_effort": "nnone"}, "nnone"),
        (Messages, {"max_tokens": 10**400}, "max_tokens"),
    ],
)
def test_what_cannot_be_carried_over_is_a_400_that_names_it(proxy, script, api, fields, named):
    reply = httpx.post(root_of(proxy()) + api.path, json=body_for(api, **fields))
    assert (reply.status_code, script.requests) == (400, [])
    assert named in _message_of(api, reply)


def _message_of(api, reply):
    """That of an error, which has to be in its API's shape."""
    if api is Messages:
        return ErrorResponse.model_validate(reply.json()).error.message
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    return reply.json()["error"]["message"]


@every_api
def test_the_limits_and_the_key_hold_on_every_route(proxy, script, api):
    root = root_of(proxy(api_key="secret", max_body_bytes=4096))
    sound = json.dumps(body_for(api))
    nested = json.dumps(body_for(api, deep=json.loads("[" * 150 + "]" * 150)))
    for key, content, status in [
        ("no", sound, 401),
        ("secret", " " * 5000, 413),
        ("secret", nested, 400),
    ]:
        reply = httpx.post(root + api.path, content=content, headers={"x-api-key": key})
        assert (reply.status_code, script.requests) == (status, [])
        assert _message_of(api, reply)
    client = api(root, key="secret")
    assert client.say("need 1 say 7").text == "7"
    assert [model.id for model in client.sdk.models.list()] == ["m"]
    assert client.sdk.models.retrieve("m").id == "m"


@every_api
def test_a_stream_that_breaks_off_raises_in_the_sdk(proxy, script, api):
    script.answer = lambda *_: "a long answer indeed"
    script.rewrite = lambda chunk: None if "answer" in str(chunk) else chunk
    with pytest.raises((openai.APIError, anthropic.APIError), match="ended before the reply"):
        api(root_of(proxy()), streamed=True).say("need 1 say 7")


@both_ways
def test_a_reply_that_ran_out_of_tokens_says_so(proxy, script, streamed):
    script.answer = lambda *_: "word " * 99
    url = root_of(proxy({0: 0}))
    responses = Responses(url, streamed)
    messages = Messages(url, streamed)
    assert responses.say("hi", max_tokens=5).text == messages.say("hi", max_tokens=5).text
    assert responses.reply.incomplete_details.reason == "max_output_tokens"
    assert messages.reply.stop_reason == "max_tokens"


def test_calls_with_no_index_or_a_repeated_id_are_put_right(proxy, script):
    repeated = {"id": "c", "extra_content": {"list": [{"a": 1}]}}

    def spoil(chunk):
        for choice in chunk["choices"]:
            calls = choice["delta"].get("tool_calls", [])
            if calls:
                choice["delta"]["tool_calls"] = [
                    repeated | {"function": calls[0]["function"] | {"name": "add"}}
                ]
        return chunk

    script.rewrite = spoil
    url = root_of(proxy())
    for streamed in (False, True):
        assert Chat(url, streamed).say("hi", tools=True).calls == [("c", "add", {"a": 1, "b": 2})]


@pytest.mark.parametrize("api", [Responses, Messages])
def test_calls_that_are_written_side_by_side_are_sent_one_after_another(proxy, monkeypatch, api):
    opening, start, end = TOOL_CALL
    second = {"index": 1, "id": "call_2", "function": {"name": "now", "arguments": "{"}}
    closing = {"index": 1, "function": {"arguments": "}"}}
    monkeypatch.setattr("tests.scripted.TOOL_CALL", [opening, second, start, closing, end])
    url = root_of(proxy({0: 0}))
    calls = api(url, streamed=True).say("hi", tools=True).calls
    assert calls == [("call_1", "add", {"a": 1, "b": 2}), ("call_2", "now", {})]
    tools = [{"type": "function", "name": "add", "input_schema": {}}]
    stream = httpx.post(url + api.path, json=body_for(api, stream=True, tools=tools)).text
    assert stream.index(": 2}") < stream.index("call_2")


@every_api
def test_a_fault_of_the_proxys_own_is_still_an_error_in_the_apis_shape(proxy, monkeypatch, api):
    monkeypatch.setattr("thinkclock.govern.governor.Traffic", lambda *_: 1 / 0)
    reply = httpx.post(root_of(proxy()) + api.path, json=body_for(api))
    assert reply.status_code == 500
    assert "proxy failed" in _message_of(api, reply)


@pytest.mark.parametrize("length", [5, 100], ids=["its own", "forced"])
def test_an_answer_that_mentions_the_closing_tag_is_intact(proxy, script, length):
    script.length = length
    url = root_of(proxy())
    for answer in ("It ends with </think> and then answers.", "Look for `</think>`\nfirst."):
        script.answer = lambda *_, answer=answer: answer
        assert Chat(url).say("hi").text == answer


@every_api
def test_cached_tokens_a_wait_and_an_errors_code_are_passed_on(proxy, script, api):
    usual = script.usage_of
    script.usage_of = lambda n: usual(n) | {"prompt_tokens_details": {"cached_tokens": 64}}
    client = api(root_of(proxy({0: 200})))
    assert client.say("hi").tokens == (200, 101)
    assert ": 64" in client.reply.usage.to_json()

    script.fail = lambda _: 429
    with pytest.raises(STATUS_ERRORS) as limited:
        client.say("hi")
    headers = limited.value.response.headers
    assert (limited.value.status_code, headers["retry-after"]) == (429, "1")
    assert headers["retry-after-ms"] == "20"

    script.fail = lambda _: (400, {"message": "Too long.", "code": "context_length_exceeded"})
    with pytest.raises(STATUS_ERRORS) as too_long:
        client.say("hi")
    assert too_long.value.response.json()["error"]["code"] == "context_length_exceeded"


@every_api
def test_unknown_prompt_tokens_are_a_number_that_is_marked_as_estimated(proxy, script, api):
    script.usage = "none"
    client = api(root_of(proxy({0: 200})))
    assert 90 <= client.say("word " * 80).tokens[0] <= 110
    assert client.reply.thinkclock["usage_estimated"]


@pytest.mark.parametrize(
    ("api", "fields", "policy_budget", "applied"),
    [
        (Chat, {"reasoning_effort": "none"}, 50, 0),
        (Chat, {"reasoning_effort": "high"}, 50, 50),
        (Chat, {"thinking_token_budget": 20}, 50, 20),
        (Chat, {"reasoning": {"effort": "low"}}, "high", "low"),
        (Chat, {"reasoning": {"effort": "high"}}, "low", "low"),
        (Responses, {"reasoning": {"effort": "none"}}, "high", "none"),
        (Responses, {"reasoning": {"effort": "minimal"}}, 4000, 128),
        (Messages, {"thinking": {"type": "disabled"}}, 50, 0),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, 4000, 1024),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high", "low"),
    ],
)
def test_a_callers_limit_is_a_ceiling(proxy, script, api, fields, policy_budget, applied):
    control = "budget" if isinstance(policy_budget, int) else "effort"
    url = root_of(proxy({0: policy_budget}, {"control": control}))
    account = httpx.post(url + api.path, json=body_for(api, **fields)).json()["thinkclock"]
    assert account["budget"] == applied
    assert account["ceiling"] is not None
    [sent] = script.requests
    assert [sent[name] for name in sent if "reason" in name or "think" in name] == [applied]


@every_api
def test_the_deadline_can_travel_in_the_body_and_goes_no_further(proxy, script, api):
    voice = {"voice": [{"from_s": 0, "budget": 7}]}
    url = root_of(proxy(fields={"scenarios": voice})) + api.path
    ours = {"deadline": "20s", "scenario": "voice"}
    reply = httpx.post(url, json=body_for(api, thinkclock=ours), headers={"X-Deadline": "9m"})
    account = reply.json()["thinkclock"]
    assert (account["budget"], account["scenario_known"]) == (7, True)
    assert 0 < account["time_left_s"] < 20
    wrapped = httpx.post(url, json=body_for(api, extra_body={"thinkclock": ours}))
    assert wrapped.json()["thinkclock"]["budget"] == 7
    assert "thinkclock" not in json.dumps(script.requests)
