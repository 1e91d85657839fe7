"""The loop's rules of time, on a world that only keeps a record."""

import asyncio
from dataclasses import dataclass, field

import pytest

from tests.scripted import Direct, Script, in_virtual_time, one_call
from thinkclock import ModelError, World
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.time import Paused, RecordedWall, TokenClock
from thinkclock.formats.policies import read_policy
from thinkclock.models.protocol import Control
from thinkclock.run.failures import Retrying
from thinkclock.run.play.agents import Dual, Governed, Planning, Player, Reactive
from thinkclock.run.play.world_loop import Decision, Playthrough, play_episode
from thinkclock.run.runner import Sampling
from thinkclock.thinking.loop import Limits

CUT = Limits(Control.CUT)


@dataclass
class Ledger(World):
    horizon_s: float = 10
    time_s: float = 0
    real_s: float = 0
    chore_s: float = 0
    acts: list = field(default_factory=list)

    def observe(self):
        self.real_s += self.chore_s
        return f"{self.time_s:g}"

    def glance(self):
        return f"{self.time_s:g}"

    def time_left_s(self):
        return self.horizon_s - self.time_s

    def advance(self, seconds):
        self.time_s += seconds

    def act(self, action):
        self.real_s += self.chore_s
        self.acts.append(self.time_s)
        return action != "gibberish"


def play(clock, tokens=0, thinking_s=0, action="go", **fields):
    world, turns = Ledger(**fields), []

    async def agent(*_):
        world.real_s += thinking_s
        return Decision(action, tokens)

    async def episode():
        outcome = await play_episode(world, agent, clock, Playthrough(turns), lambda: world.real_s)
        assert asyncio.get_running_loop().time() == 0  # the loop itself never sleeps
        return outcome

    assert in_virtual_time(episode()) == "timeout"
    return world, turns


def test_a_world_has_a_frame_a_second_for_300_seconds():
    world, turns = play(Paused(), horizon_s=World.horizon_s)
    assert (len(turns), world.time_s) == (300, 300)


def test_paused_lands_at_once_and_then_moves_one_frame():
    assert play(Paused(), tokens=10**6, thinking_s=99)[0].acts == list(range(10))


def test_tokens_are_not_rounded_and_the_action_meets_the_world_as_it_then_is():
    world, turns = play(TokenClock(64), tokens=200, thinking_s=99)
    assert world.acts == [3.125, 7.125]
    assert [(turn.seen, turn.found) for turn in turns[:2]] == [("0", "3.125"), ("4", "7.125")]


def test_wall_charges_observing_thinking_and_acting():
    _, turns = play(RecordedWall(), tokens=10**6, thinking_s=1.25, chore_s=0.5)
    assert [(turn.at_s, turn.landed_s) for turn in turns[:2]] == [(0, 2.25), (3, 5.25)]


@pytest.mark.parametrize(
    ("took_s", "next_s"), [(0, 1), (0.3, 1), (1, 1), (2 + 1e-10, 2), (2 + 1e-8, 3)]
)
def test_the_next_observation_is_at_the_next_whole_frame(took_s, next_s):
    assert play(RecordedWall(), thinking_s=took_s)[1][1].at_s == next_s


@pytest.mark.parametrize(("tokens", "result"), [(99, "acted"), (100, "dropped"), (150, "dropped")])
def test_an_action_at_or_after_the_horizon_is_dropped(tokens, result):
    world, [turn] = play(TokenClock(10), tokens)
    assert (turn.result, len(world.acts), world.time_s) == (result, result == "acted", 10)


def test_a_reply_that_cannot_be_parsed_is_recorded_and_charged():
    _, turns = play(TokenClock(10), 25, action="gibberish")
    assert [(turn.result, turn.landed_s) for turn in turns[:2]] == [
        ("unparsed", 2.5),
        ("unparsed", 5.5),
    ]


def test_a_token_clock_without_usage_is_an_error():
    with pytest.raises(ModelError, match="no token usage"):
        play(TokenClock(), tokens=None)
    assert len(play(Paused(), tokens=None)[1]) == 10


def played(make_agent, clock, horizon_s=10, limits=CUT, **fields):
    """The turns of an agent, on a script that takes 10 ms a token."""
    script, world, turns = Script(token_s=0.01, **fields), Ledger(horizon_s), []

    async def episode():
        agent = make_agent(Player(Direct(script), world, clock, limits, Sampling()))
        now = asyncio.get_running_loop().time
        await play_episode(world, agent.decide, clock, Playthrough(turns), now)

    in_virtual_time(episode())
    return script, turns


@pytest.mark.parametrize(
    ("clock", "told", "landed_s"),
    [
        (Paused(), "waits", 0),
        (TokenClock(10), "every 10 tokens", 2.3),
        (RecordedWall(), "real time", 0.21),
    ],
)
def test_the_prompt_tells_the_clock_and_a_forced_answer_is_charged(clock, told, landed_s):
    script, turns = played(
        lambda player: Reactive(player, Budget(20)), clock, answer=lambda *_: "a b c"
    )
    assert told in script.requests[0].request.messages[0]["content"]
    assert turns[0].landed_s == pytest.approx(landed_s)


@pytest.mark.parametrize(
    ("clock", "first", "last"),
    [(Paused(), 80, 80), (TokenClock(100), 80, 10), (RecordedWall(), 80, None)],
)
def test_a_governed_agent_thinks_less_as_time_runs_out(policy, clock, first, last):
    rules = read_policy(policy({0: 10, 2.5: 80}))
    _, turns = played(lambda player: Governed(player, rules), clock, horizon_s=4.5)
    thought = [turn.thinking_tokens for turn in turns]
    assert thought[0] == first
    assert thought[-1] == last if last else thought[-1] < 50
    assert {turn.result for turn in turns} == {"acted"}


@pytest.mark.parametrize("clock", [Paused(), TokenClock(100), RecordedWall()])
def test_a_governed_agent_answers_as_the_run_says_under_every_clock(policy, clock):
    rules = read_policy(policy({0: 10}, answer_prefix="not this "))
    limits = Limits(Control.CUT, answer_tokens=3, answer_prefix="So ")
    _, turns = played(
        lambda player: Governed(player, rules), clock, limits=limits, answer=lambda *_: "a b c d e"
    )
    assert (turns[0].action, turns[0].tokens) == ("So a b c ", 13)


def test_a_planning_agent_thinks_once_for_several_actions():
    _, turns = played(
        lambda player: Planning(player, Budget(16)),
        TokenClock(10),
        answer=lambda *_: "1. up\n2. left",
    )
    steps = [(turn.action, turn.landed_s) for turn in turns[:3]]
    assert steps == [("up", 2), ("left", 2), ("up", 5)]


@pytest.mark.parametrize("clock", [TokenClock(100), RecordedWall()])
def test_a_dual_agent_reads_only_the_plan_that_time_has_paid_for(clock):
    script, turns = played(
        lambda player: Dual(player, Budget(500), Budget(0)),
        clock,
        horizon_s=3,
        length=500,
        first_s=0.005,
    )
    quick = [each.request.prompt for each in script.requests if each.thought is not None]
    assert [turn.at_s for turn in turns] == [0, 1, 2]
    assert "t1 " not in quick[0]
    assert [text.count(" t") + 1 for text in quick[1:]] == [100, 200]
    # Waiting for the planner's real time to pass is not charged to the quick calls.
    assert all(turn.landed_s - turn.at_s <= 0.011 for turn in turns)


@pytest.mark.parametrize(
    ("failures", "output", "calls"), [(2, False, 3), (9, False, 4), (1, True, 1)]
)
def test_a_call_is_retried_at_most_3_times_and_only_before_any_output(failures, output, calls):
    class Flaky(Direct):
        async def stream(self, call):
            async for event in super().stream(call):
                failing = len(self.script.requests) <= failures
                if output or not failing:
                    yield event
                if failing:
                    raise ModelError("busy", 503)

    async def attempt():
        reply = one_call(Retrying(Flaky(script)), Request.of_prompt(""))
        return await asyncio.gather(reply, return_exceptions=True)

    script = Script(length=5)
    [reply] = in_virtual_time(attempt())
    assert len(script.requests) == calls
    if calls == 3:
        assert (reply.usage.output_tokens, reply.usage.seconds) == (6, 1.5)
    else:
        assert isinstance(reply, ModelError)
