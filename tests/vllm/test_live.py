"""SmolLM3-3B on a real vLLM: `make test-live`. `make record-vllm` also keeps what it sent."""

import json
import os
import time

import httpx
import pytest

import thinkclock
from tests.proxy.clients import APIS
from tests.real_servers import is_checking, serve_command
from tests.scripted import eventually
from tests.vllm import cases, recordings
from tests.vllm.server import BLOCK_TOKENS, MODEL, SETUPS, USUAL, is_idle, metrics, serve

pytestmark = pytest.mark.live

_ALL_CASES = {case.__name__: case for setup in SETUPS for case in cases.cases_of(setup)}
_TOKENS_IN_FLIGHT = 3
"""What the server may still write between a hang-up and its next look at who is listening."""


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def url(setup, tmp_path_factory):
    with serve(setup, tmp_path_factory.mktemp("vllm") / "log") as url:
        yield url


@pytest.fixture
def usual_url(setup, url):
    if setup != USUAL:
        pytest.skip("this does not depend on the server's setup")
    return url


@pytest.fixture
def rules(setup, policy):
    """Writes a policy with one step, for a server that may take a second for each token."""

    def rules(budget, **fields):
        way = cases.WAYS[setup.template]
        speed = {"latency_s": 1, "first_token_s": 5}
        return policy({0: budget}, control="cut", prefill=way, speed=speed, **fields)

    return rules


@pytest.mark.parametrize("name", _ALL_CASES)
def test_case(name, setup, url, tokenizer):
    case = _ALL_CASES[name]
    if case not in cases.cases_of(setup):
        pytest.skip("this case is for another setup")
    try:
        with recordings.recording(url) as (relay, exchanges):
            session = cases.run(case, setup, relay)
    finally:
        if os.environ.get("RECORD_VLLM"):
            recordings.save(setup, name, exchanges)
    cases.assert_counts_are_the_servers(case, session, exchanges, tokenizer)


def test_the_three_apis_of_the_proxy(setup, url, rules):
    flags = ["--model", f"vllm:{MODEL}", "--base-url", f"{url}/v1", "--policy", rules(4)]
    with serve_command(*flags) as (address, _):
        eventually(lambda: not is_checking(address), 600)
        for api, streamed in zip(APIS, (False, True, True), strict=True):
            client = api(address, streamed)
            if setup.template != "own":
                client.history.append({"role": "system", "content": cases.THINK_FIRST})
            turn = client.say(cases.QUESTION, max_tokens=8)
            assert turn.thinking.strip()
            assert turn.text.strip()
            assert turn.tokens[1] == 8


def assert_server_is_freed(url, before, tokens_read, calls):
    """Nothing runs on, and the server has written little more than we read."""
    eventually(lambda: is_idle(url), 30)
    time.sleep(3)
    written = metrics(url)["generation_tokens_total"] - before["generation_tokens_total"]
    tags = 2  # those that open the thinking
    assert is_idle(url)
    assert tokens_read <= written <= tokens_read + tags + calls * _TOKENS_IN_FLIGHT


def checked_governor(url, policy):
    governor = thinkclock.Governor(f"vllm:{MODEL}", policy, base_url=f"{url}/v1")
    eventually(lambda: not governor._governor.is_checking and is_idle(url), 600)
    return governor


def test_nothing_runs_after_a_cut(usual_url, rules):
    with checked_governor(usual_url, rules(8)) as governor:
        before = metrics(usual_url)
        reply = governor.ask(cases.QUESTION, None, stop=[" "], temperature=0)
        assert (reply.stopped_by, reply.calls) == ("budget", 2)
        assert_server_is_freed(usual_url, before, reply.output_tokens, reply.calls)


def test_nothing_runs_after_a_sure_probe_which_has_hit_the_cache(usual_url, rules, write):
    document = json.loads(rules(1000).read_text()) | {
        "version": 2,
        "steps": [{"from_s": 0, "budget": 1000, "ending": "brief"}],
        "brief_prefix": "The answer is \\boxed{",
        "frontier": [{"cap": 1000, "threshold": 0.8, "success": 1, "mean_tokens": 200}],
    }
    with checked_governor(usual_url, write(json.dumps(document), "sure.json")) as governor:
        before = metrics(usual_url)
        reply = governor.ask("What is 12 times 5?", None, temperature=0)
        assert (reply.stopped_by, reply.answer) == ("sure", r"The answer is \boxed{60}")
        assert_server_is_freed(usual_url, before, reply.output_tokens, reply.calls)
    after = metrics(usual_url)
    read, cached = (
        after[name] - before[name] for name in ("prompt_tokens_total", "prefix_cache_hits_total")
    )
    # Each call reads its last block anew, and a probe the words that lead into its answer.
    assert read - cached <= reply.calls * (BLOCK_TOKENS + 12)


def test_nothing_runs_after_a_client_has_left(usual_url, rules):
    flags = ["--model", f"vllm:{MODEL}", "--base-url", f"{usual_url}/v1", "--policy", rules(1000)]
    body = {"messages": [{"role": "user", "content": cases.QUESTION}], "stream": True}
    with serve_command(*flags) as (address, _):
        eventually(lambda: not is_checking(address) and is_idle(usual_url), 600)
        before = metrics(usual_url)
        route = f"{address}/v1/chat/completions"
        with httpx.stream("POST", route, json=body, timeout=None) as response:
            chunks = (line for line in response.iter_lines() if line)
            for _ in range(5):
                next(chunks)
            assert not is_idle(usual_url)
        assert_server_is_freed(usual_url, before, tokens_read=5, calls=1)


def test_measure_says_that_the_model_does_not_think_under_the_demos_system_text(usual_url):
    run = thinkclock.measure(
        f"vllm:{MODEL}",
        base_url=f"{usual_url}/v1",
        tasks=[{"prompt": cases.LONG_QUESTION, "answer": "29"}],
        system=r"Solve the problem, and put the final answer in \boxed{}. /system_override",
        budgets=[96],
        endings="brief",
        attempts=1,
        temperature=0,
    )
    assert any(each.startswith("The model does not think here") for each in run.warnings)
    assert thinkclock.show(run).to_dict()["rows"][0]["thinking_tokens"] == 0
