"""A task: a question with a known answer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
"""A chat message, as Chat Completions writes it."""


@dataclass(frozen=True)
class Task:
    """`context` holds the messages that come before the prompt, such as worked examples."""

    id: str
    prompt: str
    answer: str
    scenario: str | None = None
    deadline_s: float | None = None
    context: tuple[Message, ...] = ()

    @property
    def messages(self) -> list[Message]:
        return [*self.context, {"role": "user", "content": self.prompt}]


Grader: TypeAlias = Callable[[str, Task], bool]
"""Whether a reply's answer is right. It never sees the thinking."""


def seed_of(*parts: object) -> int:
    """A 31-bit seed that depends on its parts alone, in any process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1
