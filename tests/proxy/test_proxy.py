"""The official client, through the proxy, to a server."""

import asyncio
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import COMMAND, KEY
from tests.proxy.clients import APIS, body_for, root_of
from tests.scripted import Direct, Script, eventually, in_virtual_time
from thinkclock.formats.policies import read_policy
from thinkclock.formats.serve_config import ProxySettings
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import Backend
from thinkclock.tasks.chains import ANSWER_PREFIX, chains

MESSAGES = [{"role": "user", "content": "need 40 say 7"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(client, deadline="30s", messages=MESSAGES, **fields):
    create = client.chat.completions.create
    return create(model="m", messages=messages, extra_headers={"X-Deadline": deadline}, **fields)


def streamed(client, **fields):
    """The reply that the SDK itself puts together from the chunks."""
    options = {"stream_options": {"include_usage": True}, "extra_headers": {"X-Deadline": "30s"}}
    with client.chat.completions.stream(
        model="m", **{"messages": MESSAGES} | fields, **options
    ) as stream:
        return stream.get_final_completion()


def post(client, content, **headers):
    return httpx.post(f"{client.base_url}chat/completions", content=content, headers=headers)


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_reply_has_the_answer_the_account_and_the_output_of_every_call(proxy, ask):
    reply = ask(proxy())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("7", "stop")
    assert reply.choices[0].message.reasoning_content.endswith("t50 ")
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens) == (51, 200)


def test_the_account_is_in_the_headers_the_body_and_the_last_chunk(proxy):
    client = proxy(served={"deadline": "30s"})
    whole = post(client, json.dumps({"messages": MESSAGES}))
    assert (whole.headers["x-thinkclock-budget"], whole.headers["x-thinkclock-forced"]) == (
        "50",
        "true",
    )
    for account in (whole.json()["thinkclock"], list(chat(client, stream=True))[-1].thinkclock):
        assert (account["budget"], account["forced"]) == (50, True)
        assert 0 < account["time_left_s"] < 30


@pytest.mark.parametrize("ask", [chat, streamed])
def test_tools_formats_and_unknown_fields_pass_through(proxy, script, ask):
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    fields = {"tools": tools, "response_format": {"type": "json_object"}, "top_p": 0.5}
    [choice] = ask(proxy(), **fields, extra_body={"novel": {"a": [1]}}).choices
    [call] = choice.message.tool_calls
    assert (call.id, call.function.name, call.function.arguments) == (
        "call_1",
        "add",
        '{"a": 1, "b": 2}',
    )
    assert choice.finish_reason == "tool_calls"
    assert all((fields | {"novel": {"a": [1]}}).items() <= sent.items() for sent in script.requests)


def test_anthropics_budget_leaves_room_under_the_callers_limit(proxy, script):
    client = proxy({0: 4096}, {"model": "anthropic:m"})
    chat(client, "3s")
    chat(client, "5m", max_tokens=2000)
    short, capped = script.requests
    assert short["thinking"] == {"type": "disabled"}
    assert 1024 <= capped["thinking"]["budget_tokens"] < capped["max_tokens"] == 2000


def test_endless_thinking_is_forced_to_an_answer(policy):
    script = Script(length=10**6, first_s=0.2)
    script.token_s = lambda _: 0.05 if script.generated > 50 else 0.025

    async def ask():  # with no socket, so that time can be virtual
        rules = read_policy(policy({0: "unlimited"}, answer_tokens=12))
        app = ProxyApp([Backend("m", AsyncGovernor(Direct(script), rules))], ProxySettings())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            url = "http://proxy/v1/chat/completions"
            return await client.post(url, json={"messages": MESSAGES}, headers={"X-Deadline": "3s"})

    reply = in_virtual_time(ask()).json()
    assert (reply["choices"][0]["message"]["content"], reply["thinkclock"]["forced"]) == ("7", True)
    assert not reply["thinkclock"]["late"]


def test_a_reply_that_breaks_off_is_an_error_and_not_a_short_answer(proxy, script):
    script.answer = lambda *_: "a long answer indeed"
    script.rewrite = lambda chunk: None if "answer" in str(chunk) else chunk
    with pytest.raises(openai.InternalServerError, match="ended before the reply"):
        chat(proxy().with_options(max_retries=0))


@pytest.mark.parametrize("stream", [False, True])
def test_a_silent_server_gives_one_error_that_is_not_retried(proxy, script, stream):
    script.first_s = 600
    with pytest.raises(openai.InternalServerError) as failure:
        chat(proxy(), "1s", stream=stream)
    assert failure.value.code == "deadline_exceeded"
    assert failure.value.response.headers["x-should-retry"] == "false"
    assert len(script.requests) <= 2  # the call, and one try at forcing an answer
    eventually(lambda: script.open == 0, 5)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_closes_the_upstream_call(proxy, script, stream):
    script.first_s, body = 600, json.dumps({"messages": MESSAGES, "stream": stream})
    with socket.create_connection(("127.0.0.1", proxy().base_url.port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: script.open == 1)
    eventually(lambda: script.open == 0, 5)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (None, {"X-Deadline": "soon"}, 400),
        (None, {"X-Deadline": "5"}, 400),
        (None, {"X-Deadline": "-1s"}, 400),
        (None, {"X-Deadline": "1ms"}, 422),
        (None, {"Origin": "null"}, 403),
        ("{", {}, 400),
        ('{"messages": "hi"}', {}, 400),
        ("[" * 3000, {}, 400),
        (" " * 5000, {}, 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_in_openais_shape(proxy, script, body, headers, status):
    reply = post(proxy(max_body_bytes=4096), body or json.dumps({"messages": MESSAGES}), **headers)
    assert (reply.status_code, script.requests) == (status, [])
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_the_queue_is_bounded_and_counts_against_the_deadline(proxy, script):
    script.first_s = 600
    client = proxy({0: 0}, {"max_in_flight": 1}).with_options(max_retries=0)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(chat, client, "3s")
        eventually(lambda: script.open)
        queued = threads.submit(chat, client, "1.5s")
        eventually(lambda: "in_flight 2.0" in httpx.get(str(client.base_url.join("/metrics"))).text)
        for api in APIS:
            assert httpx.post(root_of(client) + api.path, json=body_for(api)).status_code == 429
        assert "queue" in str(queued.exception())
    assert len(script.requests) == 1


def test_a_key_guards_all_but_health_and_is_needed_off_loopback(proxy, cli, policy, script):
    client = proxy(api_key="secret")
    with pytest.raises(openai.AuthenticationError):
        chat(client)
    assert [model.id for model in client.with_options(api_key="secret").models.list()] == ["m"]
    assert httpx.get(str(client.base_url.join("/health"))).json()["status"] == "ok"
    refused = cli(
        f"serve --model vllm:m --base-url {script.url} --host 0.0.0.0 --policy", policy({0: 1})
    )
    assert "THINKCLOCK_API_KEY" in refused.err


def test_metrics_count_outcomes_under_labels_that_no_request_sets(proxy):
    client, body = proxy(), json.dumps({"messages": MESSAGES})
    for deadline in ("30s", "31s", "1ms"):
        post(client, body, **{"X-Deadline": deadline, "X-Scenario": f"user-{deadline}"})
    text = httpx.get(str(client.base_url.join("/metrics"))).text
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    values = {(s.name.removeprefix("thinkclock_"), *s.labels.values()): s.value for s in samples}
    assert values["requests_total", "on_time"] == values["forced_answers_total",] == 2
    assert (values["requests_total", "refused"], values["budget_tokens_sum",]) == (1, 100)
    assert "user-" not in text


def test_concurrent_streams_mix_up_nothing(proxy, script):
    script.token_s, url = 0.01, proxy({0: 10}).base_url

    async def one(client, n):
        messages = [{"role": "user", "content": f"need 10 say {n}"}]
        stream = await client.chat.completions.create(model="m", messages=messages, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def many():
        async with openai.AsyncOpenAI(base_url=url, api_key="any") as client:
            return await asyncio.gather(*(one(client, n) for n in range(40)))

    assert asyncio.run(many()) == list(map(str, range(40)))


@pytest.mark.parametrize("upstream", ["llama_server", "small_model"])
def test_a_real_model_answers_streamed_and_not(proxy, request, upstream):
    where = request.getfixturevalue(upstream)
    served = {"model": f"local:{where}", "base_url": None}
    if upstream == "llama_server":
        served = {"model": "llamacpp:m", "base_url": where}
    client = proxy({0: 12}, served, {"answer_prefix": ANSWER_PREFIX})
    fields = {
        "messages": chains(1, 0, recheck=False)[0].request.messages[-3:],
        "temperature": 0,
        "max_tokens": 60,
    }
    whole, pieces = (ask(client, **fields).choices[0].message for ask in (chat, streamed))
    assert re.fullmatch(r"The answer is \d+\.", whole.content)
    assert (pieces.content, pieces.reasoning_content[:5]) == (
        whole.content,
        "a = " + fields["messages"][-1]["content"].split("a = ")[1][0],
    )


def test_shutdown_lets_a_request_finish_and_logs_no_prompt_or_key(script, policy):
    script.token_s = 0.02
    flags = [
        "--model",
        "vllm:m",
        "--base-url",
        script.url,
        "--policy",
        policy({0: 50}),
        *("--port", "0", "--drain", "0s"),
    ]
    with subprocess.Popen([*COMMAND, "serve", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1\S+", server.stderr.readline())[0]
            with (
                ThreadPoolExecutor(1) as thread,
                openai.OpenAI(base_url=url, max_retries=0) as client,
            ):
                reply = thread.submit(chat, client)
                eventually(lambda: script.open)
                server.terminate()
                assert reply.result().choices[0].message.content == "7"
            logged = server.communicate(timeout=30)[1]
        finally:
            server.kill()
    assert not re.search(f"{KEY}|need 40|Traceback", logged)


def test_under_a_first_answer_policy_an_answer_streams_on_past_the_deadline(proxy, script):
    script.answer = lambda *_: "word " * 30
    script.token_s = lambda counts: 0.15 if counts["answer"] else 0
    client = proxy({0: 50}, fields={"deadline_for": "first-answer", "answer_tokens": 9000})
    # The answer takes more than twice the deadline, at which any other would be ended.
    chunks = list(chat(client, "2s", stream=True))
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
    assert "".join(delta.content or "" for delta in deltas) == "word " * 30
    assert (chunks[-1].thinkclock["budget"], chunks[-1].thinkclock["late"]) == (50, False)
