"""What a measurement would send and the most that it can take, found without calling a model."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError
from thinkclock.models.protocol import Call, Capabilities, Control, Events, Model, ModelError
from thinkclock.run.measure.attempt import Attempt
from thinkclock.run.runner import RunSettings

TEMPLATE_TOKENS = 512
"""The allowance for what a chat template adds to every prompt, such as a default system text."""


@dataclass
class Bounds:
    """The most that some attempts can take, apart from retries.

    Attributes:
        trials: The trials that they give.
        calls: The calls that they make.
        prompt_tokens: The tokens that those read, without any pictures.
        output_tokens: The tokens that they write.
    """

    trials: int = 0
    calls: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


def bounds_of(attempts: Iterable[Attempt]) -> Bounds:
    """Add up the bounds of each attempt."""
    total = Bounds()
    for attempt in attempts:
        work = attempt.most_work()
        total.trials += len(attempt.budgets)
        total.calls += work.calls
        total.prompt_tokens += work.calls * _most_prompt_tokens(attempt.task.request)
        total.prompt_tokens += work.resent_tokens
        total.output_tokens += work.output_tokens
    return total


def _most_prompt_tokens(request: Request) -> int:
    """An upper bound on a prompt's tokens, with no tokenizer: one token per byte."""
    # Their JSON's punctuation stands in for the tokens that a template puts around a message.
    messages = [message.with_content(message.text) for message in request.chat]
    text = json.dumps([messages, request.answer_fields], ensure_ascii=False)
    return len(text.encode(errors="replace")) + TEMPLATE_TOKENS


def refuse_what_cannot_be_sent(settings: RunSettings) -> None:
    """Name the first task that the provider cannot take under one of the budgets."""
    preview = settings.spec.previewer()
    for task in settings.tasks:
        if task.request.is_plain_text:
            continue
        for budget in settings.budgets:
            try:
                preview(Call(task.request, budget))
            except ModelError as error:
                raise InputError(f"{task.where}: {error}") from None


async def first_request(settings: RunSettings, attempt: Attempt) -> Json:
    """The first request that an attempt makes, in its provider's own form.

    The attempt is really run, so that this cannot differ from what a measurement sends.
    """
    interceptor = _Interceptor()
    with suppress(_InterceptedError):
        async for _ in attempt.run(interceptor):
            pass
    return settings.spec.previewer()(interceptor.calls[0])


class _InterceptedError(Exception):
    """Ends an attempt at its first call."""


class _Interceptor(Model):
    """Stands in for a model, and only notes what it is asked."""

    name = ""
    capabilities = Capabilities(controls=tuple(Control))

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def stream(self, call: Call) -> Events:
        self.calls.append(call)
        raise _InterceptedError
