"""Measuring and serving through a real llama-server and a real Ollama, on the small model."""

import json
import math
import socket

import httpx2
import openai
import pytest

import thinkclock
from tests import ollama
from tests.models.test_conformance import CHAIN, run
from tests.real_servers import proxy
from tests.scripted import one_call
from thinkclock.core.chat import Request
from thinkclock.core.reply import Trace
from thinkclock.formats.runs.folder import read_run
from thinkclock.models.discovery import discover
from thinkclock.models.protocol import ModelError, Prefill, exceeds_context
from thinkclock.models.providers import ModelSpec
from thinkclock.tasks.chains import chains
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.probing import probe_trace


@pytest.fixture(scope="module")
def ollama_server(small_gguf, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    # Under Ollama's usual penalty for repeats, so small a model would not copy the think tag.
    settings = {"temperature": 0, "num_ctx": 64, "repeat_penalty": 1, "num_thread": 1}
    with ollama.serve(small_gguf, ollama.CHATML, home, **settings) as url:
        yield url


@pytest.mark.parametrize(
    ("model", "server"), [("llamacpp:m", "llama_server"), ("ollama:m", "ollama_server")]
)
def test_what_is_measured_is_what_the_proxy_serves(model, server, request, write, tmp_path):
    url = request.getfixturevalue(server)
    # With all its worked examples, each token is the clear favourite. After only one, two tokens
    # tie, and what the server has in its cache decides between them.
    messages = chains(1, 0, recheck=False)[0].request.messages
    tasks = write(json.dumps({"messages": messages, "answer": "7"}), "tasks.jsonl")
    flags = {"tasks": tasks, "attempts": 1, "temperature": 0, "out": tmp_path / "run"}
    flags |= {"answer_prefix": "The answer is", "answer_tokens": 8, "probes": True}
    measured = thinkclock.measure(model, base_url=url, budgets=[6], endings="brief", **flags)
    [trial] = thinkclock.show(measured).to_dict()["rows"]
    assert not any("evidence" in warning for warning in measured.warnings)
    assert 4 <= trial["thinking_tokens"] <= 6
    assert trial["answer"].startswith("The answer is ")
    assert 0 < min(trial["answer_probabilities"]) <= max(trial["answer_probabilities"]) <= 1
    [probe] = read_run(measured.path).probes.values()
    assert 0 <= probe.facts.confidence <= 1
    assert probe.facts.verdict is not None

    thinkclock.plan(measured, deadline="10m").save_policy(tmp_path / "policy.json")
    with proxy(model, url, tmp_path / "policy.json") as client:
        reply = client.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=trial["output_tokens"] + 8
        )
    message = reply.choices[0].message
    assert message.reasoning_content == trial["thinking"]
    assert message.content.startswith(trial["answer"])
    assert reply.thinkclock["ending"] == "brief"


@pytest.mark.parametrize(
    ("server", "kind", "provider"),
    [("llama_server", "llama.cpp", "llamacpp"), ("ollama_server", "Ollama", "ollama")],
)
def test_a_real_server_is_known_by_its_address_alone(server, kind, provider, request):
    url = request.getfixturevalue(server).removesuffix("/v1")
    found = discover(url)
    assert (found.kind, found.provider, len(found.models)) == (kind, provider, 1)
    with thinkclock.Governor(base_url=url) as governor:
        assert governor.ask("Count: one, two,", None, max_tokens=8).answer


def test_llama_cpp_gives_a_schemas_probe_the_confidence_of_its_value(llama_server):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    wrapper = {"name": "n", "schema": schema | {"additionalProperties": False}}
    fields = {"response_format": {"type": "json_schema", "json_schema": wrapper}}
    request = Request.of_fields(Request.of_prompt("Pick a number.").messages, fields)
    model = ModelSpec("llamacpp:m", llama_server).open()
    probe = run(model, probe_trace(model, Forcing(prefill=Prefill.RAW), request, Trace()))
    end = probe.transcript.end
    value = end.token_texts.index(str(json.loads(probe.answer)["n"]))
    assert probe.confidence == pytest.approx(math.exp(end.logprobs[value]))


def test_ollama_reads_all_of_a_prompt_at_the_models_own_temperature(ollama_server):
    model = ModelSpec("ollama:m", ollama_server).open()
    messages = [{"role": "user", "content": "Go on: " + "one two three " * 40}]

    async def work():
        return [await one_call(model, Request(messages, max_tokens=8, seed=s)) for s in (1, 2)]

    first, second = run(model, work())
    assert first.usage.prompt_tokens > 120
    assert first.answer == second.answer

    # Its own Chat Completions route is why the adapter exists.
    body = {"model": "m", "messages": messages, "max_tokens": 1}
    compatible = httpx2.post(f"{ollama_server}/v1/chat/completions", json=body, timeout=120)
    assert compatible.json()["usage"]["prompt_tokens"] <= 64


def test_ollama_refuses_a_prompt_that_the_model_cannot_hold(ollama_server):
    model = ModelSpec("ollama:m", ollama_server).open()
    with pytest.raises(ModelError) as failure:
        run(model, one_call(model, Request.of_prompt("one two three " * 3000)))
    assert exceeds_context(failure.value)


def test_a_proxy_whose_upstream_is_not_up_yet_still_starts(policy):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with (
            proxy("vllm:m", url, policy({0: 8})) as client,
            pytest.raises(openai.APIError) as failure,
        ):
            client.chat.completions.create(model="m", messages=CHAIN)
    assert failure.value.status_code == 502
