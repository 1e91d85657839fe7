"""The proxy at its limits: a broken promise, hostile clients, few files, and a rolling update."""

import json
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import COMMAND
from tests.proxy.clients import Chat, body_for, root_of
from tests.real_servers import serve_command
from tests.scripted import eventually


@pytest.fixture
def flags(script, policy):
    return ["--model", "vllm:m", "--base-url", script.url, "--policy", policy({0: 5})]


def health(url, **options):
    return httpx.get(f"{url}/health", **options).json()


def test_a_broken_promise_shows_with_its_cause_in_health_the_metrics_and_the_log(
    proxy, script, tmp_path
):
    script.answer = lambda *_: "word " * 20
    script.token_s = 0.2
    log = tmp_path / "requests.jsonl"
    speed = {"speed": {"latency_s": 0.2}}
    url = root_of(proxy({0: 0}, served={"on_time": 0.99}, fields=speed, log=log))
    assert health(url)["promise_broken_by"] is None

    def ask(_):
        return httpx.post(url + Chat.path, json=body_for(Chat, thinkclock={"deadline": "2s"}))

    with ThreadPoolExecutor(6) as threads:
        assert all(each.json()["thinkclock"]["late"] for each in threads.map(ask, range(6)))
    eventually(lambda: log.read_text().count("\n") == 6)

    state = health(url)
    assert (state["status"], state["promise_broken_by"]) == ("degraded", "answers")
    assert state["models"]["m"]["promise"] == {
        "on_time": 0.99,
        "recent_on_time": 0,
        "recent_requests": 6,
        "broken": True,
        "cause": "answers",
    }
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    [broken] = [each for each in families if each.name == "thinkclock_promise_broken"]
    assert [each.labels["cause"] for each in broken.samples if each.value] == ["answers"]
    last = json.loads(log.read_text().splitlines()[-1])
    assert (last["missed_by"], last["promise_broken_by"]) == ("answers", "answers")


def test_the_promise_is_a_flag_and_a_key_of_the_config(script, policy, write):
    table = f'model = "vllm:m"\nbase_url = "{script.url}"\npolicy = "{policy({0: 5})}"\n'
    config = write(f"[models.a]\n{table}on_time = 0.9\n[models.b]\n{table}", "serve.toml")
    with serve_command("--config", config, "--on-time", 0.99) as (url, _):
        models = health(url)["models"]
    assert [model["promise"]["on_time"] for model in models.values()] == [0.9, 0.99]


def test_a_scenarios_name_is_bounded_and_shown_only_with_the_key(proxy):
    url = root_of(proxy(api_key="secret"))
    key = {"Authorization": "Bearer secret"}
    body = body_for(Chat, thinkclock={"scenario": "private " * 100_000})
    assert httpx.post(url + Chat.path, json=body, headers=key).is_success
    assert "private" not in json.dumps(health(url))
    [shown] = health(url, headers=key)["estimates"]["scenarios"]
    assert shown["scenario"] == "private " * 25


def test_a_proxy_with_no_key_shows_only_the_names_that_its_policy_has(proxy):
    url = root_of(proxy(fields={"scenarios": {"voice": [{"from_s": 0, "budget": 0}]}}))
    for scenario in ("voice", "private"):
        httpx.post(url + Chat.path, json=body_for(Chat, thinkclock={"scenario": scenario}))
    names = [each["scenario"] for each in health(url)["estimates"]["scenarios"]]
    assert names == ["voice", "(hidden)"]


def test_a_body_of_very_many_values_is_refused_and_a_long_text_of_brackets_is_not(proxy):
    url = root_of(proxy()) + Chat.path
    refused = httpx.post(url, json=body_for(Chat, padding=[[]] * 1_000_000))
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "body_too_large")
    assert httpx.post(url, json=body_for(Chat, "[]," * 1_000_000), timeout=60).is_success


def test_a_connection_that_never_finishes_its_headers_is_dropped(flags):
    with (
        serve_command(*flags, "--client-timeout", "0.3s") as (url, _),
        socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30) as slow,
    ):
        slow.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n")
        with suppress(ConnectionResetError):
            assert slow.recv(100) == b""
        assert Chat(url).say("need 1 say 7").text == "7"


def test_so_is_one_that_sends_stray_bytes_after_a_response(flags):
    with (
        serve_command(*flags, "--client-timeout", "0.3s") as (url, _),
        socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30) as stray,
    ):
        stray.sendall(b"GET /ready HTTP/1.1\r\nHost: x\r\n\r\n")
        while not stray.recv(1000).endswith(b"}"):
            pass
        stray.sendall(b"\r\n")
        with suppress(ConnectionResetError):
            assert stray.recv(100) == b""


def test_too_few_files_get_a_warning_at_the_start_and_are_not_blamed_on_the_server(script, flags):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    script.first_s = 60  # so that each request keeps its upstream connection
    body = json.dumps(body_for(Chat))
    head = f"POST {Chat.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    command = [*COMMAND, "serve", *map(str, flags), "--port", "0"]
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=limit_files)
        )
        stack.callback(server.kill)
        start = server.stderr.readline() + server.stderr.readline()
        assert "may open 64 files" in start
        [url] = [word.removesuffix("/v1") for word in start.split() if word.startswith("http")]
        watcher = stack.enter_context(httpx.Client(base_url=url))
        eventually(lambda: not watcher.get("/health").json()["models"]["m"]["checking"])

        address = ("127.0.0.1", httpx.URL(url).port)
        clients = [stack.enter_context(socket.create_connection(address)) for _ in range(36)]
        for client in clients:
            client.sendall((head + body).encode())
        # What is left of its greeting comes first.
        assert any("too many open files" in line for line in server.stderr)
        assert watcher.get("/health").json()["upstream_failures"] == 0


def test_after_sigterm_ready_fails_while_requests_are_still_served(flags):
    with serve_command(*flags, "--drain", "1m") as (url, server):
        assert httpx.get(f"{url}/ready").status_code == 200
        server.terminate()
        eventually(lambda: httpx.get(f"{url}/ready").status_code == 503)
        assert Chat(url).say("need 1 say 7").text == "7"
        server.terminate()  # a second signal skips the rest of the delay
        server.wait(30)


def test_one_callers_bad_logprobs_fail_only_its_own_request(proxy, script):
    refusal = {"message": "Requested sample logprobs of 50, which is greater than max allowed: 20"}
    script.fail = lambda body: (400, refusal) if body.get("top_logprobs", 0) > 20 else None
    steps = [{"from_s": 0, "budget": 0, "ending": "brief"}]
    url = root_of(proxy(fields={"version": 2, "steps": steps})) + Chat.path
    assert httpx.post(url, json=body_for(Chat, logprobs=True, top_logprobs=50)).status_code == 400
    assert httpx.post(url, json=body_for(Chat)).is_success
    assert script.requests[-1]["logprobs"] is True  # which a brief answer's confidence needs
