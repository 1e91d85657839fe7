"""What vLLM and SGLang do that no recording shows, as read from their source."""

import json

import pytest

import thinkclock
from tests.samples import ADD, FORMAT, says
from tests.scripted import serving
from tests.templated import TemplatedServer
from thinkclock.formats.runs.folder import read_run
from thinkclock.formats.runs.tables import probe_notes

LATE_SYSTEM = [
    says("system", "Be kind."),
    says("user", "Hello."),
    says("assistant", "Hello."),
    says("system", "Be brief."),
    says("user", "What is six times seven?"),
]


@pytest.fixture
def ask(policy):
    def ask(server, messages, **fields):
        with (
            serving(server.app()) as url,
            thinkclock.Governor("openai:m", policy({0: 8}), base_url=f"{url}/v1") as governor,
        ):
            return governor.ask(messages, None, **fields)

    return ask


@pytest.mark.parametrize(
    ("kind", "fields", "is_switched_off"),
    [
        ("sglang", {"response_format": FORMAT}, True),
        ("sglang", {"tools": [ADD], "tool_choice": "required"}, True),
        ("sglang", {"tools": [ADD]}, False),
        ("sglang", {}, False),
        ("vllm", {"response_format": FORMAT}, False),
    ],
)
def test_sglang_is_told_that_the_thinking_is_over_so_that_its_grammar_starts(
    ask, kind, fields, is_switched_off
):
    server = TemplatedServer("qwen3", kind)
    ask(server, "What is six times seven?", **fields)
    *_, thinking, forced = server.bodies
    assert "chat_template_kwargs" not in thinking
    switch = forced.get("chat_template_kwargs", {}).get("enable_thinking")
    assert (switch is False) == is_switched_off
    assert "step7" in server.prompts[-1]


@pytest.mark.parametrize("shows_prompts", [True, False])
def test_a_late_system_message_goes_first_where_the_template_refuses_it(ask, shows_prompts):
    server = TemplatedServer("qwen3_5_think", shows_prompts=shows_prompts)
    assert ask(server, LATE_SYSTEM).forced
    assert server.prompts[-1].startswith("<|im_start|>system\nBe kind.\n\nBe brief.<|im_end|>")


def test_it_stays_in_place_where_the_template_reads_it_and_so_keeps_the_prefix_cache(ask):
    server = TemplatedServer("qwen3")
    ask(server, LATE_SYSTEM)
    assert server.bodies[-1]["messages"][:-1] == LATE_SYSTEM


@pytest.fixture
def caching(script):
    """From 0.36, vLLM gives the cached tokens in a stream's first chunk too."""

    def with_cached_tokens(chunk):
        is_first = bool(chunk["choices"]) and "role" in chunk["choices"][0]["delta"]
        if is_first:
            chunk["usage"]["prompt_tokens_details"] = {"cached_tokens": script.cached}
        for choice in chunk["choices"]:
            choice["logprobs"] = {"content": [{"logprob": -0.1}]}
        return chunk

    script.cached = 192
    script.counts_each_chunk = True
    script.rewrite = with_cached_tokens
    script.answer = lambda *_: "7} and so on"
    return script


def test_calls_that_are_hung_up_on_keep_the_cached_tokens_of_their_first_chunk(
    caching, measure, stored, policy
):
    assert measure("--endings brief --attempts 1 --count 1", budgets="20,40").code == 0
    assert [(row["prompt_tokens"], row["cached_tokens"]) for row in stored()] == [(400, 384)] * 2

    rules = policy({0: 20})
    document = json.loads(rules.read_text()) | {"version": 2, "brief_prefix": "{"}
    rules.write_text(json.dumps(document | {"steps": [document["steps"][0] | {"ending": "brief"}]}))
    with thinkclock.Governor("vllm:m", rules, base_url=caching.url) as governor:
        reply = governor.ask("Go.", None)
    assert (reply.answer, reply.usage.cached_tokens) == ("{7}", 384)


@pytest.mark.parametrize(("cached", "is_told"), [(192, False), (0, True)])
def test_a_run_says_when_its_probes_miss_the_cache(caching, measure, tmp_path, cached, is_told):
    rewrite = caching.rewrite

    def with_steps(chunk):
        for choice in chunk["choices"]:
            if choice["delta"].get("reasoning_content", "").endswith("0 "):
                choice["delta"]["reasoning_content"] += "\n\n"
        return rewrite(chunk)

    caching.rewrite = with_steps
    caching.cached = cached
    caching.length = 200
    flags = "--endings brief --attempts 1 --count 1 --probes --no-check"
    assert measure(flags, budgets="200").code == 0
    notes = " ".join(probe_notes(read_run(tmp_path / "run")))
    assert "3 probes wrote" in notes
    assert ("The prefix cache missed" in notes) == is_told
