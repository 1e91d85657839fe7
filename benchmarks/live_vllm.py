"""SmolLM3-3B on a real vLLM: what a cut costs, and a planned policy on new tasks, also under load.

It needs `vllm` on the PATH. The policy is fitted to the run in `vllm-gsm8k`, which has the first
40 tasks of GSM8K's test set, and serves the ones after those.
"""

import asyncio
import os
import shutil
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import thinkclock
from benchmarks.common import figure, results_folder
from benchmarks.traces import FOLDER
from tests.real_servers import is_checking, serve_command
from tests.scripted import eventually
from tests.thinking.test_chunk_sizes import probed_thoughts
from tests.vllm.server import MODEL, RUNNING_SERVER, USUAL, serve
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.runs.folder import read_run
from thinkclock.models.providers import ModelSpec
from thinkclock.run.task_sets import load_tasks
from thinkclock.tasks.graders import load_grader
from thinkclock.thinking.calls import Calls
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.rules import TokenCap

RUN = Path(__file__).with_name("vllm-gsm8k")
GSM8K = FOLDER / "gsm8k_test_300.jsonl"
CUT_AT = (12, 20, 28, 36)
"""The cache holds whole blocks, so what a cut costs depends on where in a block it falls."""
SERVED_TASKS = 12
DEADLINES_IN_TOKENS = (250, 500)
UNANNOUNCED_STREAMS = 32
OWN_BUDGET_SHARE = 0.8
"""The share of its deadline that a request under vLLM's budget is given to think in."""


def compare_chunk_sizes():
    """Are the run's traces probed at the same steps, whatever the size of their chunks?"""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    run = read_run(RUN)
    traces = []
    for entries in run.traces.values():
        text = run.load(entries[-1]).text
        starts = [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]
        traces.append([text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)])
    for size in (4, 16):
        same = at_steps = probes = 0
        for tokens in traces:
            thoughts = probed_thoughts(tokens, size, sure_from=200)
            same += thoughts == probed_thoughts(tokens, 1, sure_from=200)
            at_steps += sum(each.endswith("\n\n") or each == "".join(tokens) for each in thoughts)
            probes += len(thoughts)
        print(
            f"{size} tokens a chunk: {same} of {len(traces)} traces get the same probes as at 1, "
            f"and {at_steps} of {probes} probes are at the end of a step or of the trace"
        )


async def compare_waits(url):
    """The wait from the last token of thinking to the first of the answer, both ways.

    Each request is new, so that the cache holds only its own thought.
    """
    model = ModelSpec(f"vllm:{MODEL}", f"{url}/v1").open()
    waits_s = {"cut": [], "budget": []}
    tokens_s = []
    for number, tokens in enumerate(CUT_AT):
        # vLLM counts the line break after the opening tag, which we do not.
        settings = {
            "cut": LoopSettings(cutoff=TokenCap(tokens)),
            "budget": LoopSettings(server_budget=Budget(tokens + 1)),
        }
        for factor, name in enumerate(settings, start=13):
            question = [{"role": "user", "content": f"What is {factor} times {21 + number}?"}]
            request = Request(question, max_tokens=tokens + 8, temperature=0)
            calls = Calls()
            reply = await ThinkingLoop(model, request, settings[name]).run(calls=calls)
            first, *_, last = calls.thinking.chunks
            waits_s[name].append(reply.usage.first_answer_s - last.at_s)
            tokens_s.append((last.at_s - first.at_s) / (last.tokens - first.tokens))
    await model.aclose()

    print(f"A token takes {median(tokens_s):.2f} s.")
    for name, seconds in waits_s.items():
        print(f"Wait for the answer, by {name}: " + ", ".join(f"{each:.2f} s" for each in seconds))
    figure("A cut's wait over that of vLLM's budget", sum(waits_s["cut"]) / sum(waits_s["budget"]))


async def complete(client, body, **options):
    return (await client.post("/v1/chat/completions", json=body, **options)).json()


async def through_proxy(client, task, deadline_s):
    body = {"messages": task.request.messages}
    return await complete(client, body, headers={"X-Deadline": f"{deadline_s}s"})


async def by_own_budget(client, token_s, task, deadline_s):
    """vLLM's budget, for the speed that was timed, with a timeout.

    A grammar holds its answer to the few tokens that a brief ending takes.
    """
    body = {
        "messages": task.request.messages,
        "thinking_token_budget": int(OWN_BUDGET_SHARE * deadline_s / token_s),
        "structured_outputs": {"regex": r"The answer is \\boxed\{[0-9]{1,9}\}"},
    }
    try:
        async with asyncio.timeout(deadline_s):
            return await complete(client, body)
    except TimeoutError:
        return {"error": {"message": "timed out"}}


async def serve_tasks(name, ask, tasks, deadlines_s):
    """Send the tasks all at once, with deadlines spread over a range, and print how they ended."""
    grader = load_grader("auto")

    async def one(task, deadline_s):
        started_s = time.perf_counter()
        reply = await ask(task, deadline_s)
        seconds = time.perf_counter() - started_s
        if "error" in reply:
            print(f"{name}, within {deadline_s:.0f} s: {reply['error']['message']}")
            return False, False
        answer = reply["choices"][0]["message"]["content"] or ""
        grade = await grader(FinalAnswer(answer), task)
        print(
            f"{name}, within {deadline_s:.0f} s: {seconds:.0f} s, "
            f"{reply['usage']['completion_tokens']} tokens, {'right' if grade.correct else 'wrong'}"
        )
        return seconds <= deadline_s, grade.correct

    outcomes = await asyncio.gather(*map(one, tasks, np.linspace(*deadlines_s, len(tasks))))
    on_time = sum(is_on_time for is_on_time, _ in outcomes)
    right = sum(map(all, outcomes))
    print(f"{name}: of {len(tasks)}, {on_time} on time, {right} right and on time.", flush=True)


async def write_stories(client, streams, tokens):
    """Keep the server busy with so many streams. Returns the seconds that they took."""
    body = {"messages": [{"role": "user", "content": "Tell a story."}], "ignore_eos": True}
    started_s = time.perf_counter()
    await asyncio.gather(*(complete(client, body | {"max_tokens": tokens}) for _ in range(streams)))
    return time.perf_counter() - started_s


async def token_time(client, streams):
    """The seconds of a token among so many streams, apart from reading their prompts."""
    await write_stories(client, streams, 1)  # which puts the prompt in the cache
    return (await write_stories(client, streams, 25) - await write_stories(client, streams, 1)) / 24


@asynccontextmanager
async def planned_proxy(url, deadlines_s, token_s, folder):
    """A client of a proxy whose policy was planned on the stored run."""
    policy = folder / "policy.json"
    deadlines = "{:.0f}s..{:.0f}s".format(*deadlines_s)
    thinkclock.plan(RUN, deadline=deadlines, latency=f"{token_s:.3f}s").save_policy(policy)
    flags = ["--model", f"vllm:{MODEL}", "--base-url", f"{url}/v1", "--policy", policy]
    with serve_command(*flags) as (address, _):
        eventually(lambda: not is_checking(address), 600)
        async with httpx.AsyncClient(base_url=address, timeout=None) as client:
            yield client


async def serve_new_tasks(url, tasks, folder):
    """The main job's last steps: plan on the stored run, and serve tasks that it did not have."""
    async with httpx.AsyncClient(base_url=url, timeout=None) as vllm:
        token_s = await token_time(vllm, len(tasks))
    print(f"Among {len(tasks)} streams, a token takes {token_s:.2f} s.")
    deadlines_s = [tokens * token_s for tokens in DEADLINES_IN_TOKENS]
    async with planned_proxy(url, deadlines_s, token_s, folder) as proxy:
        await serve_tasks("The proxy", partial(through_proxy, proxy), tasks, deadlines_s)


async def serve_under_load(url, tasks, folder):
    """Both ways at once, on the same tasks, while a client that neither knows of joins in."""
    async with httpx.AsyncClient(base_url=url, timeout=None) as vllm:
        token_s = await token_time(vllm, 2 * len(tasks))
        print(f"Among {2 * len(tasks)} streams, a token takes {token_s:.2f} s.")
        deadlines_s = [tokens * token_s for tokens in DEADLINES_IN_TOKENS]

        async def second_client():
            await asyncio.sleep(deadlines_s[0] / 4)
            await write_stories(vllm, UNANNOUNCED_STREAMS, max(DEADLINES_IN_TOKENS))

        async with planned_proxy(url, deadlines_s, token_s, folder) as proxy:
            ways = {
                "The proxy": partial(through_proxy, proxy),
                "vLLM's budget": partial(by_own_budget, vllm, token_s),
            }
            loading = asyncio.create_task(second_client())
            await asyncio.gather(*(serve_tasks(*way, tasks, deadlines_s) for way in ways.items()))
            loading.cancel()


if __name__ == "__main__":
    compare_chunk_sizes()
    if not (shutil.which("vllm") or RUNNING_SERVER in os.environ) or not GSM8K.exists():
        print("The rest is skipped: it needs vllm on the PATH, and GSM8K.")
        sys.exit()
    folder = results_folder("vllm")
    new_tasks = load_tasks(str(GSM8K), 40 + 2 * SERVED_TASKS, seed=0).tasks[40:]
    with serve(USUAL, folder / "vllm.log") as url:
        asyncio.run(compare_waits(url))
        asyncio.run(serve_new_tasks(url, new_tasks[:SERVED_TASKS], folder))
        asyncio.run(serve_under_load(url, new_tasks[SERVED_TASKS:], folder))
