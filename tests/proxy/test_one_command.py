"""Starting with an address alone, the deadline that a client already has, and tuning over HTTP."""

import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse
from starlette.routing import Route

import thinkclock
from tests.conftest import KEY
from tests.real_servers import serve_command
from tests.scripted import Direct, Script, eventually, in_virtual_time, serving
from tests.tuned import Answering, traces
from thinkclock.core.chat import Request
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import Outcome, Slo
from thinkclock.models.discovery import discover

MESSAGES = [{"role": "user", "content": "need 40 say 7"}]


@pytest.fixture
def started():
    """Runs `proxy_app` with some settings, and gives its address."""
    with ExitStack() as stack:
        yield lambda *model, **rest: stack.enter_context(
            serving(thinkclock.proxy_app(*model, **rest))
        )


def test_the_address_is_enough_and_the_request_that_it_prints_works(script):
    if not shutil.which("curl"):
        pytest.skip("curl is not on the PATH")
    with serve_command("--base-url", script.url) as (_, server):
        lines = [next(server.stderr) for _ in range(4)]
        assert "95% of requests on time. Try it:" in lines[0]
        reply = subprocess.run("".join(lines[2:]), shell=True, capture_output=True, check=True)
    assert json.loads(reply.stdout)["thinkclock"]["thinking_tokens"] == script.length
    assert script.requests[0]["model"] == "Qwen/Qwen3-8B"


def test_under_shadow_it_promises_nothing(script, tmp_path):
    flags = ("--base-url", script.url, "--shadow", "--log", str(tmp_path / "log.jsonl"))
    with serve_command(*flags) as (_, server):
        assert "shadow mode: it changes no reply" in next(server.stderr)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
def test_the_address_may_be_given_as_people_copy_it(script, ending):
    server = discover(script.url + ending)
    assert (server.kind, server.base_url) == ("vLLM", f"{script.url}/v1")


def test_each_of_several_models_is_served_by_name_and_none_is_called_unasked(script, started):
    script.models = ("a", "b")
    url = started(base_url=script.url)
    assert [each["id"] for each in httpx.get(f"{url}/v1/models").json()["data"]] == ["a", "b"]
    httpx.post(f"{url}/v1/chat/completions", json={"model": "b", "messages": MESSAGES})
    assert [each["model"] for each in script.requests] == ["b"]
    assert httpx.get(f"{url}/health").json()["models"]["a"]["checking"]
    with pytest.raises(thinkclock.InputError, match=r'several models, a.* b; .*model="vllm:a"'):
        thinkclock.Governor(base_url=script.url)


def answering(response):
    async def answer(request):
        return response(request)

    return serving(Starlette(routes=[Route("/{path:path}", answer)]))


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (HTMLResponse("<h1>Welcome</h1>"), "is no model server"),
        (JSONResponse({"detail": "Not Found"}, 404), "is no model server"),
        (JSONResponse([1, 2]), "is no model server"),
        (JSONResponse({"data": None}), "lists no model"),
        (JSONResponse({"data": [{"id": "\x1b[2J"}, 7]}), "lists no model"),
        (JSONResponse({}, 401), "wants a key (HTTP 401); put the right one in a variable, and "),
        (JSONResponse({}, 503), "is not ready"),
    ],
)
def test_an_address_that_is_no_model_server_gets_a_clear_message(cli, response, words):
    with answering(lambda _: response) as url:
        outcome = cli(f"serve --port 0 --base-url {url}")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert words in outcome.err


def test_so_does_an_address_at_which_nothing_listens_or_none_at_all(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        outcome = cli(f"serve --base-url http://127.0.0.1:{unused.getsockname()[1]}")
    assert "--base-url: nothing answers at" in outcome.err
    assert "--base-url http://127.0.0.1:8000; or to run" in cli("serve").err


def test_a_key_is_sent_only_to_a_server_that_asks_for_one(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    keys = []

    def guarded(request):
        keys.append(request.headers.get("authorization"))
        return JSONResponse({"data": [{"id": "m", "owned_by": "vllm"}]}, 200 if keys[-1] else 401)

    with answering(guarded) as url:
        assert discover(url).models == ["m"]
    assert keys == [None, f"Bearer {KEY}"]


def test_with_no_server_the_embedded_model_answers(small_model):
    with thinkclock.Governor(f"local:{small_model}") as governor:
        reply = governor.ask("What is 2 + 2?", None, max_tokens=40, temperature=0)
    assert reply.answer


@pytest.mark.parametrize("answer_tokens", [1, 100])
def test_with_no_policy_a_request_thinks_until_its_deadline(answer_tokens):
    script = Script(length=10**6, token_s=0.01, answer=lambda *_: "a " * answer_tokens)
    governor = AsyncGovernor(Direct(script), None)

    async def work():
        return [await governor.ask(Request(MESSAGES), 4) for _ in range(25)]

    replies = in_virtual_time(work())
    assert {(reply.stopped_by, reply.late) for reply in replies} == {("deadline", False)}
    assert replies[0].seconds > 2.6
    assert replies[-1].seconds > 3.9


def test_an_answer_that_would_outlast_its_clients_timeout_is_cut_off_in_time():
    script = Script(length=10**6, token_s=0.01, answer=lambda *_: "a " * 300)
    governor = AsyncGovernor(Direct(script), None)

    async def work():
        now = asyncio.get_running_loop().time
        slos = (Slo(arrived_s=now(), deadline_s=5, is_timeout=True) for _ in range(6))
        return [await governor.answer(Outcome(slo=slo, request=Request(MESSAGES))) for slo in slos]

    first, *_, last = replies = in_virtual_time(work())
    assert max(reply.seconds for reply in replies) < 4.95
    assert (first.finish, first.late, last.finish, last.late) == ("length", True, "stop", False)


def deadlines_logged(log, count):
    eventually(lambda: log.exists() and log.read_text().count("\n") == count)
    return [json.loads(line)["deadline_s"] for line in log.read_text().splitlines()]


def test_the_timeout_of_a_real_sdk_is_the_deadline_of_a_whole_reply(script, started, tmp_path):
    url = started(base_url=script.url, log=tmp_path / "log")
    asked = {"model": "any", "messages": MESSAGES}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", timeout=80) as client:
        client.chat.completions.create(**asked)
        client.responses.create(model="any", input="Hi", timeout=70.5)
        client.chat.completions.create(**asked, extra_headers={"X-Deadline": "90s"})
        list(client.chat.completions.create(**asked, stream=True))
    with anthropic.Anthropic(base_url=url, api_key="-", timeout=60) as client:
        client.messages.create(**asked, max_tokens=999)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        client.chat.completions.create(**asked)
    assert deadlines_logged(tmp_path / "log", 6) == [80, 70.5, 90, None, 60, None]


@pytest.mark.parametrize(
    ("headers", "settings", "deadline_s"),
    [
        ({"x-envoy-expected-rq-timeout-ms": "45000"}, {}, 45),
        ({"x-envoy-expected-rq-timeout-ms": "45000", "x-stainless-timeout": "40"}, {}, 40),
        ({"x-stainless-timeout": "40"}, {"deadline": "50s"}, 50),
        *(({"x-stainless-timeout": each}, {}, None) for each in ("NOT_GIVEN", "nan", "0", "-3")),
    ],
)
def test_which_declared_timeout_counts(script, started, tmp_path, headers, settings, deadline_s):
    url = started(base_url=script.url, log=tmp_path / "log", **settings)
    reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": MESSAGES}, headers=headers)
    assert reply.status_code == 200
    assert deadlines_logged(tmp_path / "log", 1) == [deadline_s]


def ask(url, **headers):
    body = {"messages": [{"role": "user", "content": "question 0"}]}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60)
    return reply.json()["thinkclock"]


def test_the_reply_the_log_health_and_the_metrics_agree_on_the_tuning(started, tmp_path):
    server = Answering(traces(0, misled=0), alone_s=0.0001, chunk_tokens=20)
    url = started(server, max_changed=0.5, audit=0.001, log=tmp_path / "log")
    assert httpx.get(f"{url}/health").json()["tuning"]["learning"]
    eventually(lambda: ask(url, **{"X-Scenario": "private"})["stopped_by"] == "sure")

    def all_agree():
        said = ask(url, **{"X-Scenario": "private"})["tuning"]
        [segment] = httpx.get(f"{url}/health").json()["tuning"]["segments"]
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        gauges = {each.name: each.samples for each in families}
        eventually(
            lambda: json.dumps(said, separators=(",", ":")) in (tmp_path / "log").read_text()
        )
        assert segment["scenario"] == "(hidden)"
        names = ("learning", "threshold", "audits", "changed", "changed_bound", "tokens_saved")
        scraped = {name: gauges[f"thinkclock_tuning_{name}"][0] for name in names}
        assert {each.labels["scenario"] for each in scraped.values()} == {"(unknown)"}
        return all(said[name] == segment[name] == scraped[name].value for name in names)

    eventually(all_agree)  # a rehearsal may still have been running
    assert httpx.get(f"{url}/policy").status_code == 403


def test_the_learnt_policy_can_be_fetched_with_the_key(started):
    server = Answering(traces(0, misled=0), alone_s=0.0001, chunk_tokens=20)
    url = started(server, max_changed=0.5, api_key=KEY)
    headers = {"x-api-key": KEY, "X-Scenario": "private"}
    eventually(lambda: ask(url, **headers)["stopped_by"] == "sure")
    [threshold] = httpx.get(f"{url}/policy", headers=headers).json()["thresholds"]
    assert threshold == {"scenario": "private", "form": "prose", "threshold": 0.5}
    assert httpx.get(f"{url}/policy").status_code == 401


def audits_in(state):
    segments = json.loads(state.read_text())["models"][""]["segments"]
    return segments[0]["tallies"][0]["audits"] if segments else 0


def test_what_was_learnt_survives_a_kill(tmp_path):
    state = tmp_path / "state.json"
    with serving(Answering(traces(0, misled=0), 0.001).app()) as upstream:
        flags = ["--model", "vllm:m", "--base-url", f"{upstream}/v1", "--state", state]
        with serve_command(*flags, "--max-changed", 0.5) as (url, _):
            eventually(lambda: ask(url)["tuning"]["threshold"] is not None)
            audits = ask(url)["tuning"]["audits"]
            eventually(lambda: audits_in(state) >= audits)
        with serve_command(*flags, "--max-changed", 0.5) as (url, _):
            tuning = ask(url)["tuning"]
    assert not tuning["learning"]
    assert tuning["audits"] >= audits
