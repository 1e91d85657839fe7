"""A model as the player of one world: what it remembers, what it is shown, and its decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json, Picture, Request
from thinkclock.core.episodes import Observation
from thinkclock.core.errors import check_range
from thinkclock.core.records import TurnRecord
from thinkclock.core.time import Clock, Paused, TokenClock
from thinkclock.models.protocol import Model
from thinkclock.run.play.world_loop import Decision, Playthrough
from thinkclock.run.runner import Sampling
from thinkclock.thinking.loop import Limits
from thinkclock.worlds.protocol import World

_MOST = 1000
_PICTURE_LEFT_OUT = "(A picture was shown here.)"
_NO_REPLY = "(no reply)"
"""Some providers refuse a message that is empty."""


@dataclass(frozen=True)
class History:
    """How much the model is shown again.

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
    if isinstance(clock, TokenClock):
        rate = f"{clock.tokens_per_s:g}"
        return f"The world moves on by one second for every {rate} tokens you write."
    if isinstance(clock, Paused):
        return "The world waits while you think."
    return "The world runs in real time while you think."
