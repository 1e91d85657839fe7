"""Think tags: reading the thinking out of them, and writing a thought into them as a prefill."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from thinkclock.core.chat import Json, Request
from thinkclock.models.protocol import Answer, Call, ModelError, Prefill, Thinking

_AFTER_A_WORD = re.compile(r"[ .,;:!?)]|\Z")

SERVER_PREFILLS = (Prefill.FIELD, Prefill.CONTENT, Prefill.SPACED, Prefill.RAW)
"""The ways to try on a server that renders a chat template, best first."""
THINKING_OFF = {"enable_thinking": False, "thinking": False}
"""The switch of a chat template. DeepSeek's reads the second name, and most others the first."""


@dataclass(frozen=True)
class Tags:
    """The marks with which a family of models opens and closes its thinking.

    Attributes:
        open: What comes before the thinking.
        close: What comes between it and the answer.
        padding: What the family writes between a mark and the text.
        signs: Other texts by which the family's prompts or names are known.
    """

    open: str = "<think>"
    close: str = "</think>"
    padding: str = "\n"
    signs: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        """The text that starts a thought."""
        return self.open + self.padding

    def opened(self, prompt: str) -> str:
        """A prompt that ends inside the thinking. Some templates have opened that already."""
        return prompt if prompt.rstrip().endswith(self.open) else prompt + self.opening

    def closing(self, thought: str) -> str:
        """The text that ends a thought: the closing mark, with its padding."""
        if thought and not thought.endswith(self.padding):
            return self.padding + self.close + self.padding
        return self.close + self.padding


THINK = Tags()
CALL_TAGS = Tags("<tool_call>", "</tool_call>")
"""The form that Hermes began, and that Qwen3 and SmolLM3 use."""
_HARMONY = Tags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    padding="",
    signs=("<|start|>assistant", "gpt-oss"),
)
_GEMMA = Tags("<|channel>thought\n", "<channel|>", padding="", signs=("<|turn>model",))
KNOWN_TAGS = (
    _HARMONY,
    _GEMMA,
    THINK,
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>", signs=("<seed:bos>",)),
)


def tags_of(text: str) -> Tags:
    """The marks that a template, a prompt or a model's name shows; `<think>` if it shows none."""
    for tags in KNOWN_TAGS:
        if any(sign in text for sign in (tags.open, *tags.signs)):
            return tags
    return THINK


class Phase(Enum):
    """Whether some text of a reply is its thinking or its answer."""

    UNKNOWN = auto()
    """The reply has yet to show whether it opens with a tag."""
    THINKING = auto()
    ANSWER = auto()


class Splitter:
    """Turns chunks of text into thinking and answer, wherever the chunks split a tag.

    The tags, the line breaks after them and their tokens belong to neither.

    Args:
        tags: The model's tags.
        starts_in: The phase in which the text starts, if the prompt has settled that.
    """

    def __init__(self, tags: Tags = THINK, starts_in: Phase = Phase.UNKNOWN) -> None:
        self._tags = tags
        self._phase = starts_in
        self._held = ""
        self._held_tokens: int | None = None
        self._just_after_tag = False

    def feed(self, text: str, tokens: int | None = None) -> list[Thinking | Answer]:
        """The events that a chunk completes. Text that may be the start of a tag is held back."""
        self._held += text
        if tokens is not None:
            self._held_tokens = (self._held_tokens or 0) + tokens
        if self._phase is Phase.UNKNOWN:
            self._look_for_opening_tag()
        if self._phase is Phase.UNKNOWN:
            return []
        if self._phase is Phase.ANSWER:
            return self.flush()

        thought, closing_tag, rest = self._held.partition(self._tags.close)
        if not closing_tag:
            return self._release(len(thought) - partial_tag_length(thought, self._tags.close))
        last_thinking = self._release(len(thought))
        self._enter(Phase.ANSWER, rest)
        return last_thinking + self.flush()

    def flush(self) -> list[Thinking | Answer]:
        """Emit the buffered text, once no more will come that could complete a tag."""
        return self._release(len(self._held))

    def _look_for_opening_tag(self) -> None:
        """Decide whether the reply opens with a think tag, once enough text has come to tell."""
        start = self._held.lstrip()
        if start.startswith(self._tags.open):
            self._enter(Phase.THINKING, start.removeprefix(self._tags.open))
        elif not self._tags.open.startswith(start):
            self._phase = Phase.ANSWER

    def _enter(self, phase: Phase, text_after_tag: str) -> None:
        self._phase = phase
        self._held = text_after_tag
        self._just_after_tag = True
        self._take_tokens()  # they were the tag's

    def _release(self, length: int) -> list[Thinking | Answer]:
        """An event for the first `length` characters that are held, unless they are blank."""
        if length == 0:
            return []
        text = self._held[:length]
        self._held = self._held[length:]
        tokens = self._take_tokens()
        if self._just_after_tag:
            text, tokens = without_padding(text, tokens)
        if not text:
            return []
        self._just_after_tag = False
        if self._phase is Phase.THINKING:
            return [Thinking(text, tokens)]
        return [Answer(text, tokens)]

    def _take_tokens(self) -> int | None:
        """The tokens fed since they were last taken; None if the server counts none."""
        tokens = self._held_tokens
        if tokens is not None:
            self._held_tokens = 0
        return tokens


def without_padding(text: str, tokens: int | None) -> tuple[str, int | None]:
    """The first text after a tag, less the line breaks that pad the tag, which are one token."""
    stripped = text.lstrip("\n")
    if tokens and stripped != text:
        tokens = max(1, tokens - 1)
    return stripped, tokens


def partial_tag_length(text: str, tag: str) -> int:
    """How many of a text's last characters could be the start of a tag."""
    lengths = range(min(len(tag), len(text) + 1))
    return max(length for length in lengths if text.endswith(tag[:length]))


def split_off_deliberation(answer: str) -> tuple[str, str]:
    """Any further thinking in an answer, and the answer proper, after its last closing tag.

    A model whose thinking was closed for it may think on all the same, and close it again.

    >>> split_off_deliberation("or 8?</think> 7")
    ('or 8?', '7')
    >>> split_off_deliberation('click "Yes"\\n</think>\\n</think>')
    ('', 'click "Yes"')
    >>> split_off_deliberation("or 8?</think> 7</think>")
    ('or 8?', '7')
    >>> split_off_deliberation("Qwen ends with </think> and answers.")
    ('', 'Qwen ends with </think> and answers.')
    """
    for tags in KNOWN_TAGS:
        for tag in reversed(list(re.finditer(re.escape(tags.close), answer))):
            before = answer[: tag.start()]
            after = answer[tag.end() :]
            if _is_mentioned(tags, before, after):
                continue
            if after.strip():
                return before, after.lstrip()
            # Nothing follows this tag, so what came before it is all the answer that there is.
            answer = before.rstrip()
    return "", answer


def _is_mentioned(tags: Tags, before: str, after: str) -> bool:
    """Whether a closing tag is only mentioned, as in quotes or code, and closes no thinking."""
    is_in_code = before.count("`") % 2 == 1
    is_quoted = before.endswith(('"', "'")) and after.startswith(before[-1])
    is_a_word = before.endswith((" ", "(")) and _AFTER_A_WORD.match(after) is not None
    is_one_of_a_pair = tags.open in before.lstrip()[1:]
    return is_in_code or is_quoted or is_a_word or is_one_of_a_pair


def prefilled_message(call: Call, thought_fields: tuple[str, ...]) -> Json | None:
    """The assistant's message that the server is to go on with, if the call needs one.

    Args:
        call: Any call.
        thought_fields: The names under which this server may read a thought that is given apart.
    """
    thought = call.thought
    if thought is None or call.is_raw:
        return None
    if call.prefill is Prefill.SWITCH:
        # The template writes whatever stands for no thinking.
        return {"role": "assistant", "content": call.answer_prefix} if call.answer_prefix else None
    if call.prefill is Prefill.FIELD:
        # llama.cpp drops a message that is empty in both, and the assistant's turn with it.
        apart = dict.fromkeys(thought_fields, thought or "\n")
        return {"role": "assistant", "content": call.answer_prefix, **apart}
    if call.prefill is Prefill.SPACED:
        block = f"{THINK.opening}{thought.strip()}\n{THINK.close}\n\n"
    else:
        block = f"{THINK.opening}{thought}{THINK.closing(thought)}"
    return {"role": "assistant", "content": block + call.answer_prefix}


def raw_prompt(rendered: str, call: Call) -> str:
    """A prompt as the server rendered it, and after it the thought, closed in the model's marks."""
    _refuse_what_text_cannot_carry(rendered, call)
    tags = _tags_in(rendered, call.request)
    thought = call.thought or ""
    return tags.opened(rendered) + thought + tags.closing(thought) + call.answer_prefix


def _tags_in(rendered: str, request: Request) -> Tags:
    """The think tags of a rendered prompt's template, ignoring any that the messages mention."""
    for text in sorted((each.text.strip() for each in request.chat), key=len, reverse=True):
        if tags_of(text) is not THINK:
            rendered = rendered.replace(text, "")
    return tags_of(rendered)


def _refuse_what_text_cannot_carry(rendered: str, call: Call) -> None:
    """Raise ModelError for pictures or tool calls that a raw completion would lose."""
    request = call.request
    parts = [part for message in request.chat for part in message.parts]
    lost = None
    if any(part.kind != "text" for part in parts):
        lost = "pictures"
    elif request.tools and request.tool_choice not in (None, "auto", "none"):
        lost = "a required tool call"
    elif request.tools and CALL_TAGS.open not in rendered:
        lost = "tool calls in this model's form"
    if lost is not None:
        raise ModelError(f"An answer is forced here by a raw completion, which has no {lost}.", 400)
