"""The demo's race: the same requests under a timeout, under budgets, and under the governor.

The answers and their tokens were recorded from a real model. The server and the traffic are
modelled, and time is virtual. The governor is the real one, and starts with no policy.
"""

import asyncio
import csv
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json, Request
from thinkclock.core.concurrency import in_virtual_time
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import DeadlineError
from thinkclock.models.replayed import RIGHT, Batch, RecordedAnswer, ReplayedServer
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop

TRACES = Path(__file__).parent.parent / "data" / "traces.csv"
REQUESTS = 500
REQUESTS_PER_S = 1.0
DEADLINES_S = (3, 12)
FIRST_TOKEN_S = 0.2
TOKEN_S = 0.02
PER_STREAM_S = 0.0005
CHUNK_TOKENS = 8
WHOLE_THOUGHT = 10**6
"""A baseline never looks at the thinking, so one chunk gives it the same score far sooner."""
FIXED_BUDGETS = (0, 64, 128, 160, 192, 224, 256, 320, 384, 512)
GUESSED_TOKEN_S = (0.024, 0.026, 0.028, 0.03)
"""The times per token, under load, by which a team might turn each deadline into a budget."""
ANSWER_S = 0.6
"""What that team would keep of each deadline, for the first token and the answer."""

Traces: TypeAlias = Mapping[str, Sequence[RecordedAnswer]]
Ask: TypeAlias = Callable[[Request, float], Awaitable[str | None]]
"""Gives a request's answer, or None if that did not come by its deadline."""


class Score(NamedTuple):
    """How many requests were right and on time, wrong and on time, and late."""

    right: int
    wrong: int
    late: int


def run_race() -> Json:
    """Serve the same requests in each way. Gives the scores as `ways`, with what was modelled."""
    traces = _read_traces()

    def score(way: Callable[[ReplayedServer], Ask], chunk_tokens: int = WHOLE_THOUGHT) -> Score:
        server = ReplayedServer(traces, Batch(TOKEN_S, PER_STREAM_S), FIRST_TOKEN_S, chunk_tokens)
        return in_virtual_time(_serve(list(traces), way(server)))

    fixed = {tokens: score(partial(_with_timeout, Budget(tokens))) for tokens in FIXED_BUDGETS}
    best = max(fixed, key=lambda tokens: fixed[tokens].right)
    by_deadline = [score(partial(_budget_by_deadline, token_s)) for token_s in GUESSED_TOKEN_S]
    ways = {
        "A timeout": score(partial(_with_timeout, Budget())),
        f"A {best}-token budget": fixed[best],
        "A budget per deadline": max(by_deadline, key=lambda each: each.right),
        "thinkclock": score(_governed, CHUNK_TOKENS),
    }
    return {
        "ways": [{"way": name, **each._asdict()} for name, each in ways.items()],
        "fixed_budgets": [{"budget": tokens, **each._asdict()} for tokens, each in fixed.items()],
        "traces": len(traces),
        "requests": REQUESTS,
        "requests_per_s": REQUESTS_PER_S,
        "deadlines_s": list(DEADLINES_S),
        "token_s": TOKEN_S,
    }


def _read_traces() -> Traces:
    traces = defaultdict(list)
    with TRACES.open() as file:
        for row in csv.DictReader(file):
            answer = RecordedAnswer(
                int(row["thinking_tokens"]), row["correct"] == "true", int(row["answer_tokens"])
            )
            traces[row["trace"]].append(answer)
    return traces


def _with_timeout(budget: Budget, server: ReplayedServer) -> Ask:
    """The server enforces a budget, and the client hangs up at its deadline."""

    async def ask(request: Request, deadline_s: float) -> str | None:
        async with asyncio.timeout(deadline_s):
            reply = await ThinkingLoop(server, request, LoopSettings(server_budget=budget)).run()
        return reply.answer

    return ask


def _budget_by_deadline(token_s: float, server: ReplayedServer) -> Ask:
    """The client works out each request's budget from its deadline, at a constant speed."""

    async def ask(request: Request, deadline_s: float) -> str | None:
        budget = Budget(int((deadline_s - ANSWER_S) / token_s))
        return await _with_timeout(budget, server)(request, deadline_s)

    return ask


def _governed(server: ReplayedServer) -> Ask:
    governor = AsyncGovernor(server, None)

    async def ask(request: Request, deadline_s: float) -> str | None:
        reply = await governor.ask(request, deadline_s)
        return None if reply.late else reply.answer

    return ask


async def _serve(prompts: Sequence[str], ask: Ask) -> Score:
    """Send seeded requests at random moments, each with a deadline of its own."""
    answers: Counter[str | None] = Counter()

    async def send(request: Request, deadline_s: float) -> None:
        try:
            answer = await ask(request, deadline_s)
        except (TimeoutError, DeadlineError):
            answer = None
        answers[answer] += 1

    draw = random.Random(0)
    async with asyncio.TaskGroup() as requests:
        for prompt in draw.choices(prompts, k=REQUESTS):
            await asyncio.sleep(draw.expovariate(REQUESTS_PER_S))
            requests.create_task(send(Request.of_prompt(prompt), draw.uniform(*DEADLINES_S)))
    right, late = answers[RIGHT], answers[None]
    return Score(right, REQUESTS - right - late, late)
