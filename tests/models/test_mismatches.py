"""Where servers that seem alike differ. Each script behaves as that server's source does."""

import json
import re

import pytest

import thinkclock
from tests.models.test_conformance import PROMPT, run, scripted
from tests.scripted import one_call
from thinkclock.core.chat import Request
from thinkclock.models.protocol import Call, ModelError
from thinkclock.models.providers import ModelSpec

OLD_CAP_REFUSED = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. "
    "Use 'max_completion_tokens' instead."
)


def refusing(holds, message, status=400):
    return lambda body: (status, {"message": message}) if holds(body) else None


def reply_of(script, provider="openai", **fields):
    model = scripted(provider, script)
    return run(model, one_call(model, Request(PROMPT, **fields)))


def test_a_cut_counts_tokens_where_a_chunk_has_several(measure, script, stored):
    script.chunk_tokens, script.counts_each_chunk = 4, True
    assert measure("--attempts 1", budgets="32", model="openai:m").code == 0
    assert {(row["thinking_tokens"], len(row["thinking"].split())) for row in stored()} == {
        (32, 32)
    }


def test_and_counts_words_where_the_server_does_not_count_them(measure, script, stored):
    script.chunk_tokens = 4
    measure("--attempts 1", budgets="32", model="openai:m")
    assert {len(row["thinking"].split()) for row in stored()} == {32}


def test_and_warns_where_that_is_far_off(measure, script):
    script.chunk_tokens = 4
    script.rewrite = lambda chunk: json.loads(re.sub(r"(t\d+) ", r"\1", json.dumps(chunk)))
    assert "tokens a chunk" in measure("--attempts 1", budgets="32", model="openai:m").words


def test_content_as_a_list_of_parts_is_read(script):
    def as_mistral(chunk):
        for choice in chunk["choices"]:
            thought = choice["delta"].pop("reasoning_content", None)
            if thought:
                part = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
                choice["delta"]["content"] = [part]
        return chunk

    script.rewrite = as_mistral
    reply = reply_of(script)
    assert (reply.answer, len(reply.thinking.split())) == ("7", 100)


@pytest.mark.parametrize(("budget", "refused"), [("0", "disabled"), ("unlimited", "adaptive")])
def test_the_check_tries_the_budgets_that_some_models_refuse(measure, script, budget, refused):
    script.fail = refusing(lambda body: body["thinking"]["type"] == refused, "not supported")
    outcome = measure(budgets=f"{budget},1024", model="anthropic:m")
    assert outcome.code == 2
    assert f"at the budget {budget}" in outcome.words


def test_the_governor_sends_gemini_no_budget_below_the_models_least(script, policy):
    script.length = 50
    with thinkclock.Governor(
        "gemini:gemini-2.5-pro", policy({0: 512}), base_url=script.url
    ) as governor:
        assert governor.ask(PROMPT, "1m", max_tokens=90).budget == 128


def test_a_budget_that_is_a_hint_is_not_made_a_cap_by_measuring(measure, script, stored):
    script.length, script.obeys = 3000, False
    measure("--attempts 1 --count 1 --no-check", budgets="1024", model="anthropic:m")
    assert [(row["thinking_tokens"], row["outcome"]) for row in stored()] == [(3000, "right")]


@pytest.mark.parametrize("obeys", [True, False])
def test_labels_that_all_think_alike_are_warned_of(measure, script, obeys):
    script.obeys = obeys
    assert ("may not tell them apart" in measure(budgets="low,high").words) != obeys


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("max_tokens", OLD_CAP_REFUSED),
        ("seed", 'Unknown name "seed": Cannot find field.'),
        ("continuous_usage_stats", "Unknown parameter: 'stream_options.continuous_usage_stats'."),
    ],
)
def test_a_field_that_a_server_refuses_is_sent_only_once(script, field, message):
    script.fail = refusing(lambda body: f'"{field}"' in json.dumps(body), message)
    model = scripted("openai", script)

    async def twice():
        request = Request(PROMPT, max_tokens=9, seed=1)
        return [(await one_call(model, request)).usage.output_tokens for _ in range(2)]

    assert run(model, twice()) == [9, 9]
    assert len(script.requests) == 3


def test_one_callers_bad_seed_is_its_own_error(script):
    script.fail = refusing(lambda body: "seed" in body, "seed must be a 64-bit integer")
    with pytest.raises(ModelError, match="64-bit"):
        reply_of(script, seed=2**64)


def test_a_policy_that_never_cuts_is_served_where_no_answer_can_be_forced(script, policy):
    script.prefill = "refuse"
    with thinkclock.Governor("openai:m", policy({0: "unlimited"}), base_url=script.url) as governor:
        assert governor.ask(PROMPT, "1m").answer == "7"


def test_a_check_that_runs_out_of_tokens_has_not_failed(measure, script):
    message = "Could not finish the message because max_tokens or model output limit was reached."
    script.fail = refusing(lambda body: body["max_tokens"] <= 16, message)
    assert measure(budgets="low", model="openai:m").code == 0


def test_a_moderated_prompt_fails_alone(measure, script, stored):
    message = 'Your chosen model requires moderation and your input was flagged for "violence".'
    script.fail = refusing(lambda body: "need 30" in str(body), message, 403)
    assert measure("--attempts 1", budgets="80").code == 0
    assert [row["outcome"] for row in stored()] == ["right", "error", "right", "right"]


def test_geminis_wait_is_read_from_the_body(script):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "41s"}]
    script.fail = lambda _: (429, {"message": "Quota exceeded", "details": details})
    with pytest.raises(ModelError) as failure:
        reply_of(script, "gemini")
    assert failure.value.retry_after_s == 41


def test_a_prompt_that_gemini_blocks_is_not_a_failure_of_the_server(script):
    script.rewrite = lambda _: {"promptFeedback": {"blockReason": "SAFETY"}}
    assert reply_of(script, "gemini").finish == "content_filter"


@pytest.mark.parametrize(
    ("provider", "usual", "reason", "finish"),
    [
        ("anthropic", "end_turn", "refusal", "content_filter"),
        ("anthropic", "end_turn", "model_context_window_exceeded", "length"),
        ("gemini", "STOP", "SAFETY", "content_filter"),
        ("gemini", "STOP", "RECITATION", "content_filter"),
    ],
)
def test_a_reply_that_was_stopped_says_why(script, provider, usual, reason, finish):
    script.rewrite = lambda event: json.loads(json.dumps(event).replace(usual, reason))
    assert reply_of(script, provider).finish == finish


def test_claude_is_asked_to_show_its_thinking(script):
    assert reply_of(script, "anthropic").thinking.startswith("t1 t2")


@pytest.mark.parametrize("fields", [{}, {"answer_prefix": "So:"}, {"control": "budget"}])
def test_an_empty_answer_is_never_a_success(script, policy, fields):
    script.answer = lambda *_: ""
    with (
        thinkclock.Governor("vllm:m", policy({0: 8}, **fields), base_url=script.url) as governor,
        pytest.raises(ModelError, match="empty answer"),
    ):
        governor.ask(PROMPT, "1m")


def test_ollama_is_sent_a_context_that_fits_and_no_temperature_of_ours():
    body = ModelSpec("ollama:m").open().preview(Call(Request(PROMPT, max_tokens=40_000)))
    assert body["options"] == {"num_predict": 40_000, "num_ctx": 65_536}
    assert (body["truncate"], body["shift"]) == (False, False)
    long_system = Request(PROMPT).with_system("word " * 20_000)
    assert ModelSpec("ollama:m").open().preview(Call(long_system))["options"]["num_ctx"] == 65_536
