"""Forcing under the chat templates that real models ship, rendered by transformers."""

import logging
import math
import re
from pathlib import Path

import pytest
from starlette.responses import PlainTextResponse

import thinkclock
from tests.scripted import eventually, serving
from tests.templated import THOUGHT_TOKENS, TemplatedServer

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "providers.md"
TABLE = re.findall(r"^\| .*`(\w+)` \| (\w+) \| (\w+) \| (\w+) \|$", MANUAL.read_text(), re.M)
"""For each template: the way on vLLM, that on SGLang, and that behind a gateway to vLLM."""
CASES = [
    *((TemplatedServer(family), way) for family, way, _, _ in TABLE),
    *((TemplatedServer(family, "sglang"), way) for family, _, way, _ in TABLE),
    *((TemplatedServer(family, shows_prompts=False), way) for family, _, _, way in TABLE),
]
QUESTION = "What is six times seven?"
THOUGHT = "".join(THOUGHT_TOKENS[:8]).strip()


@pytest.fixture
def measure_on(write, tmp_path):
    tasks = write(f"prompt,answer\n{QUESTION},42\n", "tasks.csv")

    def measure_on(url, model="openai:m", **flags):
        flags = {"budgets": [0, 8], "attempts": 1, "out": tmp_path / "run"} | flags
        return thinkclock.measure(model, base_url=f"{url}/v1", tasks=tasks, **flags)

    return measure_on


def test_the_manual_has_the_families_that_people_run():
    families = {row[0] for row in TABLE}
    assert len(families) >= 8
    assert {"qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "gptoss"} <= families


@pytest.mark.parametrize(("server", "way"), CASES, ids=lambda each: str(each)[:80])
def test_the_thought_is_read_once_and_closed_once_or_the_check_says_why_not(
    server, way, measure_on, tmp_path
):
    with serving(server.app()) as url:
        if way == "none":
            with pytest.raises(thinkclock.InputError, match=r"unsupported.*as field, .*as raw, "):
                measure_on(url)
            return
        run = measure_on(url, answer_prefix="So:")

    *_, cut, at_zero = map(server.reply_of, server.prompts)
    opening, closing = map(re.escape, server.marks)
    assert re.search(rf"{opening}\s*{THOUGHT}.*{closing}\s*So:$", cut, re.DOTALL)
    for reply in (cut, at_zero):
        assert [reply.count(mark) for mark in server.marks] == [1, 1]
        assert reply.endswith("So:")
    assert cut.count(THOUGHT) == 1

    planned = thinkclock.plan(run, deadline="1m")
    planned.save_policy(tmp_path / "policy.json")
    assert planned.to_dict()["policy"]["prefill"] == way


def test_where_no_way_works_the_servers_own_budget_is_used_and_the_loss_is_named(measure_on):
    with serving(TemplatedServer("deepseek_r1_distill", shows_prompts=False).app()) as url:
        run = measure_on(url, "vllm:m", budgets=[64])
    assert "Its own budget is used" in run.warnings[0]
    assert "not end the thinking as a deadline nears" in run.warnings[0]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("family", ["deepseek_r1_distill", "gptoss"])
def test_a_governor_finds_its_own_way_whatever_the_policy_was_measured_with(family, kind, policy):
    server = TemplatedServer(family, kind)
    rules = policy({0: 8}, control="cut", prefill="field")
    with (
        serving(server.app()) as url,
        thinkclock.Governor("openai:m", rules, base_url=f"{url}/v1") as governor,
    ):
        reply = governor.ask(QUESTION, "1m")
    assert (reply.answer, reply.forced) == ("42} Because.", True)
    assert server.prompts[-1].count(THOUGHT) == 1


@pytest.mark.parametrize("status", [500, 503])
def test_a_server_that_fails_at_the_start_is_checked_once_it_is_up(policy, status):
    server = TemplatedServer("deepseek_r1_distill")
    app = server.app()
    failing = ["/v1/completions"]

    async def restarting(scope, receive, send):
        answer = PlainTextResponse("restarting", status) if scope.get("path") in failing else app
        await answer(scope, receive, send)

    with (
        serving(restarting) as url,
        thinkclock.Governor("openai:m", policy({0: 8}), base_url=f"{url}/v1") as governor,
    ):
        failing.clear()
        eventually(lambda: not governor._governor.is_checking)
        # The question names another family, whose marks must not be taken for this model's.
        assert governor.ask(f"Ask gpt-oss: {QUESTION}", "1m").answer == "42} Because."
    assert re.search(rf"<think>\s*{THOUGHT}\s*</think>\s*$", server.prompts[-1])


def test_think_tags_are_never_sent_to_gpt_oss_on_trust(measure_on, script):
    with pytest.raises(thinkclock.InputError, match="does not think in <think> tags"):
        measure_on(script.url, "openai:gpt-oss-20b")


def test_a_governor_that_cannot_force_fails_and_says_why(policy, caplog):
    server = TemplatedServer("deepseek_r1_distill", shows_prompts=False)
    with (
        serving(server.app()) as url,
        thinkclock.Governor("openai:m", policy({0: 8}), base_url=f"{url}/v1") as governor,
        pytest.raises(thinkclock.ModelError, match="Forcing an answer is unsupported"),
    ):
        governor.ask(QUESTION, "1m")
    assert caplog.records[-1].levelno == logging.ERROR


@pytest.mark.parametrize(
    ("family", "has_switch"), [("qwen3", True), ("glm4moe", True), ("deepseek_r1_distill", False)]
)
def test_both_endings_at_0_use_the_switch_of_a_template_that_has_one(
    family, has_switch, measure_on
):
    server = TemplatedServer(family)
    with serving(server.app()) as url:
        run = measure_on(url, endings="brief,full", budgets=[0])
    question = [{"role": "user", "content": QUESTION}]
    off = server.render({"messages": question, "chat_template_kwargs": {"enable_thinking": False}})
    assert (off in server.prompts[-2:]) == has_switch

    trials = {trial["ending"]: trial for trial in thinkclock.show(run).to_dict()["rows"]}
    assert trials["full"]["answer"] == "42} Because."
    assert trials["brief"]["answer"] == "The answer is \\boxed{42}"
    assert trials["brief"]["answer_probabilities"] == [math.exp(-0.5)] * 2
    assert trials["brief"]["prompt_tokens"] == len(server.prompts[-1])
