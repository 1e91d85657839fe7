"""Running the proxy: its config, a changing policy, its health, and clients that misbehave."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import thinkclock
from tests.proxy.clients import APIS, STATUS_ERRORS, Chat, Messages, body_for, root_of
from tests.real_servers import serve_command
from tests.scripted import Direct, Script, eventually, in_virtual_time, serving
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control

TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def health(url):
    return httpx.get(f"{url}/health").json()


def test_a_config_routes_by_name_with_each_models_own_settings(
    script, policy, tmp_path, monkeypatch
):
    folder = tmp_path / "deploy"
    folder.mkdir()
    policy({0: 5}).rename(folder / "small.json")
    policy({0: 9}).rename(folder / "large.json")
    other = Script()
    with serving(other.app()) as other_url:
        (folder / "serve.toml").write_text(f"""
            [models.quick]
            model = "vllm:small"
            base_url = "{script.url}"
            policy = "small.json"
            deadline = "40s"

            [models."deep-2.5"]
            model = "vllm:large"
            base-url = "{other_url}"
            policy = "large.json"
            api_key_env = "DEEP_KEY"
        """)
        monkeypatch.setenv("DEEP_KEY", "deep-secret\n")
        monkeypatch.setenv("THINKCLOCK_CONFIG", str(folder / "serve.toml"))
        monkeypatch.setenv("THINKCLOCK_DEADLINE", "9m")
        with serve_command() as (url, _):
            client = Messages(url)
            client.say("hi", model="quick")
            assert client.reply.thinkclock["time_left_s"] < 40
            assert (client.reply.model, client.reply.thinkclock["budget"]) == ("quick", 5)
            client.say("hi", model="deep-2.5")
            assert 500 < client.reply.thinkclock["time_left_s"] < 540
            for api in APIS:
                with pytest.raises(STATUS_ERRORS, match="quick, deep") as unknown:
                    api(url).say("hi", model="small")
                assert unknown.value.status_code == 404
            assert list(health(url)["models"]) == ["quick", "deep-2.5"]
    assert {sent["model"] for sent in script.requests} == {"small"}
    assert {sent["model"] for sent in other.requests} == {"large"}
    assert set(other.keys) == {"Bearer deep-secret"}
    assert "Bearer deep-secret" not in script.keys


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('dedline = "2s"', 'Did you mean "deadline"'),
        ("deadline = 2", '"deadline" is "2"'),
        ('deadline = "2"', '"deadline": "2" has no unit'),
        ("slots = 0", '"slots" is 0'),
        ("slots = true", '"slots"'),
        ('control = "cutt"', '"control"'),
        ('base_url = "host:8000"', '"base_url"'),
        ('api_key_env = "NOT_SET_ANYWHERE"', '"api_key_env"'),
        ('api_key = "sk-in-a-file"', '"api_key_env"'),
        ('policy = "gone.json"', '"policy": '),
        ('policy = ""', '"policy" is missing'),
        ('model = "qwen"', '"model"'),
    ],
)
def test_a_bad_config_names_the_table_and_the_key(cli, write, policy, line, words):
    policy({0: 5})
    keys = {"model": '"vllm:m"', "policy": '"policy.json"'}
    sound = [f"{key} = {value}" for key, value in keys.items()]
    spoilt = [each for each in sound if each.split()[0] != line.split()[0]] + [line]
    write("\n".join(["[models.a]", *sound, "[models.b]", *spoilt]), "serve.toml")
    refused = cli("serve --config serve.toml --port 0")
    assert refused.code == 2
    assert "serve.toml, [models.b]" in refused.words
    assert words in refused.words
    assert "sk-in-a-file" not in refused.words


def test_a_changed_policy_is_taken_up_under_streams_and_a_broken_one_is_not(
    proxy, script, policy, write, caplog
):
    url = root_of(proxy({0: 30}))

    def budget_now():
        return httpx.post(url + Chat.path, json=body_for(Chat)).json()["thinkclock"]["budget"]

    def state():
        return health(url)["models"]["m"]["policy"]

    script.first_s = lambda prompt: 2 if "slow" in prompt else 0
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(api(url, True).say, "slow: need 30 say 7") for api in APIS]
        eventually(lambda: script.open == 3)
        policy({0: 10})
        eventually(lambda: state()["reloads"] == 1, 5)
        assert budget_now() == 10
        assert [each.result().text for each in running] == ["7"] * 3

    write('{"format": "thinkclock.policy", "version": 1, "steps": [', "policy.json")
    eventually(lambda: state()["file_is_broken"], 5)
    assert budget_now() == 10
    assert "policy.json" in caplog.text
    assert health(url)["status"] == "degraded"
    policy({0: 20}, scenarioes={})
    eventually(lambda: not state()["file_is_broken"], 5)
    assert budget_now() == 20
    assert 'Did you mean "scenarios"' in caplog.text


def test_a_policy_that_this_server_cannot_serve_is_not_taken(proxy, script, policy, write):
    script.prefill = "refuse"
    url = root_of(proxy({0: 30}))
    steps = [{"from_s": 0, "budget": 10, "ending": "brief"}]
    write(json.dumps({"format": "thinkclock.policy", "version": 2, "steps": steps}), "policy.json")
    eventually(lambda: health(url)["models"]["m"]["policy"]["file_is_broken"], 10)
    assert Chat(url).say("need 30 say 7").text == "7"


@pytest.mark.parametrize("control", ["cut", "budget"])
def test_an_agents_calls_share_its_time(policy, control):
    script = Script(length=1000, first_s=0.02, token_s=0.02)
    speed = {"latency_s": 0.02, "first_token_s": 0.02}
    rules = read_policy(policy({0: 0, 0.7: 32, 1.4: 64, 2.7: 128}, speed=speed))

    async def four_calls(tells):
        governor = AsyncGovernor(Direct(script, (Control(control),)), rules)
        now = asyncio.get_running_loop().time
        due_s = now() + 3
        thought = []
        for left in (4, 3, 2, 1):
            request = Request.of_prompt("need 25 say 7")
            reply = await governor.ask(request, due_s - now(), calls_left=left if tells else 1)
            assert not reply.late
            thought.append(reply.thinking_tokens)
        return thought

    assert min(in_virtual_time(four_calls(tells=False))) == 0
    shared = in_virtual_time(four_calls(tells=True))
    assert 25 <= min(shared) <= max(shared) <= 45


def test_calls_left_is_read_from_a_header_and_from_the_body(proxy, script):
    script.token_s = 0.01  # as the policy expects
    url = root_of(proxy({0: 0, 100: 20}, {"control": "budget"})) + Chat.path
    deadline = {"X-Deadline": "1000s"}
    replies = [
        httpx.post(url, json=body_for(Chat), headers=deadline),
        httpx.post(url, json=body_for(Chat), headers=deadline | {"X-Calls-Left": "100"}),
        httpx.post(url, json=body_for(Chat, thinkclock={"calls_left": 100}), headers=deadline),
    ]
    accounts = [reply.json()["thinkclock"] for reply in replies]
    assert [account["budget"] for account in accounts] == [20, 0, 0]
    assert all(account["time_left_s"] > 900 for account in accounts)


@pytest.mark.parametrize("model", ["vllm:m", "anthropic:m"])
def test_the_trace_and_the_requests_id_go_upstream_with_every_call(proxy, script, model):
    url = root_of(proxy(served={"model": model})) + Chat.path
    ours = {"traceparent": TRACE, "X-Request-Id": "order-17", "Cookie": "private"}
    reply = httpx.post(url, json=body_for(Chat), headers=ours)
    assert reply.headers["x-request-id"] == "order-17"
    assert {(each["traceparent"], each["x-request-id"]) for each in script.headers} == {
        (TRACE, "order-17")
    }
    assert not any("cookie" in each for each in script.headers)


def test_an_unknown_scenario_shows_in_the_reply_and_the_metrics_under_one_label(proxy):
    url = root_of(proxy(fields={"scenarios": {"voice": [{"from_s": 0, "budget": 7}]}}))
    known = []
    for scenario in ("voice", "vioce", "voiec"):
        reply = httpx.post(url + Chat.path, json=body_for(Chat), headers={"X-Scenario": scenario})
        known.append(reply.json()["thinkclock"]["scenario_known"])
    assert known == [True, False, False]
    assert reply.headers["x-thinkclock-scenario-known"] == "false"
    text = httpx.get(f"{url}/metrics").text
    assert 'thinkclock_unknown_scenarios_total{model="m"} 2.0' in text
    assert 'thinkclock_thinking_tokens_sum{model="m",scenario="voice"} 7.0' in text
    assert 'thinkclock_request_seconds_count{model="m",scenario="(unknown)"} 2.0' in text
    assert "vioce" not in text


def test_a_failing_upstream_shows_in_health_and_the_log_until_it_recovers(proxy, script, caplog):
    url = root_of(proxy())
    script.fail = lambda _: (400, {"message": "a bad request is its caller's fault"})
    httpx.post(url + Chat.path, json=body_for(Chat))
    assert health(url)["status"] == "ok"

    script.fail = lambda body: (503, {"message": json.dumps(body)})
    for _ in range(3):
        with pytest.raises(openai.InternalServerError):
            Chat(url).say("my private words")
    assert (health(url)["status"], health(url)["upstream_failures"]) == ("failing", 3)
    assert "503" in health(url)["models"]["m"]["upstream_error"]
    assert caplog.text.count("upstream failure") == 1
    assert "private" not in caplog.text + json.dumps(health(url))

    script.fail = lambda _: None
    statuses = []
    for _ in range(20):
        httpx.post(url + Chat.path, json=body_for(Chat, reasoning_effort="none"))
        statuses.append(health(url)["status"])
    assert (statuses[0], statuses[-1]) == ("degraded", "ok")


def test_a_client_that_stalls_is_dropped_and_holds_neither_a_slot_nor_shutdown(script, policy):
    script.answer = lambda prompt, _: ("x" * 200_000 + " ") * 60 if "long" in prompt else "7"
    flags = ["--model", "vllm:m", "--base-url", script.url, "--policy", policy({0: 0})]
    flags += ["--max-in-flight", 1, "--client-timeout", "1s", "--drain", "0s"]
    with serve_command(*flags) as (url, server):
        address = ("127.0.0.1", httpx.URL(url).port)
        body = json.dumps(body_for(Chat, "long", stream=True))
        head = f"POST {Chat.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(address) as deaf, socket.create_connection(address) as mute:
            deaf.sendall((head + body).encode())
            mute.sendall(head.encode())
            eventually(lambda: script.generated >= 60)
            assert Chat(url).say("hi", extra_headers={"X-Deadline": "50s"}).text == "7"
            server.terminate()
            server.wait(30)
            assert b"408" in mute.recv(100)


@pytest.mark.parametrize(("variable", "port"), [("tcp://10.0.0.1:9000", 8400), ("9000", 9000)])
def test_the_port_variable_that_kubernetes_sets_is_no_flag(
    cli, policy, monkeypatch, variable, port
):
    def refuse(host, port, api_key):
        raise thinkclock.InputError(f"It would listen on {port}.")

    monkeypatch.setattr("thinkclock.proxy.server.listen", refuse)
    monkeypatch.setenv("THINKCLOCK_PORT", variable)
    assert f"listen on {port}." in cli(f"serve --model vllm:m --policy {policy({0: 8})}").err
