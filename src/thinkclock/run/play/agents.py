"""A model as a world's player: what it is shown, and the agents that turn that into an action.

No agent charges time. The world's loop does.
"""

import asyncio
import math
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json, Picture, Request
from thinkclock.core.episodes import Observation
from thinkclock.core.errors import check_range
from thinkclock.core.policy import Policy
from thinkclock.core.records import TurnRecord
from thinkclock.core.reply import Usage
from thinkclock.core.tasks import seed_of
from thinkclock.core.time import Clock, Paused, RecordedWall, TokenClock
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import DeadlineError
from thinkclock.models.protocol import Answer, Model, ModelError, Thinking
from thinkclock.run.play.world_loop import NO_USAGE, Decision, Playthrough
from thinkclock.run.runner import Sampling
from thinkclock.thinking.calls import CallStarted, Transcript
from thinkclock.thinking.loop import Limits, ThinkingLoop
from thinkclock.worlds.protocol import PlannedWorld, World

_MOST = 1000
_PICTURE_LEFT_OUT = "(A picture was shown here.)"
_NO_REPLY = "(no reply)"
"""Some providers refuse a message that is empty."""


@dataclass(frozen=True)
class History:
    """How many earlier turns and pictures are included in each prompt.

    Attributes:
        turns: The most earlier turns, each with its observation, its action and the result.
        pictures: The most pictures of those turns. The latest are kept.
    """

    turns: int = 0
    pictures: int = 0

    def __post_init__(self) -> None:
        check_range("`history`", self.turns, 0, _MOST)
        check_range("`history_pictures`", self.pictures, 0, _MOST)

    def messages(self, past: Playthrough, seen: Observation) -> list[Json]:
        """The remembered turns, and then the present observation."""
        remembered = past.turns[-self.turns :] if self.turns else []
        to_leave_out = sum(len(turn.pictures) for turn in remembered) - self.pictures
        messages = []
        # A result opens the next observation, since many templates want the roles to alternate.
        result = ""
        for turn in remembered:
            left_out = turn.pictures[: max(to_leave_out, 0)]
            to_leave_out -= len(left_out)
            kept = [past.pictures[name] for name in turn.pictures[len(left_out) :]]
            texts = [result, _PICTURE_LEFT_OUT if left_out else "", turn.seen]
            messages.append(_user_message(texts, kept))
            messages.append({"role": "assistant", "content": turn.action.strip() or _NO_REPLY})
            result = _result_of(turn)
        return [*messages, _user_message([result, seen.text], seen.pictures)]


def _result_of(turn: TurnRecord) -> str:
    """What became of an action, in words for the model."""
    when = f"Your reply landed {turn.landed_s - turn.at_s:.1f} s after you looked"
    if turn.result == "unparsed":
        when += ", and was not understood"
    return f"{when}: {turn.action_result}." if turn.action_result else f"{when}."


def _user_message(texts: Sequence[str], pictures: Sequence[bytes]) -> Json:
    text = "\n\n".join(filter(None, texts))
    if not pictures:
        return {"role": "user", "content": text}
    parts = [Picture.of_png(picture).as_part() for picture in pictures]
    if text:
        parts.append({"type": "text", "text": text})
    return {"role": "user", "content": parts}


@dataclass(frozen=True)
class Player:
    """What every kind of agent plays one episode with."""

    model: Model
    world: World
    clock: Clock
    limits: Limits
    sampling: Sampling
    history: History = field(default_factory=History)
    past: Playthrough = field(default_factory=Playthrough)

    def request(self, seen: Observation, at_s: float) -> Request:
        """The request that shows the model an observation, with a seed for this moment."""
        request = world_request(self.world, self.clock, self.history.messages(self.past, seen))
        return self.sampling.applied_to(request, at_s)

    async def decide(self, seen: Observation, at_s: float, budget: Budget) -> Decision:
        """The model's reply to an observation under a fixed budget, as a decision."""
        reply = await self.limits.loop(self.model, self.request(seen, at_s), budget).run()
        return Decision(
            action=reply.answer,
            tokens=reply.usage.output_tokens,
            thinking_tokens=reply.usage.thinking_tokens,
            thinking=reply.thinking,
            budget=budget,
        )


def world_request(world: World, clock: Clock, messages: Sequence[Json]) -> Request:
    """Messages after the world's rules, a sentence on the clock, and the world's examples."""
    rules = f"{world.rules} {_sentence_on(clock)}".strip()
    return Request([{"role": "system", "content": rules}, *world.examples, *messages])


def _sentence_on(clock: Clock) -> str:
    """The sentence of the system prompt that tells the model how the clock charges it."""
    if isinstance(clock, TokenClock):
        rate = f"{clock.tokens_per_s:g}"
        return f"The world moves on by one second for every {rate} tokens you write."
    if isinstance(clock, Paused):
        return "The world waits while you think."
    return "The world runs in real time while you think."


PLAN_ACTIONS = 5
_LIST_MARK = re.compile(r"^\s*(\d+[.)]|[-*])\s+")


class Agent(ABC):
    """Plays one episode."""

    @abstractmethod
    async def decide(self, seen: Observation, at_s: float) -> Decision:
        """What to do about an observation that was made at this time of the world's."""

    @property
    def background_calls(self) -> list[Transcript]:
        """The calls that no decision waited for, whose tokens are spent all the same."""
        return []

    async def aclose(self) -> None:
        """Hang up on any call that is still running."""
        return


class Reactive(Agent):
    """The same budget at every step."""

    def __init__(self, player: Player, budget: Budget) -> None:
        self._player = player
        self._budget = budget

    async def decide(self, seen: Observation, at_s: float) -> Decision:
        return await self._player.decide(seen, at_s, self._budget)


class Governed(Agent):
    """Picks each budget from a policy, by the time left. On a wall clock it uses the governor."""

    def __init__(self, player: Player, policy: Policy) -> None:
        self._player = player
        self._policy = policy
        limits = player.limits
        self._governor = AsyncGovernor(player.model, policy, limits.control, limits=limits)

    async def decide(self, seen: Observation, at_s: float) -> Decision:
        player = self._player
        time_left_s = player.world.time_left_s()
        if time_left_s is None or isinstance(player.clock, Paused):
            time_left_s = math.inf
        if isinstance(player.clock, RecordedWall):
            return await self._decide_in_real_time(seen, at_s, time_left_s)

        speed = self._policy.speed
        if isinstance(player.clock, TokenClock) and speed is not None:
            # Convert the time left to tokens, and those to seconds at the policy's speed.
            time_left_s = speed.seconds_for(time_left_s * player.clock.tokens_per_s)
        step = self._policy.step(time_left_s, player.world.scenario)
        return await player.decide(seen, at_s, step.budget)

    async def _decide_in_real_time(
        self, seen: Observation, at_s: float, time_left_s: float
    ) -> Decision:
        """Decide through the governor. A missed deadline gives an empty action."""
        request = self._player.request(seen, at_s)
        scenario = self._player.world.scenario
        try:
            reply = await self._governor.ask(request, time_left_s, scenario)
        except DeadlineError as error:
            if error.refused:
                return Decision("")
            return Decision("", tokens=None, thinking_tokens=None)  # spent, but never reported
        return Decision(
            action=reply.answer,
            tokens=reply.output_tokens,
            thinking_tokens=reply.thinking_tokens,
            thinking=reply.thinking,
            budget=Budget.parse(reply.budget, "A reply").with_ending(reply.ending),
        )


class Planning(Agent):
    """Thinks once to plan several actions, then plays one a frame without observing again."""

    def __init__(self, player: Player, budget: Budget) -> None:
        self._player = player
        self._budget = budget
        self._planned: deque[str] = deque()

    async def decide(self, seen: Observation, at_s: float) -> Decision:
        if self._planned:
            return Decision(self._planned.popleft())
        text = f"{seen.text}\n\nGive your next actions, up to {PLAN_ACTIONS}, one on each line."
        decision = await self._player.decide(seen.with_text(text), at_s, self._budget)
        lines = [_LIST_MARK.sub("", line) for line in decision.action.splitlines()]
        actions = [line for line in lines if line.strip()][:PLAN_ACTIONS]
        if not actions:
            return decision._replace(action="")
        self._planned.extend(actions[1:])
        return decision._replace(action=actions[0])


class Dual(Agent):
    """Acts quickly at every step, on whatever the planner has written by then.

    The planner holds up no action. It pays in another way: each of its tokens can be read only
    once the clock has charged for it. When a plan has been read to its end, the next begins.

    Args:
        player: What both play with.
        budget: The planner's budget.
        quick_budget: The budget of the calls that act.
    """

    def __init__(self, player: Player, budget: Budget, quick_budget: Budget) -> None:
        self._player = player
        self._budget = budget
        self._quick_budget = quick_budget
        self._plans: list[_Plan] = []
        self._last_whole_plan: _Plan | None = None
        world = player.world
        self._own_prompts = world if isinstance(world, PlannedWorld) else None

    async def decide(self, seen: Observation, at_s: float) -> Decision:
        idle_s = 0.0
        if self._plans:
            plan = self._plans[-1]
            idle_s = await plan.catch_up(at_s)
            if plan.is_whole(at_s):
                self._last_whole_plan = plan
                await self._start_plan(seen, at_s)
        else:
            await self._start_plan(seen, at_s)

        noted = seen.with_text(self._with_notes(seen.text, at_s))
        decision = await self._player.decide(noted, at_s, self._quick_budget)
        return decision._replace(idle_s=idle_s)

    @property
    def background_calls(self) -> list[Transcript]:
        return [transcript for plan in self._plans for transcript in plan.transcripts]

    async def aclose(self) -> None:
        for plan in self._plans:
            await plan.hang_up()

    def _with_notes(self, text: str, at_s: float) -> str:
        """An observation's text, with the readable part of the current plan, or the last one."""
        plan = self._plans[-1]
        if not plan.notes(at_s) and self._last_whole_plan is not None:
            plan = self._last_whole_plan
        notes = plan.notes(at_s)
        if not notes:
            return text
        if self._own_prompts is not None:
            return self._own_prompts.with_notes(text, notes, plan.started_s)
        return f"A planner's notes so far:\n{notes}\n\n{text}"

    async def _start_plan(self, seen: Observation, at_s: float) -> None:
        prompt = f"{seen.text}\n\nPlan the next few steps."
        if self._own_prompts is not None:
            prompt = self._own_prompts.planner_prompt()
        plan = _Plan(self._player, self._budget, seen.with_text(prompt), at_s)
        self._plans.append(plan)
        if not isinstance(self._player.clock, RecordedWall):
            # In virtual time, the real time that the call takes must not matter.
            await plan.finish_now()


class _Note(NamedTuple):
    """A chunk of a plan, and the world's time from which it may be read."""

    readable_s: float
    text: str


class _Plan:
    """One call of the planner, which starts at once and runs in the background."""

    def __init__(self, player: Player, budget: Budget, seen: Observation, started_s: float) -> None:
        self._clock = player.clock
        self.started_s = started_s
        self._now = asyncio.get_running_loop().time
        self._really_started_s = self._now()
        self._notes: list[_Note] = []
        request = player.request(seen, started_s)
        # Derive a new seed, since the quick call at the same moment uses this one.
        request = replace(request, seed=seed_of(request.seed))
        self.transcripts: list[Transcript] = []
        loop = player.limits.loop(player.model, request, budget)
        self._call = asyncio.create_task(self._take_notes(loop))

    def notes(self, at_s: float) -> str:
        """As much of the plan as the clock has charged for by then."""
        return "".join(note.text for note in self._notes if note.readable_s <= at_s)

    def is_whole(self, at_s: float) -> bool:
        """Whether the call has ended and all of it can be read. A failed call raises its error."""
        if not self._call.done():
            return False
        self._call.result()
        return not self._notes or self._notes[-1].readable_s <= at_s

    async def catch_up(self, at_s: float) -> float:
        """Let the call really run for as long as the world has, and return the time that took.

        The world jumps to its next frame without sleeping, so under a wall clock it gets ahead
        of the planner, which would then have less to show than its time has paid for.
        """
        before_s = self._now()
        behind_s = (at_s - self.started_s) - (before_s - self._really_started_s)
        if behind_s > 0 and not self._call.done():
            await asyncio.wait([self._call], timeout=behind_s)
        return self._now() - before_s

    async def finish_now(self) -> None:
        """Wait for the whole call, and charge for any of its tokens that were not streamed."""
        await self._call
        if not isinstance(self._clock, TokenClock):
            return
        for transcript in self.transcripts:
            if transcript.end is None:
                continue  # it was cut, so all its thinking was seen
            if not transcript.counted:
                raise ModelError(NO_USAGE)
            unseen = max(transcript.output_tokens - transcript.streamed_tokens, 0)
            delay_s = self._clock.charge(Usage(output_tokens=unseen))
            self._notes = [_Note(note.readable_s + delay_s, note.text) for note in self._notes]

    async def hang_up(self) -> None:
        """End the call, if it still runs."""
        self._call.cancel()
        await asyncio.gather(self._call, return_exceptions=True)

    async def _take_notes(self, loop: ThinkingLoop) -> None:
        async for event in loop.events(forces=False):
            if isinstance(event, CallStarted):
                self.transcripts.append(event.transcript)
            elif isinstance(event, Thinking | Answer):
                self._take_note(event)

    def _take_note(self, chunk: Thinking | Answer) -> None:
        """Store a chunk of the plan, readable once the clock has charged for it."""
        transcript = self.transcripts[0]
        so_far = Usage(output_tokens=transcript.streamed_tokens, seconds=transcript.latest_s)
        self._notes.append(_Note(self.started_s + self._clock.charge(so_far), chunk.text))
