"""One attempt at one task, under every budget that it still lacks."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from thinkclock.core.budgets import budget_order
from thinkclock.core.tasks import Message, Task, seed_of
from thinkclock.formats.runs import Record
from thinkclock.models.protocol import Model, ModelError, Request
from thinkclock.models.replies import Limits, Piece, Reply, Trace, ask, force, think
from thinkclock.run.retries import Retries


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    seed: int = 0
    answer_prefix: str = ""

    def request(self, messages: list[Message], *identity: object) -> Request:
        """Its seed belongs to the trial, whichever process makes the call, and whenever."""
        return replace(Request(messages, **vars(self)), seed=seed_of(self.seed, *identity))


@dataclass(frozen=True)
class Attempt:
    """Budgets that are cut share one trace, which may be a `stored` one."""

    task: Task
    attempt: int
    budgets: tuple[int | str, ...]
    limits: Limits
    sampling: Sampling
    stored: Record | None = None

    async def run(self, model: Model) -> AsyncIterator[Record]:
        request = self.sampling.request(
            self.task.messages, self.task.scenario, self.task.id, self.attempt
        )
        if self._cuts:
            async for record in self._share(model, request):
                yield record
        for budget in self.budgets:
            if budget not in self._cuts:
                work = partial(ask, model, replace(request, budget=budget), self.limits)
                yield self._record("trial", budget=budget, **await _outcome(work))

    def cost(self) -> tuple[int, int]:
        """The most calls and output tokens that it can take, apart from retries."""
        whole = [self.limits.thinking_cap(each) for each in self.budgets if each not in self._cuts]
        longest = 0 if self._reusable else max(self._cuts.values(), default=0)
        answers = len(self.budgets) * self.limits.answer_tokens
        return len(self.budgets) + bool(longest), longest + sum(whole) + answers

    @property
    def _cuts(self) -> dict[int | str, int]:
        """Longest first, so that an engine only ever rewinds its cache."""
        budgets = sorted(filter(self.limits.cuts, self.budgets), key=budget_order, reverse=True)
        return {budget: self.limits.thinking_cap(budget) for budget in budgets}

    @property
    def _reusable(self) -> Record | None:
        cap, stored = max(self._cuts.values(), default=0), self.stored
        return stored if stored and (stored["complete"] or stored["cap"] >= cap) else None

    async def _share(self, model: Model, request: Request) -> AsyncIterator[Record]:
        cap, stored = max(self._cuts.values()), self._reusable
        if stored is None:
            retries, started = Retries(), time.time()
            try:
                trace = await retries.call(lambda: think(model, request, cap))
            except ModelError as error:
                for budget in self._cuts:
                    yield self._record("trial", budget=budget, **_failure(error), **vars(retries))
                return
            fields = {"cap": cap, "started_at": started + retries.waited_s, **vars(retries)}
            yield (stored := self._record("trace", **fields, **vars(trace)))
        pieces = [Piece(*piece) for piece in stored["pieces"]]
        trace = Trace(pieces, stored["complete"], stored["estimated"])
        if stored is self.stored and model.hardware:
            await force(model, request, trace.cut(cap), 1)  # put it back in the engine's cache
        outcomes: dict[int, Record] = {}
        for budget, tokens in self._cuts.items():
            cut = trace.cut(tokens)
            if len(cut.pieces) not in outcomes:
                work = partial(force, model, request, cut, self.limits.answer_tokens)
                outcomes[len(cut.pieces)] = await _outcome(work)
            shared = {"composed": True, "concurrency": stored.get("concurrency", 1)}
            yield self._record("trial", budget=budget, **outcomes[len(cut.pieces)] | shared)

    def _record(self, kind: str, **fields: object) -> Record:
        task = self.task
        key = {"scenario": task.scenario, "task": task.id, "attempt": self.attempt}
        return {"type": kind, **key, "deadline": task.deadline_s, **fields}


async def _outcome(work: Callable[[], Awaitable[Reply]]) -> Record:
    retries, started = Retries(), time.time()
    try:
        reply = asdict(await retries.call(work))
    except ModelError as error:
        return _failure(error) | vars(retries)
    return {
        "error": None,
        "composed": False,
        "started_at": started + retries.waited_s,
        "thinking_estimated": reply.pop("estimated"),
        "first_token_seconds": reply.pop("first_token_s"),
        "first_answer_seconds": reply.pop("first_answer_s"),
        **vars(retries),
        **reply,
    }


def _failure(error: ModelError) -> Record:
    return {"error": f"HTTP {error.status}: {error}" if error.status else str(error)}
