"""The loop of an episode: the world goes on for as long as the clock charges the model."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from thinkclock.core.budgets import Budget
from thinkclock.core.episodes import Observation, as_observation, picture_name
from thinkclock.core.records import TurnRecord
from thinkclock.core.reply import Usage
from thinkclock.core.time import TOLERANCE_S, Clock
from thinkclock.models.protocol import ModelError
from thinkclock.worlds.desk import GradedWorld
from thinkclock.worlds.protocol import World, action_result_of, mistake_of

NO_USAGE = "The server reported no token usage, which a token clock needs."


@dataclass
class Playthrough:
    """The facts of an episode, kept apart from its loop so that they outlast an error.

    Attributes:
        turns: Its decisions.
        pictures: Each picture that was shown, by its name.
        ended_by_action: Whether an action settled it, and not the passing of time.
    """

    turns: list[TurnRecord] = field(default_factory=list)
    pictures: dict[str, bytes] = field(default_factory=dict)
    ended_by_action: bool = False

    def keep_pictures(self, seen: Observation) -> tuple[str, ...]:
        """Hold on to an observation's pictures, and return their names."""
        names = []
        for picture in seen.pictures:
            names.append(picture_name(picture))
            self.pictures[names[-1]] = picture
        return tuple(names)


class Decision(NamedTuple):
    """What an agent does about what it has seen. One that took no call costs no tokens.

    Attributes:
        action: The text for the world to act on.
        tokens: The output, thinking included, of every call that the decision waited for.
        thinking_tokens: The thinking among those.
        thinking: Its text.
        budget: The budget that it had.
        idle_s: Real time that it spent waiting for the world's time to pass, which is not charged.
    """

    action: str
    tokens: int | None = 0
    thinking_tokens: int | None = 0
    thinking: str = ""
    budget: Budget | None = None
    idle_s: float = 0.0


Decide: TypeAlias = Callable[[Observation, float], Awaitable[Decision]]
"""From what is seen, and the world's time, to a decision."""


async def play_episode(
    world: World,
    decide: Decide,
    clock: Clock,
    past: Playthrough,
    now: Callable[[], float] = time.perf_counter,
) -> str:
    """Play a world that has been reset, and return `pass`, `fail` or `timeout`.

    Args:
        world: The world.
        decide: The agent.
        clock: What says how much of the world's time each decision costs.
        past: What each turn is added to.
        now: The real time, for a wall clock to charge.
    """
    # Asked once, since checking against a protocol takes longer than a whole step of CartPole.
    graded_world = world if isinstance(world, GradedWorld) else None
    frame = 0
    while world.passed is None and frame * world.frame_s < world.horizon_s - TOLERANCE_S:
        at_s = frame * world.frame_s
        world_s = at_s
        free_s = at_s
        started_s = now()
        shown = world.observe()
        if shown is not None:
            seen = as_observation(shown)
            time_left_s = world.time_left_s()
            decision = await decide(seen, at_s)
            arrives_s = at_s + _charge_s(clock, decision, now() - started_s)
            world_s = min(arrives_s, world.horizon_s)
            world.advance(world_s - at_s)
            turn = _turn(at_s, seen, decision, arrives_s)
            if seen.pictures:
                turn.pictures = past.keep_pictures(seen)
            turn.found = world.glance()
            turn.late = _is_late(turn, time_left_s, world.frame_s)
            _land(world, clock, turn, now)
            if graded_world is not None:
                await graded_world.grade()  # no clock charges for it: it is not the model's doing
            turn.mistake = mistake_of(world)
            past.turns.append(turn)
            past.ended_by_action = turn.result == "acted" and world.passed is not None
            free_s = turn.landed_s

        # The agent looks again at the first whole frame at which it is free.
        frame = max(frame + 1, math.ceil(free_s / world.frame_s - TOLERANCE_S))
        if world.passed is None:
            world.advance(min(frame * world.frame_s, world.horizon_s) - world_s)

    if world.passed is None:
        return "timeout"
    return "pass" if world.passed else "fail"


def _charge_s(clock: Clock, decision: Decision, seconds: float) -> float:
    """The world time that a decision costs under a clock, given the real seconds it took."""
    if decision.tokens is None and clock.needs == "tokens":
        raise ModelError(NO_USAGE)
    return clock.charge(Usage(output_tokens=decision.tokens, seconds=seconds - decision.idle_s))


def _turn(at_s: float, seen: Observation, decision: Decision, arrives_s: float) -> TurnRecord:
    """The record of a decision whose action has not been applied."""
    return TurnRecord(
        at_s=at_s,
        seen=seen.text,
        landed_s=arrives_s,
        found=None,
        result="dropped",
        action=decision.action,
        tokens=decision.tokens,
        thinking_tokens=decision.thinking_tokens,
        thinking=decision.thinking,
        budget=None if decision.budget is None else decision.budget.value,
    )


def _is_late(turn: TurnRecord, time_left_s: float | None, frame_s: float) -> bool:
    """Whether a decision took longer than the world allowed.

    If the world does not say how long that is, a decision is late when it has missed a frame, and
    the world may no longer be as it was seen.
    """
    took_s = turn.landed_s - turn.at_s
    if time_left_s is not None:
        # With no time left from the start, no speed would have helped.
        return 0 < time_left_s < took_s - TOLERANCE_S
    may_have_changed = bool(turn.pictures) or turn.found != turn.seen
    return took_s >= frame_s and may_have_changed


def _land(world: World, clock: Clock, turn: TurnRecord, now: Callable[[], float]) -> None:
    """Apply a turn's action, unless the episode has ended meanwhile, and complete its record."""
    if world.passed is not None or turn.landed_s >= world.horizon_s - TOLERANCE_S:
        turn.late = True
        return
    started_s = now()
    turn.result = "acted" if world.act(turn.action) else "unparsed"
    turn.action_result = action_result_of(world)
    # Acting takes real time, such as a click in a browser, and a wall clock charges for it.
    turn.landed_s += clock.charge(Usage(output_tokens=0, seconds=now() - started_s))
