"""What every world offers, and the check that one does. It knows nothing of clocks or models."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Protocol, runtime_checkable

from thinkclock.core.chat import Json
from thinkclock.core.episodes import Observation
from thinkclock.core.errors import InputError, listed

OPTIONAL_MEMBERS = ("score", "action_result", "own_seeds", "explain_mistake")
"""What a world may lack if it is no subclass of World."""

_SEED = 1
_FRAMES = 12
"""How much of an episode each trial play covers."""
_OFF_BOUNDARY = 0.375
"""An offset into a frame, away from where timers usually expire, and exact as a float."""
_METHODS_WITHOUT_DEFAULT = ("reset", "observe", "advance", "act")


class WorldError(RuntimeError):
    """A world has failed, as when its browser crashes. That costs one episode."""


class World(Protocol):
    """A world that goes on while the model thinks.

    To make one, subclass it and write `reset`, `observe`, `advance` and `act`. Everything else has
    a default. `check_world` tests the rules that are stated here.

    An episode starts with `reset`. Then, at the start of each frame:

    1. `observe` gives what the model sees. If that is None, the frame just passes.
    2. The model replies, and `advance` lets as much time pass as the clock charged for that.
    3. `act` applies the reply to the world as it has become, unless the episode ended meanwhile.
    4. `advance` takes the world to the start of the next frame.

    The episode ends when the world sets `passed`, or fails by timing out at `horizon_s`. All chance
    must come from the seed, and all time from `advance`, never from the computer's clock. One
    world is used for many episodes, one after another.

    Attributes:
        rules: What the model is told once: the goal, and how to write an action.
        examples: Worked turns, as chat messages, that come before each observation.
        scenario: The name of the group under which its episodes are scored.
        frame_s: The seconds from one chance to decide to the next. Above 0.
        horizon_s: The seconds after which an open episode times out. Finite, and at least a frame.
        passed: None while the episode is open; then True if it was won, and False if it was lost.
            The world sets it, in `advance` or `act`, and it then stays as it is until `reset`.
        score: A number for how well the episode has gone, if the world keeps one. Higher is
            better. Its value at the end is stored.
        action_result: A few words on what came of the last `act`, for the model's history.
        own_seeds: If the world has a fixed set of instances, their seeds. They are played in
            order, in place of seeds that are drawn.
    """

    rules: str = ""
    examples: Sequence[Json] = ()
    scenario: str = "custom"
    frame_s: float = 1.0
    horizon_s: float = 300.0
    passed: bool | None = None
    score: float | None = None
    action_result: str | None = None
    own_seeds: Sequence[int] = ()

    def reset(self, seed: int) -> None:
        """Start an episode at time 0, and set `passed` to None.

        Args:
            seed: The source of all the episode's chance. The same seed, with the same actions at
                the same times, gives the same episode.
        """
        ...

    def observe(self) -> str | Observation | None:
        """Show the world to the model. Looking twice must show the same thing twice.

        Returns:
            Text; an Observation, which may hold pictures; or None if there is nothing to decide
            in this frame.
        """
        ...

    def advance(self, seconds: float) -> None:
        """Let time pass. Two short advances must do what one long one does.

        Args:
            seconds: How much time: 0 or more, and not always a whole number of frames.
        """
        ...

    def act(self, action: str) -> bool:
        """Apply a reply to the world as it is, which may no longer be as the model saw it.

        Args:
            action: The model's answer, without its thinking. It may be any text, or empty.

        Returns:
            Whether the reply named an action. If it did not, nothing may change.
        """
        ...

    def glance(self) -> str | None:
        """Describe the world for the record, just as a reply lands. The model is not shown this.

        Returns:
            By default, the text that `observe` gives. Write your own if that has any side effect.
        """
        seen = self.observe()
        return seen.text if isinstance(seen, Observation) else seen

    def time_left_s(self) -> float | None:
        """Say how long the present decision may take, for a policy and for a loss's cause.

        Returns:
            The seconds until a reply is too late, or None if the world does not say.
        """
        return None

    def explain_mistake(self) -> str | None:
        """Judge the decision that has just landed, for the record. The model is not shown this.

        Returns:
            If it threw away the win, or a part of it, why, and what would have been right. By
            default None, and a report then shows a lost episode's last decision.
        """
        return None

    def close(self) -> None:
        """Release what the world holds, such as a browser. No episode follows."""
        return


@runtime_checkable
class PlannedWorld(Protocol):
    """A world with prompts of its own for the planning agent and the dual agent."""

    def take_plans(self) -> None:
        """From now on, ask for plans, and follow the latest while the model makes the next."""
        ...

    def planner_prompt(self) -> str:
        """What the dual agent's planner is asked at this moment."""
        ...

    def with_notes(self, seen: str, notes: str, planned_s: float) -> str:
        """An observation's text, with the notes of a planner that began at that time."""
        ...


def score_of(world: World) -> float | None:
    """A world's score, if it is a number. A world may use the name for something else."""
    score = getattr(world, "score", None)
    if isinstance(score, Real) and math.isfinite(score):
        return float(score)
    return None


def action_result_of(world: World) -> str | None:
    """A world's words on the last action, if it has any."""
    result = getattr(world, "action_result", None)
    return result if isinstance(result, str) else None


def mistake_of(world: World) -> str | None:
    """A world's words on why the last decision counts toward a loss, if it has any."""
    return world.explain_mistake() if hasattr(world, "explain_mistake") else None


def last_of(words: Iterable[str], reply: str) -> str | None:
    """The last of these lower-case words that a reply uses, or None if it uses none.

    A model often weighs several actions before it names its choice, so the last one counts.

    >>> last_of(["go", "wait"], "I could go, but... Wait.")
    'wait'
    """
    known = set(words)
    for word in reversed(re.findall(r"\w+", reply.lower())):
        if word in known:
            return str(word)
    return None


def check_world(world: World, actions: Sequence[str] = ()) -> None:
    """Check that a world keeps the rules of `World`, by playing a few short episodes of it.

    It calls no model, so it suits a unit test. `play` runs it on a user's own world before it
    spends a token, unless `check` is off.

    Args:
        world: The world to check. It is left in mid-episode, and is not closed.
        actions: Some replies that the world understands, to be made in turn. Without any, only
            its response to time and to an empty reply is checked.

    Raises:
        InputError: The world breaks a rule. The message names the first.

    >>> from thinkclock.worlds.crossing import Crossing
    >>> check_world(Crossing(), ["wait", "go"])
    """
    if isinstance(world, type):
        raise InputError(f"The world is the class {world.__name__}; give an instance of it.")
    if not isinstance(actions, Collection) or not all(isinstance(each, str) for each in actions):
        raise InputError('The actions have to be a list of texts, such as ["wait", "go"].')
    _check_members(world)
    try:
        _check_repeats(world, actions, offset=0)
    except InputError:
        # A timer that expires just on a frame's boundary falls on either side of it by rounding.
        # That is no fault, so the world gets a second try, in which it is seen between boundaries.
        _check_repeats(world, actions, offset=_OFF_BOUNDARY)


def _check_repeats(world: World, actions: Sequence[str], offset: float) -> None:
    """Check that equivalent plays give identical episodes, observed `offset` into each frame."""
    play = partial(_play, world, offset)
    idle = play()
    _require(world, play() == idle, "the same seed must give the same episode")
    _require(world, play(looks=2) == idle, "observe() must not change what is seen")
    _require(world, play(advances=4) == idle, "four short advances must do what one long one does")
    _require(world, play(replies=[""]) == idle, "an empty reply must change nothing")

    active = play(replies=actions)
    _require(world, play(replies=actions) == active, "the same actions must give the same episode")


def _check_members(world: World) -> None:
    """Check that a world has all of the protocol, with times that let an episode end."""
    members = [name for name in vars(World) if not name.startswith("_")]
    lacking = [
        name for name in members if name not in OPTIONAL_MEMBERS and not hasattr(world, name)
    ]
    _require(
        world,
        not lacking,
        f"it lacks {listed(lacking)}; subclass thinkclock.World for the defaults",
    )

    unwritten = [
        name
        for name in _METHODS_WITHOUT_DEFAULT
        if getattr(type(world), name, None) is getattr(World, name)
    ]
    _require(world, not unwritten, f"write its {listed(unwritten)}")

    times_fit = 0 < world.frame_s <= world.horizon_s < math.inf
    _require(world, times_fit, "0 < frame_s <= horizon_s must hold")


def _play(
    world: World, offset: float, *, replies: Sequence[str] = (), looks: int = 1, advances: int = 1
) -> list[object]:
    """Play the first frames of an episode, checking each call on the way.

    Args:
        world: The world.
        offset: The share of a frame that passes before the first look.
        replies: The replies to make, in turn. With none, the world is left to itself.
        looks: How often to observe in each frame.
        advances: In how many equal steps each frame passes.

    Returns:
        What was seen in each frame, and then the outcome if the episode ended.
    """
    own_seeds = getattr(world, "own_seeds", ())
    world.reset(own_seeds[0] if own_seeds else _SEED)
    _require(world, world.passed is None, "reset() must set passed to None")
    if offset:
        world.advance(offset * world.frame_s)
    history: list[object] = []
    for frame in range(_FRAMES):
        for _ in range(looks):
            seen = world.observe()
        is_observation = isinstance(seen, str | Observation | None)
        _require(world, is_observation, "observe() must return text, an Observation or None")
        history.append(seen)

        if replies and seen is not None:
            understood = world.act(replies[frame % len(replies)])
            _require(world, isinstance(understood, bool), "act() must return whether it understood")
        if world.passed is None:
            for _ in range(advances):
                world.advance(world.frame_s / advances)

        outcome = world.passed
        if outcome is not None:
            world.advance(world.frame_s * _FRAMES)
            _require(world, world.passed == outcome, "passed must not change once it is set")
            return [*history, outcome]
    return history


def _require(world: World, holds: bool, rule: str) -> None:
    if not holds:
        raise InputError(f"{type(world).__name__} is not a sound world: {rule}.")
