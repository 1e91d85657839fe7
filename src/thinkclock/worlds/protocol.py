"""What every world offers. A world knows nothing of clocks or models."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

from thinkclock.core.tasks import Message


class World(Protocol):
    """A world that goes on while the model thinks.

    Subclass it, and write `reset`, `observe`, `advance` and `act`. All chance must come from the
    seed. `check_world` tests these rules.
    """

    rules: str = ""
    """What the model is told once: the goal, and how to write an action."""
    examples: Sequence[Message] = ()
    """Worked turns that come before each observation."""
    scenario: str = "custom"
    """The class under which its episodes are scored."""
    frame_s: float = 1.0
    horizon_s: float = 300.0
    passed: bool | None = None
    """None while the episode is open. Once set, it stays until `reset`."""

    def reset(self, seed: int) -> None:
        """Start the episode of this seed, at time 0."""
        ...

    def observe(self) -> str | None:
        """What the model sees; None if there is nothing to decide in this frame."""
        ...

    def advance(self, seconds: float) -> None:
        """Let time pass. Two short advances do what one long one does."""
        ...

    def act(self, action: str) -> bool:
        """Apply a reply to the world as it is now. If it names no action, return False."""
        ...

    def glance(self) -> str | None:
        """The world for the record, which the model is not shown."""
        return self.observe()

    def time_left_s(self) -> float | None:
        """How long the present decision may take, for an agent that follows a policy."""
        return None

    def close(self) -> None:
        """Release what it holds."""
        return


def last_of(words: Iterable[str], reply: str) -> str | None:
    """The last of these words that a reply uses.

    >>> last_of(["go", "wait"], "I could go, but... Wait.")
    'wait'
    """
    known = set(words)
    return next((w for w in reversed(re.findall(r"\w+", reply.lower())) if w in known), None)
