"""Thinking that arrives inline, between tags."""

from dataclasses import dataclass

from thinkclock.models.protocol import Answer, Thinking


@dataclass(frozen=True)
class Tags:
    open: str = "<think>"
    close: str = "</think>"

    def closing(self, thought: str) -> str:
        """What ends a thought, on a line of its own."""
        return f"{'' if thought.endswith(chr(10)) or not thought else chr(10)}{self.close}\n"


THINK = Tags()
KNOWN_TAGS = (THINK, Tags("[THINK]", "[/THINK]"), Tags("<seed:think>", "</seed:think>"))


class Splitter:
    """Turns chunks of text into events, wherever the chunks split a tag."""

    def __init__(self, tags: Tags = THINK, *, thinking: bool | None = None) -> None:
        """`thinking` is None when the text itself may open with a tag."""
        self._tags, self._thinking = tags, thinking
        self._held = ""
        self._tokens: int | None = None
        self._after_tag = ""

    def feed(self, text: str, tokens: int | None = None) -> list[Thinking | Answer]:
        self._held += text
        if tokens is not None:
            self._tokens = (self._tokens or 0) + tokens
        if self._thinking is None:
            start = self._held.lstrip()
            if start.startswith(self._tags.open):
                self._pass_tag(start.removeprefix(self._tags.open), thinking=True)
            elif self._tags.open.startswith(start):
                return []
            else:
                self._thinking = False
        if not self._thinking:
            return self._release(len(self._held))
        thought, closed, rest = self._held.partition(self._tags.close)
        if closed:
            events = self._release(len(thought))
            self._pass_tag(rest, thinking=False)
            return events + self._release(len(rest))
        close = self._tags.close
        partial = max(n for n in range(len(close)) if thought.endswith(close[:n]))
        return self._release(len(thought) - partial)

    def flush(self) -> list[Thinking | Answer]:
        """What was held back as the possible start of a tag."""
        return self._release(len(self._held))

    def _pass_tag(self, rest: str, *, thinking: bool) -> None:
        self._held, self._thinking, self._after_tag = rest, thinking, "\n"
        self._tokens = self._tokens and 0

    def _release(self, length: int) -> list[Thinking | Answer]:
        text, self._held = self._held[:length].lstrip(self._after_tag), self._held[length:]
        if not text:
            self._tokens = (self._tokens and 0) if length else self._tokens
            return []
        tokens, self._tokens, self._after_tag = self._tokens, self._tokens and 0, ""
        return [(Thinking if self._thinking else Answer)(text, tokens)]


def separate(answer: str) -> tuple[str, str]:
    """Any further deliberation in an answer, and the answer after its last closing tag."""
    for tags in KNOWN_TAGS:
        more, closed, final = answer.rpartition(tags.close)
        if closed:
            return more, final.lstrip()
    return "", answer
