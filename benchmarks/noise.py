"""The on-time promise under noise, for the controls that have a simple baseline, in virtual time.

The governor is the real one. Its policy was measured on a calm server, and it is told nothing of
the noise. The baseline keeps a constant margin, in seconds or as a share of the deadline. It knows
the server's usual speed at each load, and its margin is the best in hindsight among those that
keep the promise.
"""

import asyncio
import logging
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, suppress
from itertools import product

from benchmarks.common import figure
from tests import noisy
from tests.noisy import NOISES, NoisyServer, arrivals, calm_policy, score, through
from tests.scripted import in_virtual_time
from thinkclock.core.budgets import Budget
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Answer, Call, Control, Thinking

REQUESTS = 5000
PROMISES = (0.95, 0.99)
CONTROLS = (Control.CUT, Control.BUDGET, Control.EFFORT)
MARGINS_S = (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
MARGIN_SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)


def governed(name, control, on_time, seed=0):
    server = NoisyServer(NOISES[name], control)
    governor = AsyncGovernor(server, calm_policy(control), on_time=on_time)
    return in_virtual_time(score(server, arrivals(server.noise, REQUESTS, seed), through(governor)))


def with_margin(name, control, margin_s=0.0, share=0.0):
    """The score of ending the thinking a constant margin before a median reply would have to."""
    # Only a cut needs to see the thinking come.
    server = NoisyServer(NOISES[name], control, 8 if control is Control.CUT else 10**6)
    in_flight = 0

    async def read(call, kind, texts):
        async with aclosing(server.stream(call)) as events:
            async for event in events:
                if isinstance(event, kind):
                    texts.append(event)

    async def reply(arrival):
        request = arrival.request
        if server.noise.burst > 1 and control is not Control.CUT:
            await asyncio.sleep(0.005)  # until all of the burst is in flight
        token_s = noisy.TOKEN_S + noisy.PER_STREAM_S * (in_flight - 1)
        usable_s = arrival.deadline_s * (1 - share) - margin_s
        usable_s -= noisy.FIRST_TOKEN_S + noisy.ANSWER_TOKENS * token_s
        tokens = max(0, (usable_s - arrival.prompt_tokens * noisy.PREFILL_TOKEN_S) / token_s)
        events = []
        if control is Control.CUT:
            with suppress(TimeoutError):
                async with asyncio.timeout(usable_s) as cut:
                    if tokens:
                        await _think(server, Call(request), events, cut)
            if not any(isinstance(event, Answer) for event in events):
                thought = "".join(event.text for event in events)
                await read(Call(request, thought=thought), Answer, events)
        elif control is Control.BUDGET:
            await read(Call(request, Budget(int(tokens))), Answer, events)
        else:
            label = [label for label, usual in noisy.EFFORTS.items() if usual <= tokens][-1]
            await read(Call(request, Budget(label=label)), Answer, events)
        return "".join(event.text for event in events)

    async def ask(arrival):
        nonlocal in_flight
        in_flight += 1
        try:
            async with asyncio.timeout(arrival.deadline_s):
                return await reply(arrival)
        finally:
            in_flight -= 1

    return in_virtual_time(score(server, arrivals(server.noise, REQUESTS), ask))


async def _think(server, call, events, cut):
    """Read a call's text into `events`. An answer that begins by itself is not cut."""
    async with aclosing(server.stream(call)) as stream:
        async for event in stream:
            if isinstance(event, Answer):
                cut.reschedule(None)
            if isinstance(event, Thinking | Answer):
                events.append(event)


def constant_margins(name, control):
    """The score of no thinking, and of each margin up to the first that keeps every promise."""
    no_thinking = with_margin(name, control, margin_s=math.inf)
    scores = [no_thinking]
    for keyword, margins in (("margin_s", MARGINS_S), ("share", MARGIN_SHARES)):
        before = None
        for margin in margins:
            latest = with_margin(name, control, **{keyword: margin})
            scores.append(latest)
            if before and latest.missed <= 1 - max(PROMISES) and latest.right < before.right:
                break
            before = latest
    return no_thinking, scores


def measure(cell):
    name, control = cell
    logging.getLogger("thinkclock").setLevel(logging.ERROR)
    return constant_margins(name, control), [governed(*cell, on_time) for on_time in PROMISES]


if __name__ == "__main__":
    cells = [(name, control) for control, name in product(CONTROLS, NOISES)]
    with ProcessPoolExecutor() as pool:
        for (name, control), result in zip(cells, pool.map(measure, cells), strict=True):
            (no_thinking, margins), scores = result
            print(f"{control}, {name}: no thinking misses {no_thinking.missed:.2%}", flush=True)
            for on_time, ours in zip(PROMISES, scores, strict=True):
                allowed = 1 - on_time
                figure(f"  {on_time}: missed", ours.missed, at_most=1.5 * allowed)
                kept = [each.right for each in margins if each.missed <= allowed]
                if kept:
                    label = f"  {on_time}: right, where a constant margin has {max(kept):.1%}"
                    figure(label, ours.right, at_least=max(kept) - 0.02)
                else:
                    figure(f"  {on_time}: right, where no margin keeps the promise", ours.right)
