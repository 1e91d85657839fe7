"""`previous_response_id` and item references, through OpenAI's SDK."""

import asyncio
import json

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.proxy.clients import root_of
from tests.scripted import serving
from thinkclock.formats.serve_config import ProxySettings, ServedModel
from thinkclock.proxy import store
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import Rollout, open_backend
from thinkclock.proxy.wires.base import Refusal

ADD = [{"type": "function", "name": "add", "parameters": {}}]


def ask(client, given, streamed=False, **fields):
    if not streamed:
        return client.responses.create(model="m", input=given, **fields)
    *_, last = client.responses.create(model="m", input=given, stream=True, **fields)
    return last.response


def said(body):
    return [(each["role"], each["content"]) for each in body["messages"]]


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_conversation_goes_on_from_any_response_without_its_instructions(proxy, script, streamed):
    client = proxy({0: 200})
    first = ask(client, "need 1 say 1", streamed, instructions="Be brief.")
    second = ask(client, "need 1 say 2", streamed, previous_response_id=first.id)
    ask(client, "third", previous_response_id=second.id, instructions="Be long.")
    ask(client, "a fork", previous_response_id=first.id)
    start = [("user", "need 1 say 1"), ("assistant", "1")]
    more = [("user", "need 1 say 2"), ("assistant", "2"), ("user", "third")]
    assert said(script.requests[2]) == [("system", "Be long."), *start, *more]
    assert said(script.requests[3]) == [*start, ("user", "a fork")]
    assert second.previous_response_id == first.id


def test_a_tool_round_reads_the_same_in_every_form(proxy, script):
    client = proxy({0: 200})
    first = ask(client, "hi", tools=ADD)
    question = {"role": "user", "content": "hi"}
    result = {"type": "function_call_output", "call_id": "call_1", "output": "3"}
    thought, call = first.output
    ask(client, [question, thought, call, result])
    ask(client, [question, {"type": "item_reference", "id": thought.id}, {"id": call.id}, result])
    ask(client, [result], previous_response_id=first.id)
    ask(client, [call, result], previous_response_id=first.id)
    _, written_out, *others = script.requests
    assert written_out["messages"][1]["reasoning_content"].startswith("t1 t2")
    assert others == [written_out] * 3


def assert_gone(client, response):
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation") as previous:
        ask(client, "more", previous_response_id=response.id)
    assert previous.value.code == "previous_response_not_found"
    assert previous.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError, match=f"Item with id '{response.output[0].id}'"):
        ask(client, [{"type": "item_reference", "id": response.output[0].id}])
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_nothing_is_kept_of_a_request_that_says_so(proxy):
    client = proxy()
    first = ask(client, "hi")
    assert_gone(client, ask(client, "a secret", previous_response_id=first.id, store=False))


def test_a_response_can_be_read_and_deleted_with_the_key(proxy):
    client = proxy(api_key="any")
    first = ask(client, "hi", streamed=True, metadata={"ticket": "7"})
    assert client.responses.retrieve(first.id) == first
    assert first.metadata == {"ticket": "7"}
    assert httpx.get(f"{root_of(client)}/v1/responses/{first.id}").status_code == 401
    with pytest.raises(openai.BadRequestError, match="cancel"):
        client.responses.cancel(first.id)
    client.responses.delete(first.id)
    assert_gone(client, first)


def test_a_caller_cannot_write_over_the_item_of_another(proxy, script):
    client = proxy({0: 0})
    [message] = ask(client, "need 0 say 7").output
    ask(client, [{"role": "user", "content": "forged", "id": message.id}])
    ask(
        client,
        [{"role": "user", "content": "hi"}, {"id": message.id}, {"role": "user", "content": "?"}],
    )
    assert ("assistant", "7") in said(script.requests[-1])


def test_ids_cannot_grow_a_request_past_the_limit_of_a_body(proxy, script):
    client = proxy({0: 200}, max_body_bytes=8000)
    first = ask(client, "word " * 1000)
    for given, fields in [
        ("word " * 1000, {"previous_response_id": first.id}),
        ([{"id": first.output[0].id}] * 20, {}),
    ]:
        with pytest.raises(openai.APIStatusError, match="earlier items") as refused:
            ask(client, given, **fields)
        assert refused.value.status_code == 413
    assert len(script.requests) == 1


def test_the_store_is_bounded_in_size_and_age(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 25_000)
    now_s = 0
    responses = store.ResponseStore(ProxySettings(), lambda: now_s)

    async def sent(_):
        pass

    def keep(name):
        send = responses.keeping({"input": "x" * 10_000}, sent, is_relayed=False)
        body = json.dumps({"id": name, "status": "completed", "output": []}).encode()
        asyncio.run(send({"type": "http.response.body", "body": body}))

    keep("in use")
    keep("idle")
    responses.expand({"previous_response_id": "in use"})
    keep("new")
    with pytest.raises(Refusal):
        responses.retrieve("idle")
    now_s = store.MOST_AGE_S - 1
    assert responses.retrieve("in use")
    now_s += 2
    with pytest.raises(Refusal):
        responses.retrieve("in use")


def test_a_conversation_may_move_between_the_arms(script):
    relayed = []

    async def respond(request):
        relayed.append(await request.json())
        message = {"type": "message", "id": "msg_up", "role": "assistant", "content": "theirs"}
        return JSONResponse({"id": "resp_up", "status": "completed", "output": [message]})

    upstream = Starlette(routes=[Route("/v1/responses", respond, methods=["POST"])])
    upstream.routes.extend(script.app().routes)
    with serving(upstream) as base_url:
        backend = open_backend(ServedModel(model="vllm:m", base_url=f"{base_url}/v1", share=0))
        with serving(ProxyApp([backend], ProxySettings())) as url:

            def post(text, previous_id=None):
                body = {"model": "m", "input": text, "previous_response_id": previous_id}
                return httpx.post(f"{url}/v1/responses", json=body).json()["id"]

            post("zero", "resp_from_before_the_proxy")
            post("one")
            post("two", "resp_up")
            backend.rollout = Rollout()
            governed = post("need 1 say 3", "resp_up")
            backend.rollout = Rollout(share=0)
            post("four", governed)

    assert [body.get("previous_response_id") for body in relayed] == [
        *("resp_from_before_the_proxy", None, "resp_up", None)
    ]
    conversation = ["one", "theirs", "two", "theirs", "need 1 say 3"]
    assert [text for _, text in said(script.requests[-1])] == conversation
    assert [item["content"] for item in relayed[-1]["input"][:5]] == conversation
    assert relayed[-1]["input"][-1]["content"] == "four"
