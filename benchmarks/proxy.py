"""The proxy beside LiteLLM's, and behind it: added time, deadlines, memory and 200 streams.

The request log is on throughout, with bodies.
"""

import asyncio
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import DEVNULL

import httpx
import openai
import psutil

from benchmarks.common import KEY, figure, litellm, server, timed, upstream
from tests.proxy.clients import APIS, Chat, Messages, body_for
from thinkclock.core.budgets import Budget
from thinkclock.core.policy import Policy, Step
from thinkclock.core.time import ModelledWall
from thinkclock.formats.policies import write_policy

THINKING = 20
ROUNDS = 100
HEADERS = {"X-Deadline": "10m", "Authorization": f"Bearer {KEY}"}


def body(api, text, stream, **fields):
    if api is Messages:
        fields["max_tokens"] = 100_000  # that API insists on one
    return body_for(api, text, stream=stream, **fields)


def save_policy(folder, tokens):
    speed = ModelledWall(latency_s=0.02)
    write_policy(folder / "policy.json", Policy((Step(0, Budget(tokens), 1, 1),), speed=speed))


def ours(url, folder, tokens=64):
    save_policy(folder, tokens)
    flags = ["--model", "vllm:m", "--base-url", url, "--policy", folder / "policy.json"]
    flags += ["--log", folder / "requests.jsonl", "--log-bodies"]
    return server(sys.executable, "-m", "thinkclock", "serve", *flags, "--port", stderr=DEVNULL)


def added_time(direct_url, proxy_urls, api, stream):
    """Both proxies turn the API into a call of the upstream's Chat Completions."""

    def once(url, api):
        reply = client.post(url + api.path, json=body(api, "need 1 say 777", stream))
        assert '"777"' in reply.text, reply.text

    ways = [partial(once, direct_url, Chat), *(partial(once, url, api) for url in proxy_urls)]
    with httpx.Client(headers=HEADERS, timeout=60) as client:
        rounds = [[timed(way)[0] for way in ways] for _ in range(20 + ROUNDS)]
    direct, *proxied = (median(times[20:]) * 1000 for times in zip(*rounds, strict=True))
    own_ms, their_ms = (each - direct for each in proxied)
    kind = f"{api.path}, {'streamed' if stream else 'whole'}"
    name = f"{kind}: thinkclock adds {own_ms:.1f} ms, LiteLLM {their_ms:.1f} ms; ratio"
    figure(name, own_ms / their_ms, at_most=0.25)


def deadlines_behind(gateway_url, folder):
    """The model would think for 8 s, so a reply comes in 2 s only if its deadline has arrived."""
    headers = {"Authorization": HEADERS["Authorization"]}
    with httpx.Client(base_url=gateway_url, headers=headers, timeout=60) as client:
        for api in APIS:
            ours = {"thinkclock": {"deadline": "2s", "scenario": api.__name__}}
            # LiteLLM rebuilds the other APIs' requests, and `extra_body` is its way through.
            fields = ours if api is Chat else {"extra_body": ours}
            times_s = []
            for stream in (False, True) * 3:
                asked = body(api, "need 1 say 777", stream, model="behind", **fields)
                seconds, reply = timed(partial(client.post, api.path, json=asked))
                assert '"777"' in reply.text, reply.text
                times_s.append(seconds)
            time.sleep(0.2)  # the log is written behind the requests
            lines = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
            outcomes = [each["outcome"] for each in lines if each["scenario"] == api.__name__]
            name = f"{api.path} behind LiteLLM: of 6 deadlines of 2 s, {len(outcomes)} arrived"
            slowest = f"the client waited {median(times_s):.2f} s, at most {max(times_s):.2f}"
            figure(f"{name}; {slowest}; met", outcomes.count("on_time"), at_least=6)


async def spoilt_streams(url, count, lanes):
    """How many streams lost or gained anything."""
    expected = "".join(f"t{n + 1} " for n in range(THINKING))

    async def lane(numbers):
        spoilt = 0
        for number in numbers:
            chunks = await client.chat.completions.create(
                **body(Chat, f"need 1 say {number}", True)
            )
            deltas = [chunk.choices[0].delta.to_dict() async for chunk in chunks]
            text = "".join(d.get("reasoning_content", "") + d.get("content", "") for d in deltas)
            spoilt += text != f"{expected}{number}"
        return spoilt

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        return sum(await asyncio.gather(*(lane(range(at, count, lanes)) for at in range(lanes))))


async def spoilt_under_new_policies(url, folder):
    """200 streams at once, while the policy's file is replaced every second."""
    streams = asyncio.create_task(spoilt_streams(url, 200, 200))
    tokens = 64
    while not streams.done():
        await asyncio.wait([streams], timeout=1)
        tokens += 1
        save_policy(folder, tokens)
    return streams.result()


with ExitStack() as stack:
    folder, gated, crowded = (
        Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(3)
    )
    _, direct = stack.enter_context(upstream(length=THINKING))
    process, url = stack.enter_context(ours(direct, folder))
    with upstream(length=400, token_s=0.02) as (_, long), ours(long, gated, 400) as (_, behind):
        # This provider has LiteLLM turn each API into Chat Completions, as thinkclock does.
        usual = {"model": "custom_openai/m", "api_key": KEY}
        routes = {"m": usual | {"api_base": direct}, "behind": usual | {"api_base": f"{behind}/v1"}}
        with litellm(routes, folder) as (_, their_url):
            for api in APIS:
                for stream in (False, True):
                    added_time(direct, [url, their_url], api, stream)
            deadlines_behind(their_url, gated)

    resident = []
    for count in (1000, 9000):
        assert not asyncio.run(spoilt_streams(url, count, 8))
        resident.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    name = "memory: {:.0f} MB after 1,000 requests, {:.0f} MB after 10,000; ratio".format(*resident)
    figure(name, resident[1] / resident[0], at_most=1.05)

    # Each stream lasts 10 s, so that all of them are open at once.
    _, slow = stack.enter_context(upstream(length=THINKING, token_s=0.5))
    _, url = stack.enter_context(ours(slow, crowded))
    spoilt = asyncio.run(spoilt_under_new_policies(url, crowded))
    reloads = httpx.get(f"{url}/health").json()["models"]["m"]["policy"]["reloads"]
    figure(f"spoilt among 200 concurrent streams, under {reloads} new policies", spoilt, at_most=0)
