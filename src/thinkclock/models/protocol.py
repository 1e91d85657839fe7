"""What every model offers: one call in, and a stream of thinking and answer out, or an error."""

import re
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Protocol, TypeAlias

from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.reply import End, PromptCounts

# No status tells this failure from other bad requests, so it is known by each server's words.
_CONTEXT_EXCEEDED = re.compile(
    r"context[ _](length|window|size|limit)"  # OpenAI, vLLM, llama.cpp and the embedded model
    r"|max_model_len"  # vLLM
    r"|max_(completion_|new_)?tokens.{0,80}(too large|exceed|at most|less than|<=|>)"
    r"|too many tokens|token limit"
    r"|prompt is too long|maximum allowed number of output tokens"  # Anthropic
    r"|exceeds the maximum number of tokens",  # Gemini
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderation|flagged", re.IGNORECASE)
"""OpenRouter answers 403 for one prompt that its moderation stops, as for a bad key."""
_RETRY_DELAY = re.compile(r"""retryDelay["']: ["'](\d+(?:\.\d+)?)s""")
"""Gemini gives its wait in the body of a 429, and in no header."""
_CODE = re.compile(r"[a-z][a-z0-9_]{2,63}")
"""The form of a symbolic error code. Some servers put the HTTP status there instead."""
_BAD_REQUEST = (400, 413, 422)
_LONGEST_MESSAGE = 500

TIMEOUT_S = 600
"""How long a server may stay silent before its call fails."""


class ModelError(Exception):
    """A call to a model failed.

    Args:
        message: What the server said, without any key.
        status: The HTTP status, or None if the connection failed.
        retry_after_s: How long the server asked its client to wait, if it did.
        code: The server's own word for the error, such as `context_length_exceeded`.
        quotes_server: Whether the message has the server's words, which may repeat the prompt.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        retry_after_s: float | None = None,
        *,
        code: str | None = None,
        quotes_server: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s
        self.code = code
        self.quotes_server = quotes_server

    @property
    def retryable(self) -> bool:
        """Whether the same call may succeed later: a lost connection, a limit or a 5xx."""
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500

    @property
    def passing(self) -> bool:
        """Another name for `retryable`."""
        return self.retryable

    @property
    def denied(self) -> bool:
        """Whether the server refused the key."""
        return self.status in (401, 403) and not _is_moderated(self)


def is_bad_request(error: ModelError) -> bool:
    """Whether the server refused this one request, so that others may well succeed."""
    return error.status in _BAD_REQUEST or _is_moderated(error)


def _is_moderated(error: ModelError) -> bool:
    return error.status == 403 and _MODERATED.search(str(error)) is not None


def exceeds_context(error: ModelError) -> bool:
    """Whether the prompt and the output that was asked for do not fit in the model's context."""
    return is_bad_request(error) and _CONTEXT_EXCEEDED.search(str(error)) is not None


def cannot_take(what: str) -> ModelError:
    """The error for a part of a request that a provider has no way to pass on."""
    return ModelError(
        f"This provider cannot take {what}; change the request, or use a Chat Completions server, "
        "as openai:NAME with its address.",
        400,
    )


def ended_early() -> ModelError:
    """The error for a stream that closed in the middle of a reply."""
    return ModelError("The stream ended before the reply did.", 502)


def unusable_reply(reason: str) -> ModelError:
    """The error for a reply that its provider has ended as broken, for this reason."""
    return ModelError(f"The model's reply cannot be used ({reason}).", 502, code=reason.lower())


def no_credentials(cloud: str, error: Exception) -> ModelError:
    """The error for a cloud's client that could not sign in. Its own words may hold a secret."""
    return ModelError(f"No credentials for {cloud} could be had ({type(error).__name__}).", 401)


class OutOfFiles(ModelError):
    """A call was not made, because this process could open no more connections."""

    def __init__(self) -> None:
        super().__init__("This process has too many open files; raise its limit, with ulimit -n.")


def server_error(
    message: str, key: str | None, status: int | None, headers: Mapping[str, str], code: object
) -> ModelError:
    """An error in a server's own words, with no key among them."""
    retry_after_s = _retry_after_s(message, headers)
    if key:
        # Servers quote a rejected key in their errors, which are then saved and shown.
        message = message.replace(key, "[key]")
    return ModelError(
        message[:_LONGEST_MESSAGE],
        status,
        retry_after_s,
        code=code if isinstance(code, str) and _CODE.fullmatch(code) and code != key else None,
        quotes_server=True,
    )


def from_sdk_error(error: BaseException, key: str | None, status: int | None) -> ModelError:
    """A provider SDK's exception as a ModelError."""
    response = getattr(error, "response", None)
    headers = getattr(response, "headers", None) or {}
    message = str(error) or type(error).__name__
    # A cloud's client fetches its own tokens, and AWS quotes one beside a bad signature.
    sent = getattr(getattr(response, "request", None), "headers", {})
    for name in ("authorization", "x-amz-security-token"):
        if token := sent.get(name, "").removeprefix("Bearer "):
            message = message.replace(token, "[key]")
    failure = server_error(message, key, status, headers, getattr(error, "code", None))
    failure.quotes_server = status is not None or getattr(error, "body", None) is not None
    return failure


def _retry_after_s(message: str, headers: Mapping[str, str]) -> float | None:
    """The delay in a failed response's retry-after-ms, retry-after or body, in that order."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "")
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit_s
    delay = _RETRY_DELAY.search(message)
    return float(delay[1]) if delay else None


class Control(StrEnum):
    """A way to hold a model to a budget."""

    CUT = "cut"
    """Stop reading its thinking, then force an answer from the thinking so far."""
    BUDGET = "budget"
    """Send the number of thinking tokens."""
    EFFORT = "effort"
    """Send a label."""
    HANDOVER = "handover"
    """Hang up, then ask again with the least thinking, and the thinking so far as notes."""

    @property
    def hangs_up(self) -> bool:
        """Whether the thinking is ended here, by closing its stream, and not by the server."""
        return self in (Control.CUT, Control.HANDOVER)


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
        is_brief: Whether it is a probe or a brief answer, whose reader may hang up once that
            closes. Each Answer then has `so_far`, with the tokens' probabilities.
        stoppable: Whether `Model.stop_thinking` may follow.
        default_thinking: Whether to say nothing of thinking, which suits a model that has none.
        notes: In the second call of a handover, the thinking that its messages already end with.
    """

    request: Request
    budget: Budget = field(default_factory=Budget)
    thought: str | None = None
    answer_prefix: str = ""
    stoppable: bool = False
    default_thinking: bool = False
    prefill: Prefill = Prefill.CONTENT
    is_brief: bool = False
    notes: str | None = None

    @property
    def given_thinking(self) -> str | None:
        """The thinking from which it forces an answer, in either way; None for a first call."""
        return self.thought if self.notes is None else self.notes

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


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model can do. The defaults suit one that streams its thinking and can be cut.

    A provider declares them. `thinking.check` tries those that depend on the server.

    Attributes:
        controls: The ways in which it can be held to a budget, best first.
        least_budget: The smallest budget above 0 that it takes.
        can_skip_thinking: Whether it takes a budget of 0.
        budget_is_hint: Whether it may think past a number that it is sent.
        is_hosted: Whether it is a service so large that one caller's requests do not slow each
            other.
        ignores_hang_up: Whether it may go on with a call that is hung up on, and bill all of it.
        hardware: What it runs on, if it is the embedded engine.
        prefills: The ways in which its server may take a thought, best first; none if there is
            no choice.
        has_switch: Whether the model's own switch is known to turn its thinking off.
    """

    controls: tuple[Control, ...] = (Control.CUT,)
    least_budget: int = 1
    can_skip_thinking: bool = True
    budget_is_hint: bool = False
    is_hosted: bool = False
    ignores_hang_up: bool = False
    hardware: str | None = None
    prefills: tuple[Prefill, ...] = ()
    has_switch: bool = False


class Model(Protocol):
    """A model behind some provider's API, or in this process.

    One of your own needs only a `name` and `stream`; subclass this for the rest. `check_model`
    checks that it keeps this contract.

    Forcing needs two things of `stream`. Closing it has to stop the generation, which is how
    thinking is cut. And given `call.thought`, it has to put that in the prompt as the model's own
    finished thinking, add `call.answer_prefix`, and yield only the Answer that follows. Budgets in
    tokens and deadlines then work. A model that cannot do this names other `controls` in its
    `capabilities`, and keeps to `call.budget` itself.

    Probes, and so stop rules, need forcing and two things more. They are made where the Thinking
    has a blank line, while that stream runs on, so calls have to be able to overlap. And when
    `call.is_brief`, each Answer has to carry `so_far=End(logprobs=...)`, with the natural
    logarithm of the probability of each token of the answer so far. The reader hangs up once the
    answer closes, so the last End, which needs them too, may never be read. To probe a tool call
    or a JSON answer, that End needs `token_texts` as well.

    Give each chunk its `tokens` if you know them. If not, they are estimated.

    Attributes:
        name: What runs, policies and replies call it.
        capabilities: What it can do.
    """

    name: str
    capabilities: Capabilities = Capabilities()

    def stream(self, call: Call) -> AsyncGenerator[Event, None]:
        """Thinking, then the answer, then exactly one End.

        Write it as an async generator. If `call.thought` is set, there is no thinking: the model
        goes on from that thought, closed, and from `call.answer_prefix`. A failure raises
        ModelError, with no retry. Closing the stream stops the generation.

        Args:
            call: The request, and how the model is to think about it.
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


def parse_control(name: str | None) -> Control | None:
    """The control that a user names, if any."""
    if name is None:
        return None
    try:
        return Control(name)
    except ValueError:
        raise InputError(f"`control` is {quoted(name)}; use {listed(Control)}.") from None


def usable_controls(
    offered: Sequence[Control],
    budgets: Sequence[Budget],
    asked: Control | None,
    where: str = "`budgets`",
) -> list[Control]:
    """The controls that could hold a model to these budgets, best first. There is at least one.

    Args:
        offered: The model's controls, best first.
        budgets: The budgets that it will be given.
        asked: The control that the user insists on, if any.
        where: The setting that the budgets came from, for an error.
    """
    labels = [budget for budget in budgets if budget.label is not None]
    if labels and Control.EFFORT not in offered:
        raise InputError(f"{where}: this model takes no effort label ({labels[0]}); use tokens.")

    usable: list[Control]
    if any(budget.ending is Ending.BRIEF for budget in budgets):
        if labels or Control.CUT not in offered or asked not in (None, Control.CUT):
            raise InputError(
                f"{where}: a brief ending needs the control cut, and so budgets in tokens, on a "
                "server that streams its thinking and takes a prefill."
            )
        usable = [Control.CUT]
    elif asked is Control.HANDOVER:
        usable = [asked]  # it needs only a conversation, which every model takes
    elif any(budget.tokens is not None for budget in budgets):
        usable = [control for control in offered if control is not Control.EFFORT]
    elif asked is None and Control.EFFORT in offered:
        usable = [Control.EFFORT]
    else:
        usable = list(offered)
    if not usable:
        raise InputError(
            f"{where}: this model takes effort labels, such as low,high. If the server takes a "
            "number, name its field with `budget_field`. If it shows its thinking, add "
            '`control="handover"`.'
        )

    if asked is None:
        return usable
    if asked not in usable:
        raise InputError(f'`control="{asked}"` cannot be used here; use {listed(usable)}.')
    return [asked]
