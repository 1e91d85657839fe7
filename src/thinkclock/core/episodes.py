"""What a model sees of a world, and why an episode was lost."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.records import EpisodeRecord, TurnRecord

OBSERVE = ("text", "screenshot", "both")
"""The ways in which a world that can draw itself may be shown."""
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_NAME_DIGITS = 32

LATE = "late"
WRONG = "wrong"
UNPARSED = "unparsed"
OUT_OF_TIME = "out-of-time"
ERROR = "error"

CAUSE_PHRASES = {
    WRONG: "acted wrongly",
    LATE: "acted too late",
    UNPARSED: "unparsed reply",
    OUT_OF_TIME: "ran out of time",
    ERROR: "error",
}
"""Each cause as JSON and flags give it, and as a reader is told it."""


@dataclass(frozen=True, slots=True)
class Observation:
    """Text with pictures, which `World.observe` may return in place of text alone.

    Attributes:
        text: What the model reads. It may be empty.
        pictures: What it sees, each as the bytes of a PNG file.
    """

    text: str = ""
    pictures: Sequence[bytes] = ()

    def __post_init__(self) -> None:
        for picture in self.pictures:
            if not (isinstance(picture, bytes) and picture.startswith(_PNG_SIGNATURE)):
                raise InputError("An Observation's pictures are a list of PNG files, as bytes.")

    def with_text(self, text: str) -> "Observation":
        """The same pictures beside another text."""
        return Observation(text, self.pictures)


def as_observation(seen: str | Observation) -> Observation:
    """A world's observation as an `Observation`, wrapping it if it is plain text."""
    return Observation(seen) if isinstance(seen, str) else seen


def picture_name(png: bytes) -> str:
    """A file name from the picture's hash, so that duplicates are stored once."""
    return f"{hashlib.sha256(png).hexdigest()[:_NAME_DIGITS]}.png"


def check_observe(observe: object) -> None:
    """Refuse a way of showing a world that is none of OBSERVE."""
    if observe not in OBSERVE:
        raise InputError(f"`observe` is {quoted(observe)}; use {listed(OBSERVE)}.")


def cause_of(
    outcome: str,
    turns: Sequence[TurnRecord],
    *,
    frame_s: float,
    timer_expired: bool,
    was_too_slow: bool | None,
) -> str | None:
    """Why an episode was lost, as a key of CAUSE_PHRASES; None if it passed.

    Args:
        outcome: `pass`, `fail`, `timeout` or `error`.
        turns: The episode's decisions.
        frame_s: The length of its world's frames.
        timer_expired: Whether it ended as the world's own time limit passed.
        was_too_slow: Whether the world itself blames slowness; None if it does not say.
    """
    if outcome == "pass":
        return None
    if outcome == "error":
        return ERROR
    if not turns:
        return OUT_OF_TIME
    results = {turn.result for turn in turns}
    if "acted" not in results:
        # With replies that name no action, no speed would have helped.
        return UNPARSED if "unparsed" in results else LATE

    decision = turns[decisive_turn(turns)]
    if decision.mistake is not None and decision.result == "acted" and was_too_slow is None:
        return LATE if decision.late else WRONG  # however the lost game then ended
    has_run_out = timer_expired or outcome == "timeout"
    if was_too_slow is None:
        was_too_slow = bool(decision.late) or turns[-1].result == "dropped"
        if has_run_out:
            # Even a fast reply may be in flight when time runs out. So blame latency only if the
            # last decision was late and took over a frame, or if most turns took over a frame.
            slow_turns = [turn for turn in turns if turn.landed_s - turn.at_s > frame_s]
            was_last_slow = was_too_slow and decision in slow_turns
            was_too_slow = was_last_slow or 2 * len(slow_turns) > len(turns)
    if was_too_slow:
        return LATE
    if decision.result == "unparsed":
        return UNPARSED
    return OUT_OF_TIME if has_run_out else WRONG


def cause_phrase(episode: EpisodeRecord) -> str:
    """How an episode went, in a few words. One that an older release stored has no cause."""
    if episode.cause is not None:
        return CAUSE_PHRASES[episode.cause]
    if episode.error is not None:
        return CAUSE_PHRASES[ERROR]
    return "passed" if episode.correct else "lost, with no cause on record"


def decisive_turn(turns: Sequence[TurnRecord], *, was_lost: bool = True) -> int:
    """The index of a lost episode's first mistake, or else of the model's last decision.

    Any turns after that last decision follow its plan.
    """
    mistakes = [index for index, turn in enumerate(turns) if turn.mistake is not None]
    if was_lost and mistakes:
        return mistakes[0]
    for index in reversed(range(len(turns))):
        if turns[index].budget is not None:
            return index
    return len(turns) - 1
