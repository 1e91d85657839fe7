"""What is measured is what is served: the same requests reach the server, and give one answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from tests.scripted import Direct, Script, in_virtual_time, under_budget
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.tasks import seed_of
from thinkclock.models.protocol import Control, Thinking
from thinkclock.tasks.chains import chains
from thinkclock.thinking.loop import Limits

ANSWER_TOKENS = 40


def measured_and_served(model, folder, budget, tasks, messages, **flags):
    """The one trial of a task under a budget, and the governor's reply under that run's policy."""
    run = thinkclock.measure(
        model,
        tasks=tasks,
        count=1,
        attempts=1,
        budgets=[budget],
        answer_tokens=ANSWER_TOKENS,
        check=False,
        out=folder / "run",
        **flags,
    )
    [trial] = thinkclock.show(run).to_dict()["rows"]
    thinkclock.plan(run, deadline="10m").save_policy(folder / "policy.json")
    with thinkclock.Governor(
        model, folder / "policy.json", base_url=flags.get("base_url")
    ) as governor:
        served = governor.ask(
            messages,
            "10m",
            max_tokens=budget + ANSWER_TOKENS,
            temperature=flags.get("temperature"),
            seed=seed_of(0, trial["scenario"], trial["task"], 0),
        )
    assert (served.answer, served.thinking) == (trial["answer"], trial["thinking"])
    assert (served.forced, served.finish) == (trial["forced"], trial["finish"])
    assert served.output_tokens == trial["output_tokens"]
    assert served.usage.prompt_tokens == trial["prompt_tokens"]
    return served


@pytest.mark.parametrize("provider", ["vllm", "llamacpp"])
@pytest.mark.parametrize("temperature", [None, 0.7])
@pytest.mark.parametrize(
    ("budget", "control", "calls"),
    [(0, "cut", 1), (12, "cut", 2), (60, "cut", 1), (12, "budget", 1)],
)
def test_the_server_gets_the_same_requests(
    script, tasks, tmp_path, provider, temperature, budget, control, calls
):
    script.length, script.can_stop = 30, True
    flags = {"base_url": script.url, "control": control, "temperature": temperature}
    served = measured_and_served(
        f"{provider}:m", tmp_path, budget, tasks, "need 10 say 11", answer_prefix="So ", **flags
    )
    assert script.requests[:calls] == script.requests[calls:]
    assert served.calls == calls
    # A model that stops by itself keeps its own answer, with no prefix.
    assert served.answer.startswith("So ") == served.forced


@pytest.mark.parametrize("budget", [10, 100])
def test_a_real_model_gives_the_same_sampled_answer(small_model, tmp_path, budget):
    messages = chains(1, 0, recheck=False)[0].request.messages
    served = measured_and_served(f"local:{small_model}", tmp_path, budget, "chains-plain", messages)
    assert served.forced == (budget == 10)


class Chunked(Direct):
    """Sends its thinking several tokens to a chunk, and may not say so."""

    size = 1
    counts = True

    async def stream(self, call):
        held = []
        async for event in super().stream(call):
            if isinstance(event, Thinking):
                held.append(event.text)
            if held and (len(held) == self.size or not isinstance(event, Thinking)):
                yield Thinking("".join(held), len(held) if self.counts else None)
                held = []
            if not isinstance(event, Thinking):
                yield event


@given(size=st.integers(1, 6), counts=st.booleans(), budget=st.integers(1, 30))
def test_thinking_that_overshoots_takes_nothing_from_the_answer(size, counts, budget):
    model = Chunked(Script(length=1000, token_s=0.01, answer=lambda *_: "a b c d e"))
    model.size, model.counts = size, counts
    request = Request.of_prompt("?")
    limits = Limits(Control.CUT, answer_tokens=5)

    async def replayed():
        trace = await limits.loop(model, request, Budget(budget)).record()
        return await limits.loop(model, request, Budget(budget)).run(trace)

    shared = in_virtual_time(replayed())
    direct = in_virtual_time(under_budget(model, request, budget, limits))
    assert shared.answer == direct.answer == "a b c d e"
    assert shared.usage.output_tokens == direct.usage.output_tokens


def test_each_budget_of_a_shared_trace_is_what_the_governor_serves(script, tasks, policy, tmp_path):
    script.length = 30
    flags = {"tasks": tasks, "count": 1, "attempts": 1, "answer_prefix": "So "}
    run = thinkclock.measure(
        "vllm:m", base_url=script.url, budgets=[0, 5, 20, 60], out=tmp_path / "run", **flags
    )
    for trial in thinkclock.show(run).to_dict()["rows"]:
        rules = policy({0: trial["budget"]}, answer_prefix="So ", control="cut")
        with thinkclock.Governor("vllm:m", rules, base_url=script.url) as governor:
            served = governor.ask(trial["prompt"], "10m")
        assert (served.thinking, served.answer) == (trial["thinking"], trial["answer"])


@given(
    length=st.integers(0, 40),
    answer_words=st.integers(0, 12),
    budget=st.integers(0, 45),
    spare=st.integers(0, 10),
)
def test_a_replay_gives_what_a_call_of_its_own_would(length, answer_words, budget, spare):
    script = Script(length=length, first_s=0.3, token_s=0.01)
    script.answer = lambda _, thought: f"after{thought} " * answer_words
    model = Direct(script)
    request = Request.of_prompt("?")
    limits = Limits(Control.CUT, answer_tokens=8, answer_prefix="So ")

    async def replayed():
        trace = await limits.loop(model, request, Budget(budget + spare)).record()
        return await limits.loop(model, request, Budget(budget)).run(trace)

    shared = in_virtual_time(replayed())
    direct = in_virtual_time(under_budget(model, request, budget, limits))
    assert (shared.thinking, shared.answer) == (direct.thinking, direct.answer)
    assert shared.forced == direct.forced
    assert shared.usage.output_tokens == direct.usage.output_tokens
    assert shared.usage.first_answer_s == pytest.approx(direct.usage.first_answer_s)
    assert shared.usage.seconds == pytest.approx(direct.usage.seconds)
