"""What a streamed token costs the proxy, how many it carries on time, and its memory over time.

The upstream sends one token a chunk, as vLLM does. CPU is that of the proxy's own process.
`THINKCLOCK_BASELINE` may name the `src` of another release, to be measured beside this one.
"""

import asyncio
import json
import math
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL

import aiohttp
import psutil
import uvloop

from benchmarks.common import KEY, LITELLM, figure, litellm, server
from benchmarks.relay import ANSWER_TOKENS

TOKEN_S = 0.02
THINKING = 400
DEADLINE_S = 4
STREAMS = (25, 50, 100, 200, 300, 400, 600, 800)
ROUND_S = 16
"""Each load has two rounds. In the first it comes all at once, on a proxy that has just started."""
REQUESTS = 100_000


def upstream(token_s):
    return server(sys.executable, "-m", "benchmarks.relay", "upstream", token_s, "--port")


def ours(url, folder, source=None):
    policy = {
        "format": "thinkclock.policy",
        "version": 1,
        "steps": [{"from_s": 0, "budget": 100_000}],
        "speed": {"latency_s": TOKEN_S, "first_token_s": TOKEN_S},
        "answer_tokens": ANSWER_TOKENS,
    }
    (folder / "policy.json").write_text(json.dumps(policy))
    flags = ["--model", "vllm:m", "--base-url", f"{url}/v1", "--policy", folder / "policy.json"]
    flags += ["--max-in-flight", 1000, "--log", folder / "requests.jsonl"]
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    command = [sys.executable, "-m", "thinkclock", "serve", *flags, "--port"]
    return server(*command, env=environment, stderr=DEVNULL)


def client(url):
    headers = {"Authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0))


async def stream(session, thinking, deadline_s):
    """The tokens that a streamed request got, and whether its answer was whole."""
    body = {
        "model": "m",
        "stream": True,
        "messages": [{"role": "user", "content": f"think {thinking}"}],
    }
    headers = {"X-Deadline": f"{deadline_s}s"}
    async with session.post("/v1/chat/completions", json=body, headers=headers) as response:
        text = await response.read()
    return text.count(b" word"), b'"stop"' in text


async def cpu_per_token(process, url, streams):
    """In microseconds, for streams that start one after another over a second."""

    async def one(number):
        await asyncio.sleep(number / streams)
        tokens, _ = await stream(session, THINKING, 3600)
        assert tokens == THINKING + ANSWER_TOKENS, tokens

    async with client(url) as session:
        await stream(session, 8, 3600)
        before_s = sum(psutil.Process(process.pid).cpu_times()[:2])
        await asyncio.gather(*map(one, range(streams)))
        cpu_s = sum(psutil.Process(process.pid).cpu_times()[:2]) - before_s
    return 1e6 * cpu_s / (streams * (THINKING + ANSWER_TOKENS))


async def carried(url, streams):
    """Each round's tokens a second and share on time, by the client's clock.

    Requests for endless thinking come evenly, whatever happens to earlier ones.
    """
    rounds = [Counter(), Counter()]

    async def one(at_s):
        await asyncio.sleep(at_s)
        sent_s = time.monotonic()
        try:
            tokens, is_whole = await stream(session, 10**6, DEADLINE_S)
        except aiohttp.ClientError:
            tokens, is_whole = 0, False
        is_on_time = is_whole and time.monotonic() - sent_s <= DEADLINE_S
        rounds[at_s >= ROUND_S].update(requests=1, on_time=is_on_time, tokens=tokens)

    count = round(streams / DEADLINE_S * ROUND_S * len(rounds))
    async with client(url) as session:
        await asyncio.gather(*(one(number * DEADLINE_S / streams) for number in range(count)))
    return [(each["tokens"] / ROUND_S, each["on_time"] / each["requests"]) for each in rounds]


def capacity(name, upstream_url, folder, source=None):
    """The most tokens a second with 95% on time in a second round, until two loads gain nothing."""
    best = 0.0
    setbacks = 0
    for streams in STREAMS:
        with ours(upstream_url, folder, source) as (_, url):
            (_, on_time_at_first), (tokens_per_s, on_time) = uvloop.run(carried(url, streams))
        print(
            f"{name}, {streams} streams: {on_time_at_first:.1%} on time at first; "
            f"then {tokens_per_s:,.0f} tokens/s, {on_time:.1%} on time"
        )
        if on_time >= 0.95 and tokens_per_s > best:
            best = tokens_per_s
        elif (setbacks := setbacks + 1) == 2:
            break
    return best


async def memory_mb(process, url):
    """After a tenth of the requests, and after all. Each is cut, and has a scenario of its own."""

    async def worker(numbers):
        for number in numbers:
            message = {"role": "user", "content": "think 50"}
            ours = {"deadline": "1m", "scenario": str(number)}
            body = {"messages": [message], "thinking_token_budget": 4, "thinkclock": ours}
            async with session.post("/v1/chat/completions", json=body) as response:
                assert response.ok, await response.text()

    sizes = []
    async with client(url) as session:
        for count in (REQUESTS // 10, REQUESTS - REQUESTS // 10):
            numbers = iter(range(count))
            await asyncio.gather(*(worker(numbers) for _ in range(32)))
            sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    return sizes


def compare_cpu(upstream_url, folder, baseline):
    port = upstream_url.rpartition(":")[2]
    starts = {
        "thinkclock": ours(upstream_url, folder),
        "relay": server(sys.executable, "-m", "benchmarks.relay", "relay", port, "--port"),
    }
    if baseline:
        starts["baseline"] = ours(upstream_url, folder, baseline)
    if Path(LITELLM).exists():
        route = {"model": "hosted_vllm/m", "api_base": f"{upstream_url}/v1", "api_key": "none"}
        starts["LiteLLM"] = litellm({"m": route}, folder)
    with ExitStack() as running:
        servers = {name: running.enter_context(start) for name, start in starts.items()}
        for streams in (24, 500):
            costs = {
                name: uvloop.run(cpu_per_token(*each, streams)) for name, each in servers.items()
            }
            print(
                f"{streams} streams, µs a token:",
                {name: round(us, 1) for name, us in costs.items()},
            )
            figure("  over the relay", costs["thinkclock"] / costs["relay"], at_most=1.5)
            if "LiteLLM" in costs:
                figure("  over LiteLLM", costs["thinkclock"] / costs["LiteLLM"], at_most=0.1)


if __name__ == "__main__":
    baseline = os.environ.get("THINKCLOCK_BASELINE")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with upstream(TOKEN_S) as (_, upstream_url):
            compare_cpu(upstream_url, folder, baseline)
            most = capacity("thinkclock", upstream_url, folder)
            figure("tokens a second, on time", most)
            if baseline:
                before = capacity("baseline", upstream_url, folder, baseline)
                figure("  over the baseline", most / before if before else math.inf, at_least=5)
        with upstream(0.001) as (_, upstream_url), ours(upstream_url, folder) as (process, url):
            early, late = uvloop.run(memory_mb(process, url))
        print(f"Memory: {early:.0f} MB after {REQUESTS // 10:,} requests, {late:.0f} MB at the end")
        figure("  growth", late / early, at_most=1.05)
