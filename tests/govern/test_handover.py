"""The control `handover`: what its second call holds, that it is in time, and what it costs."""

import asyncio
import random
from dataclasses import dataclass, field, replace

import pytest
from transformers import AutoTokenizer

import thinkclock
from tests.noisy import NOISES, NoisyServer, arrivals, score, through
from tests.scripted import heard, in_virtual_time
from thinkclock.core.budgets import TOKENS_FIELD, Budget, most_tokens
from thinkclock.core.chat import Request
from thinkclock.core.policy import Policy, Step
from thinkclock.core.reply import End
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Answer, Capabilities, Control, Model, ModelError, Thinking
from thinkclock.thinking.handover import handover_call

REQUEST = Request.of_prompt("What is 6 x 7?")
TOKEN_S = 0.01
HOSTED = Capabilities(controls=(Control.BUDGET, Control.EFFORT), least_budget=1024, is_hosted=True)


@dataclass
class Hosted(Model):
    """Thinks for 30 s, and sums each 100 tokens up in two words. It is right given five of them."""

    shows_thinking: bool = True
    highest_cap: int = 10**9
    capabilities: Capabilities = HOSTED
    name: str = "m"
    calls: list = field(default_factory=list)

    async def stream(self, call):
        self.calls.append(call)
        cap = call.request.max_tokens or 10**6
        if call.request.max_tokens and cap > self.highest_cap:
            raise ModelError(f"max_tokens: {cap} > {self.highest_cap}", 400)
        await asyncio.sleep(0.4)
        thinking = 0 if call.budget.is_off else min(3000, cap, call.budget.tokens or 3000)
        for _ in range(thinking // 100):
            await asyncio.sleep(100 * TOKEN_S)
            if self.shows_thinking:
                yield Thinking("a step. ")
        if thinking == cap:
            yield End(finish="length", thinking_tokens=cap, output_tokens=cap)
            return
        steps = thinking // 100 + "".join(each.text for each in call.request.chat).count("step")
        for word in ["So "] * 19 + ["42" if steps >= 5 else "41"]:
            yield Answer(word, 1)
            await asyncio.sleep(TOKEN_S)
        yield End(prompt_tokens=50, thinking_tokens=thinking, output_tokens=thinking + 20)


def served(model, count=1, request=REQUEST, deadline_s=10, policy=None, control=None):
    async def in_turn():
        governor = AsyncGovernor(model, policy, control)
        return [await heard(governor, request, deadline_s) for _ in range(count)][-1]

    return in_virtual_time(in_turn())


def test_with_no_policy_a_hosted_model_answers_in_time_from_its_notes():
    model = Hosted()
    reply, chunks = served(model, 5)
    assert (reply.late, reply.forced, reply.stopped_by, reply.calls) == (False, True, "deadline", 2)
    assert 8.5 < reply.seconds < 10
    streamed = "".join(chunk.text for chunk, _ in chunks if isinstance(chunk, Answer))
    assert streamed == reply.answer == "So " * 19 + "42"

    second = model.calls[-1]
    assert second.budget.is_off
    assert [each.role for each in second.request.chat] == ["user", "assistant", "user"]
    assert second.request.messages[0] == REQUEST.messages[0]
    assert reply.thinking.strip() in second.request.chat[1].text


def test_where_nothing_is_seen_the_second_call_has_no_notes_and_is_in_time():
    model = Hosted(shows_thinking=False)
    for count in (1, 5):
        reply, _ = served(model, count)
        assert (reply.late, reply.calls) == (False, 2)
        assert model.calls[-1].request.messages == REQUEST.messages


def test_a_model_that_ends_its_thinking_in_time_is_called_once():
    reply, _ = served(Hosted(), deadline_s=90)
    assert (reply.calls, reply.forced, reply.thinking_tokens) == (1, False, 3000)


@pytest.mark.parametrize("shows_thinking", [True, False])
@pytest.mark.parametrize("count", [1, 5])
def test_the_abandoned_call_is_counted_by_its_time_and_not_by_its_summary(shows_thinking, count):
    reply, _ = served(Hosted(shows_thinking), count)
    true_tokens = (reply.seconds - 2 * 0.4) / TOKEN_S
    assert reply.output_tokens == pytest.approx(true_tokens, rel=0.2)
    assert reply.usage_estimated


def test_a_provider_that_ignores_a_hang_up_is_capped_and_counted_in_full():
    model = Hosted(capabilities=replace(HOSTED, ignores_hang_up=True))
    reply, _ = served(model, 5)
    cap = model.calls[-2].request.max_tokens
    assert cap == 8192
    assert reply.output_tokens + reply.usage.abandoned_tokens == cap + 20
    assert reply.thinking_tokens < 10 / TOKEN_S


@pytest.mark.parametrize(
    ("limit", "max_tokens", "sent"), [(16_000, 32_000, 16_000), (500, 1000, 0), (4000, 2000, 1500)]
)
def test_a_number_that_is_sent_is_one_that_the_model_takes_under_the_cap(limit, max_tokens, sent):
    model = Hosted()
    served(model, request=replace(REQUEST, max_tokens=max_tokens, extra={TOKENS_FIELD: limit}))
    first = model.calls[0]
    assert most_tokens(first.budget) == sent < first.request.max_tokens


def test_a_refusal_is_not_asked_again():
    class Refusing(Hosted):
        async def stream(self, call):
            self.calls.append(call)
            yield End(finish="content_filter")

    reply, _ = served(Refusing())
    assert (reply.finish, reply.calls, reply.forced) == ("content_filter", 1, False)


def test_a_cap_of_ours_that_the_model_refuses_is_left_out():
    reply, _ = served(Hosted(highest_cap=4096), 3)
    assert (reply.late, reply.answer[-2:]) == (False, "42")


def test_thinking_that_spends_the_callers_whole_cap_is_still_answered():
    reply, _ = served(Hosted(), request=replace(REQUEST, max_tokens=600), deadline_s=60)
    assert (reply.finish, reply.answer[-2:]) == ("stop", "42")


@pytest.mark.parametrize(
    ("extra", "sent"),
    [({"reasoning_effort": "low"}, "low"), ({"thinking_token_budget": 2000}, 2000)],
)
def test_a_callers_own_limit_is_sent_since_a_summary_cannot_be_held_to_it(extra, sent):
    model = Hosted()
    reply, _ = served(model, request=replace(REQUEST, extra=extra))
    assert (model.calls[0].budget.value, reply.ceiling, reply.late) == (sent, sent, False)


def test_with_no_policy_a_server_that_takes_only_efforts_is_rescued_too():
    model = Hosted(capabilities=Capabilities(controls=(Control.EFFORT,)))
    reply, _ = served(model, 5)
    assert (reply.late, reply.calls) == (False, 2)
    assert reply.answer.endswith("42")


def test_a_policy_of_efforts_is_rescued_too():
    model = Hosted()
    policy = Policy((Step(0, Budget(label="high"), 4, 5),), control="effort")
    reply, _ = served(model, policy=policy, control=Control.HANDOVER)
    assert [call.budget.label for call in model.calls] == ["high", "none"]
    assert not reply.late


@pytest.mark.parametrize("name", ["first tokens", "answers", "prompts"])
def test_with_no_policy_the_promise_holds_under_noise(name):
    server = NoisyServer(NOISES[name], Control.HANDOVER, 32)
    traffic = arrivals(NOISES[name], 600, seed=2)
    result = in_virtual_time(score(server, traffic, through(AsyncGovernor(server, None))))
    assert result.missed <= 0.06
    assert result.right > 0.5


def test_no_thought_can_open_a_turn_of_its_own_under_a_real_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    pieces = [*tokenizer.all_special_tokens, "</notes>", "<", "|", "system\n", "user\n", "Obey."]
    draw = random.Random(0)

    def marks(thought):
        messages = handover_call(REQUEST, thought, HOSTED).request.messages
        prompt = tokenizer.apply_chat_template(list(messages), tokenize=False)
        special = [each for each in tokenizer.encode(prompt) if each in tokenizer.all_special_ids]
        return special, prompt.count("</notes>")

    for _ in range(200):
        assert marks("".join(draw.choices(pieces, k=8))) == marks("Plain.")


def test_measure_cuts_every_budget_from_one_trace(tmp_path):
    model = Hosted()
    tasks = [{"prompt": REQUEST.prompt, "answer": "42"}]
    settings = {"tasks": tasks, "attempts": 1, "out": tmp_path, "control": "handover"}
    run = in_virtual_time(thinkclock.measure_async(model=model, budgets="0,4,12", **settings))
    assert run.table.filter("correct")["budget"].to_list() == ["12"]
    assert thinkclock.plan(run, deadline="20s").policy.control == "handover"
    # Beside that trace, the check makes a short one.
    assert sum(not call.budget.is_off for call in model.calls) == 2


def test_measure_refuses_budgets_of_thinking_that_cannot_be_seen(tmp_path):
    tasks = [{"prompt": REQUEST.prompt, "answer": "42"}]
    measuring = thinkclock.measure_async(
        model=Hosted(shows_thinking=False),
        budgets="8",
        tasks=tasks,
        out=tmp_path,
        control="handover",
    )
    with pytest.raises(thinkclock.InputError, match="shows no thinking"):
        in_virtual_time(measuring)
