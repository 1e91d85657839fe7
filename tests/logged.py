"""Request logs: written by the real proxy in virtual time, or made up from a known population."""

import asyncio
import json
import random
from typing import NamedTuple

import httpx

import thinkclock


class Arrival(NamedTuple):
    at_s: float
    prompt: str
    deadline_s: float


async def through_proxy(server, arrivals, log, *, times_out=False, **settings):
    """Serve some requests, and give their lines of the log in the order of their arrival."""
    app = thinkclock.proxy_app(server, log=log, **settings)
    transport = httpx.ASGITransport(app)
    async with app.lifespan(None), httpx.AsyncClient(transport=transport) as client:

        async def ask(number, arrival):
            await asyncio.sleep(arrival.at_s)
            body = {"messages": [{"role": "user", "content": arrival.prompt}]}
            headers = {"X-Deadline": f"{arrival.deadline_s}s", "X-Request-Id": str(number)}
            asking = client.post("http://proxy/v1/chat/completions", json=body, headers=headers)
            await asyncio.wait_for(asking, arrival.deadline_s if times_out else None)

        asked = (ask(number, arrival) for number, arrival in enumerate(arrivals))
        await asyncio.gather(*asked, return_exceptions=True)
    return sorted(map(json.loads, log.read_text().splitlines()), key=lambda line: int(line["id"]))


def poisson(prompts, count, rate, deadlines_s, seed=0):
    draw = random.Random(seed)
    at_s = 0.0
    for _ in range(count):
        at_s += draw.expovariate(rate)
        yield Arrival(at_s, draw.choice(sorted(prompts)), round(draw.uniform(*deadlines_s), 1))


def line(number, arm="governed", **fields):
    """A request's line, with the few keys that a log must have."""
    usual = {
        "format": "thinkclock.request",
        "version": 1,
        "id": f"r{number}",
        "time": "2026-12-01T10:00:00.000+00:00",
        "api": "chat",
        "model": "m",
        "arm": arm,
        "share": 0.5,
        "deadline_s": 5.0,
        "seconds": 1.0,
        "outcome": "on_time",
        "prompt_tokens": 100,
        "output_tokens": 500,
    }
    return usual | fields


def feedback(reply_id, time="2026-12-03T10:00:00.000000+00:00", **fields):
    return {"format": "thinkclock.feedback", "version": 1, "id": reply_id, "time": time} | fields


def text_of(lines):
    return "".join(json.dumps(each) + "\n" for each in lines)


def canary(population, users, share, seed):
    """The lines of a canary, on users who each ask about a few like tasks, some of them often.

    Args:
        population: For each task, from the easiest, and for each arm: its line's fields, and
            whether its answer is right.
        users: How many there are.
        share: The share of them that is governed.
        seed: Seeds the draw.
    """
    draw = random.Random(seed)
    lines = []
    for user in range(users):
        arm = "governed" if draw.random() < share else "control"
        first_task = draw.randrange(len(population))
        for _ in range(1 + int(draw.lognormvariate(1.5, 1))):
            task = (first_task + draw.randrange(len(population) // 5)) % len(population)
            fields, is_right = population[task][arm]
            lines.append(line(len(lines), arm, **fields, session=f"{seed}-{user}", share=share))
            if draw.random() < 0.5:
                lines.append(feedback(lines[-1]["id"], correct=is_right))
    return lines
