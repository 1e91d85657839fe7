"""What the governor learns of a server, and how it comes to forget it."""

import asyncio
import random
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

import pytest

import thinkclock
from tests.scripted import Direct, Script, in_virtual_time
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control, Thinking

PROMPT = "need 30 say 7"
LONG_PROMPT = PROMPT + " padding" * 5000
STEPS = {0: 0, 0.4: 32, 0.8: 64, 1.5: 128}
CONTROLS = [Control.CUT, Control.BUDGET]


@pytest.fixture
def script():
    return Script(length=10**6, first_s=0.02, token_s=0.01)


@pytest.fixture
def govern(script, policy):
    def govern(*controls, steps=STEPS, model=None, slots=None, **fields):
        model = model or Direct(script, controls or (Control.CUT,))
        return AsyncGovernor(model, read_policy(policy(steps, **fields)), slots=slots)

    return govern


async def ask(governor, deadline_s, prompt=PROMPT, scenario=None):
    """The reply; None if there was none."""
    with suppress(thinkclock.DeadlineError):
        return await governor.ask(Request.of_prompt(prompt), deadline_s, scenario)


async def in_turn(governor, count, *arguments):
    return [await ask(governor, *arguments) for _ in range(count)]


async def at_once(governor, count, *arguments):
    return await asyncio.gather(*(ask(governor, *arguments) for _ in range(count)))


async def after_calm_traffic(governor, script, count=200):
    """Serve enough quick requests for a short spell's misses to fit within the promise."""
    length, script.length = script.length, 3
    await in_turn(governor, count, 6)
    script.length = length


def right_in_time(replies):
    return sum(reply is not None and not reply.late and reply.answer == "7" for reply in replies)


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize(("answer_tokens", "slowdown"), [(100, 3), (1, 3), (1, 300), (100, 30)])
def test_a_slow_spell_does_not_outlast_itself(script, govern, control, answer_tokens, slowdown):
    script.answer = lambda *_: "word " * answer_tokens
    governor = govern(control, steps={0: 0, 4: 256}, answer_tokens=answer_tokens)

    async def story():
        await after_calm_traffic(governor, script)
        script.token_s = 0.01 * slowdown
        await in_turn(governor, 3, 6)
        script.token_s = 0.01
        return await in_turn(governor, 12, 6)

    assert [reply.thinking_tokens for reply in in_virtual_time(story())[9:]] == [256] * 3


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize("seed", range(10))
def test_whatever_came_before_a_healthy_server_gets_normal_budgets_again(
    script, govern, control, seed
):
    rng = random.Random(seed)
    healthy = replace(script)
    governor = govern(control)

    async def story():
        for _ in range(rng.randint(1, 4)):
            script.first_s = 0.02 * rng.choice([1, 10, 200])
            slowdown = rng.choice([1, 3, 50])
            crowded = rng.random() < 0.5
            script.token_s = lambda _, s=slowdown, c=crowded: 0.01 * s * (script.open if c else 1)
            script.answer = lambda *_, words=rng.choice([1, 20, 300]): "word " * words  # noqa: B008
            send = rng.choice([in_turn, at_once])
            prompt = rng.choice([PROMPT, LONG_PROMPT])
            await send(governor, rng.randint(1, 12), rng.choice([0.1, 2, 20]), prompt)
        for name in ("first_s", "token_s", "answer"):
            setattr(script, name, getattr(healthy, name))
        await after_calm_traffic(governor, script, 400)  # to make up for up to 48 misses
        return await in_turn(governor, 22, 2)

    recovered = in_virtual_time(story())[-5:]
    assert [reply and reply.thinking_tokens for reply in recovered] == [128] * 5
    assert right_in_time(recovered) == 5


def test_a_server_that_was_slow_from_the_start_is_seen_to_recover_in_three_calls(script, govern):
    governor = govern(Control.BUDGET)

    async def story():
        script.token_s = 0.03
        await in_turn(governor, 8, 2)
        script.token_s = 0.01
        return await in_turn(governor, 4, 2)

    assert [reply.budget for reply in in_virtual_time(story())] == [32, 32, 32, 128]


def test_a_long_reply_in_one_scenario_leaves_the_others_alone(script, govern):
    script.answer = lambda prompt, _: "word " * 500 if "essay" in prompt else "7"
    governor = govern()

    async def story():
        await ask(governor, 30, "an essay", "essays")
        return await in_turn(governor, 3, 2, PROMPT, "chat"), governor.estimates()

    replies, estimates = in_virtual_time(story())
    assert [reply.thinking_tokens for reply in replies] == [128] * 3
    lengths = {each["scenario"]: each["answer_tokens"] for each in estimates["scenarios"]}
    assert lengths == {"essays": 500, "chat": 2}


def test_the_first_token_is_predicted_from_the_prompts_length(script, govern):
    script.first_s = lambda prompt: 0.02 + len(prompt) / 10_000
    governor = govern()

    async def story():
        short = []
        for _ in range(4):
            await in_turn(governor, 6, 20, LONG_PROMPT)
            short.append(await ask(governor, 1))
        return short, await ask(governor, 1, LONG_PROMPT)

    short, hopeless = in_virtual_time(story())
    assert right_in_time(short) == 4
    assert (hopeless, governor.outcomes["refused"], governor.misses) == (None, 1, 0)


@pytest.mark.parametrize(("controls", "thinks"), [(CONTROLS, True), ([Control.CUT], False)])
def test_a_second_call_that_reads_the_prompt_again_is_avoided(script, govern, controls, thinks):
    script.first_s = 5
    governor = govern(*controls, steps={0: 1000})
    replies = in_virtual_time(in_turn(governor, 60, 8))
    # It is tried again after 7 requests, then 14, then 28.
    assert [number for number, reply in enumerate(replies) if reply is None] == [0, 8, 23, 52]
    answered = list(filter(None, replies))
    assert all(not reply.late and reply.calls == 1 for reply in answered)
    assert all((reply.thinking_tokens > 200) == thinks for reply in answered)


@pytest.mark.parametrize("controls", [CONTROLS, [Control.CUT]])
def test_and_is_made_again_once_the_cache_is_back(script, govern, controls):
    governor = govern(*controls, steps={0: 150})

    async def story():
        script.first_s = 2
        await in_turn(governor, 16, 4)
        script.first_s = lambda _: 0.05 if script.requests[-1].thought is not None else 2
        return await in_turn(governor, 12, 4)

    assert [(reply.calls, reply.late) for reply in in_virtual_time(story())[9:]] == [(2, False)] * 3


def test_a_slow_spell_under_a_steady_load_does_not_outlast_itself(script, govern):
    governor = govern(Control.BUDGET)

    async def story():
        await after_calm_traffic(governor, script)
        await at_once(governor, 8, 30)
        script.token_s = 0.1
        for _ in range(3):
            await at_once(governor, 8, 30)
        script.token_s = 0.01
        await at_once(governor, 8, 2)
        await at_once(governor, 8, 2)
        return await at_once(governor, 8, 2)

    assert [reply.budget for reply in in_virtual_time(story())] == [128] * 8


@dataclass
class Queueing(Direct):
    """Runs four calls at once, and keeps the others waiting."""

    def __post_init__(self):
        self.free = asyncio.Semaphore(4)

    async def stream(self, call):
        async with self.free, aclosing(super().stream(call)) as events:
            async for event in events:
                yield event


@pytest.mark.parametrize("control", CONTROLS)
def test_a_burst_shares_the_time_of_a_servers_slots(script, govern, control):
    script.token_s = 0.02
    steps = {0: 0, 0.7: 32, 1.4: 64, 2.7: 128}
    speed = {"latency_s": 0.02, "first_token_s": 0.02}
    governor = govern(model=Queueing(script, (control,)), steps=steps, slots=4, speed=speed)
    replies = in_virtual_time(at_once(governor, 16, 4))
    assert right_in_time(replies) >= 14
    assert replies[0].stopped_by in ("load", "budget")


@pytest.mark.parametrize("burst", [16, 64])
def test_budgets_that_are_sent_shrink_with_the_requests_in_flight(script, govern, burst):
    script.token_s = lambda _: 0.01 * (1 + (script.open - 1) / 8)
    governor = govern(Control.BUDGET, steps={0: 256})

    async def story():
        alone = await ask(governor, 3)
        return alone, await at_once(governor, burst, 3), await at_once(governor, burst, 3)

    alone, first, second = in_virtual_time(story())
    assert alone.budget == 256
    assert not any(reply.late for reply in first + second)
    # By then it has learned how the server slows, and uses nearly all the time.
    assert all(2.4 < reply.seconds <= 3 for reply in second)


@dataclass
class Bundling(Direct):
    """Sends its thinking eight tokens to a chunk."""

    counts: bool = True

    async def stream(self, call):
        held = []
        async with aclosing(super().stream(call)) as events:
            async for event in events:
                if not isinstance(event, Thinking):
                    yield event
                    continue
                held.append(event.text)
                if len(held) == 8:
                    yield Thinking("".join(held), 8 if self.counts else None)
                    held.clear()


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("deadline_s", [2, 9])
def test_eight_tokens_to_a_chunk_are_as_good_as_one(script, govern, counts, deadline_s):
    script.answer = lambda *_: "word " * 50
    thought = []
    for model in (Direct(script), Bundling(script, counts=counts)):
        governor = govern(model=model, steps={0: 400}, answer_tokens=50)
        replies = in_virtual_time(in_turn(governor, 8, deadline_s))
        assert not any(reply.late for reply in replies)
        thought.append([len(reply.thinking.split()) for reply in replies])
    assert thought[1] == pytest.approx(thought[0], abs=16)


def test_an_answer_that_has_begun_is_let_finish(script, govern):
    script.answer = lambda *_: "word " * 1000
    reply = in_virtual_time(ask(govern(), 1))
    assert (len(reply.answer.split()), reply.finish, reply.late) == (1000, "stop", True)


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize(
    ("length", "deadline_s", "reason"),
    [(50, 9, "model"), (999, 9, "budget"), (999, 0.5, "deadline")],
)
def test_a_reply_says_why_its_thinking_stopped(script, govern, control, length, deadline_s, reason):
    script.length = length
    reply = in_virtual_time(ask(govern(control, steps={0: 128}), deadline_s))
    assert reply.stopped_by == reason
    assert reply.thinking_tokens == len(reply.thinking.split())


def test_a_library_user_gets_a_bounded_queue(script, govern):
    governor = AsyncGovernor(Direct(script), govern().policy, max_in_flight=2)
    replies = in_virtual_time(at_once(governor, 6, 9))
    assert (right_in_time(replies), governor.outcomes["refused"], script.most_open) == (4, 2, 2)
