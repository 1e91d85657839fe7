"""What every model offers: one call in, and a stream of thinking and answer out."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Protocol, TypeAlias

from thinkclock.core.budgets import Budget
from thinkclock.core.requests import Json, Request
from thinkclock.core.usage import End, PromptCounts

TIMEOUT_S = 600
"""How long a server may stay silent before its call fails."""


class Control(StrEnum):
    """A way to hold a model to a budget."""

    CUT = "cut"
    """Stop reading its thinking, then force an answer from the thinking so far."""
    BUDGET = "budget"
    """Send the number of thinking tokens."""
    EFFORT = "effort"
    """Send a label."""


class Prefill(StrEnum):
    """A way to hand a server the thought from which an answer is forced."""

    FIELD = "field"
    """In the reasoning field of an assistant's message, which the server continues."""
    CONTENT = "content"
    """In that message's content, between think tags."""
    SPACED = "spaced"
    """The same, spaced as Qwen3's template rewrites it, since vLLM refuses any change."""
    RAW = "raw"
    """After the prompt as the server renders it, in a raw completion."""
    SWITCH = "switch"
    """Not at all: it is empty, and the model's own switch turns the thinking off."""


@dataclass(frozen=True)
class Call:
    """One call to a model: a caller's request, and how the model is to think about it.

    Attributes:
        request: What the caller sent.
        budget: A budget for the server itself to enforce.
        thought: If set, the model does not think: it is given this thinking, closed, and goes
            on to the answer. This is how an answer is forced.
        answer_prefix: The words with which a forced answer starts. The stream leaves them out.
        prefill: How the thought is handed over, where the model has several ways.
        is_brief: Whether its reader will hang up once the answer closes. Each Answer then has
            `so_far`, with the tokens' probabilities.
        stoppable: Whether `Model.stop_thinking` may follow.
        default_thinking: Whether to say nothing of thinking, which suits a model that has none.
    """

    request: Request
    budget: Budget = field(default_factory=Budget)
    thought: str | None = None
    answer_prefix: str = ""
    stoppable: bool = False
    default_thinking: bool = False
    prefill: Prefill = Prefill.CONTENT
    is_brief: bool = False

    @property
    def may_think(self) -> bool:
        """Whether the model may think in it, and is not just handed a thought to answer from."""
        return self.thought is None

    @property
    def is_raw(self) -> bool:
        """Whether it is a raw completion, and not a chat."""
        return self.thought is not None and self.prefill is Prefill.RAW


@dataclass(frozen=True, slots=True)
class Thinking:
    """A chunk of thinking.

    Attributes:
        text: The new text.
        tokens: Its tokens, where the server counts each chunk.
        handle: What `Model.stop_thinking` needs, where the server can end this thinking.
        prompt: In a call's first chunk, what the server has said of the prompt, if anything.
    """

    text: str
    tokens: int | None = None
    handle: str | None = None
    prompt: PromptCounts | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """A chunk of the answer.

    Attributes:
        text: The new text.
        tokens: Its tokens, where the server counts each chunk.
        fields: The rest of a Chat Completions delta, such as `tool_calls`.
        so_far: In a call that may be hung up on, what its End would say if it ended here.
    """

    text: str
    tokens: int | None = None
    fields: Mapping[str, Any] | None = None
    so_far: End | None = None


Event: TypeAlias = Thinking | Answer | End
Events: TypeAlias = AsyncGenerator[Event, None]


def with_counts(events: Iterable[Event], so_far: End) -> list[Event]:
    """The events, each Answer with what the server has reported so far."""
    return [replace(each, so_far=so_far) if isinstance(each, Answer) else each for each in events]


class Model(Protocol):
    """A model behind some provider's API, or in this process."""

    name: str
    """What its provider calls it."""
    controls: tuple[Control, ...]
    """The ways in which it can be held to a budget, best first."""
    least_budget: int = 1
    """The smallest budget above 0 that it takes."""
    can_skip_thinking: bool = True
    """Whether it takes a budget of 0."""
    budget_is_hint: bool = False
    """Whether it may think past a number that it is sent."""
    prefills: tuple[Prefill, ...] = ()
    """The ways in which its server may take a thought, best first; none if there is no choice."""
    is_hosted: bool = False
    """Whether it is a service so large that one caller's requests do not slow each other."""
    hardware: str | None = None
    """What it runs on, if it runs in this process."""

    def stream(self, call: Call) -> Events:
        """Thinking, then the answer, then exactly one End.

        A failure raises ModelError, with no retry. Closing the stream stops the generation.
        """
        ...

    def preview(self, call: Call) -> Json:
        """What would be sent for a call. Raises ModelError if the provider cannot take it."""
        return {"messages": list(call.request.messages), **call.request.answer_fields}

    async def render(self, call: Call) -> str | None:
        """The text that the model would read for a call; None if its server does not show it."""
        return None

    async def stop_thinking(self, handle: str) -> bool:
        """Have the server end the thinking of a running stream. False if it will not."""
        return False

    async def aclose(self) -> None:
        """Release its connections."""
        return
