"""The check of forcing is quick, and no request waits for it."""

import asyncio
import threading

import httpx
import pytest

import thinkclock
from tests.real_servers import is_checking
from tests.scripted import eventually, serving
from tests.templated import THOUGHT_TOKENS, TemplatedServer
from thinkclock.formats.serve_config import ProxySettings, ServedModel
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import open_backend

BODY = {"messages": [{"role": "user", "content": "need 40 say 7 ?"}]}


def holding(app, path, released):
    """The same server, but its requests to one route wait until an event is set."""

    async def held(scope, receive, send):
        while scope.get("path") == path and not released.is_set():
            await asyncio.sleep(0.01)
        await app(scope, receive, send)

    return held


def proxy_to(url, policy):
    backend = open_backend(ServedModel(model="vllm:m", base_url=f"{url}/v1", policy=policy))
    return serving(ProxyApp([backend], ProxySettings()))


def test_the_proxy_answers_while_the_check_hangs_and_the_request_has_all_its_time(script, policy):
    released = threading.Event()
    with (
        serving(holding(script.app(), "/tokenize", released)) as url,
        proxy_to(url, policy({0: 50})) as address,
    ):
        assert is_checking(address)
        reply = httpx.post(f"{address}/v1/chat/completions", json=BODY).json()
        assert is_checking(address)
        released.set()
        eventually(lambda: not is_checking(address))
    assert reply["thinkclock"]["thinking_tokens"] == 50
    assert reply["choices"][0]["message"]["content"] == "7"


def test_a_request_that_is_thinking_when_the_check_ends_is_forced_in_the_way_that_it_found(policy):
    """DeepSeek's template drops a thought, unless that is sent in a raw completion."""
    server = TemplatedServer("deepseek_r1_distill")
    may_check = threading.Event()
    may_think = threading.Event()
    app = holding(holding(server.app(), "/tokenize", may_check), "/v1/chat/completions", may_think)
    with serving(app) as url, proxy_to(url, policy({0: 8})) as address:
        route = f"{address}/v1/chat/completions"
        asking = threading.Thread(target=lambda: httpx.post(route, json=BODY, timeout=60))
        asking.start()
        eventually(lambda: httpx.get(f"{address}/health").json()["running"] == 1)
        may_check.set()
        eventually(lambda: not is_checking(address))
        may_think.set()
        asking.join()
    assert "".join(THOUGHT_TOKENS[:8]) in server.prompts[-1]


@pytest.mark.parametrize("shows_prompts", [True, False])
def test_the_check_asks_for_few_tokens(policy, shows_prompts):
    server = TemplatedServer("qwen3", shows_prompts=shows_prompts)
    steps = [{"from_s": 0, "budget": 0, "ending": "brief"}]
    rules = policy({}, version=2, has_switch=True, brief_prefix="{", steps=steps)
    with serving(server.app()) as url:
        thinkclock.Governor("openai:m", rules, base_url=f"{url}/v1").close()
    assert 0 < sum(body["max_tokens"] for body in server.bodies) <= 80
