"""SmolLM3-3B on a real vLLM: what a cut costs, and a planned policy on new tasks.

It needs `vllm` on the PATH. The policy is fitted to the run in `vllm-gsm8k`, which has the first
40 tasks of GSM8K's test set, and serves the ones after those.
"""

import asyncio
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import httpx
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

    Returns the time of a token. Each request is new, so that the cache holds only its own thought.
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

    token_s = median(tokens_s)
    print(f"A token takes {token_s:.2f} s.")
    for name, seconds in waits_s.items():
        print(f"Wait for the answer, by {name}: " + ", ".join(f"{each:.2f} s" for each in seconds))
    figure("A cut's wait over that of vLLM's budget", sum(waits_s["cut"]) / sum(waits_s["budget"]))
    return token_s


async def serve_new_tasks(url, token_s, folder):
    """Plan on the stored run, and send new tasks through the proxy, all at once."""
    shortest_s, longest_s = (round(tokens * token_s) for tokens in (250, 600))
    policy = folder / "policy.json"
    deadlines = f"{shortest_s}s..{longest_s}s"
    thinkclock.plan(RUN, deadline=deadlines, latency=f"{token_s:.3f}s").save_policy(policy)
    tasks = load_tasks(str(GSM8K), 40 + SERVED_TASKS, seed=0).tasks[40:]
    grader = load_grader("auto")

    async def ask(client, task, deadline_s):
        started_s = time.perf_counter()
        headers = {"X-Deadline": f"{deadline_s}s"}
        body = {"messages": task.request.messages}
        reply = (await client.post("/v1/chat/completions", json=body, headers=headers)).json()
        seconds = time.perf_counter() - started_s
        if "error" in reply:
            print(f"Within {deadline_s:.0f} s: {reply['error']['message']}")
            return False, False
        grade = await grader(FinalAnswer(reply["choices"][0]["message"]["content"]), task)
        facts = reply["thinkclock"]
        print(
            f"Within {deadline_s:.0f} s: {seconds:.0f} s, {facts['thinking_tokens']} tokens of "
            f"thinking, stopped by {facts['stopped_by']}, {'right' if grade.correct else 'wrong'}"
        )
        return seconds <= deadline_s, grade.correct

    step_s = (longest_s - shortest_s) / (len(tasks) - 1)
    flags = ["--model", f"vllm:{MODEL}", "--base-url", f"{url}/v1", "--policy", policy]
    with serve_command(*flags) as (address, _):
        eventually(lambda: not is_checking(address), 600)
        async with httpx.AsyncClient(base_url=address, timeout=None) as client:
            asking = (ask(client, task, shortest_s + n * step_s) for n, task in enumerate(tasks))
            outcomes = await asyncio.gather(*asking)
    on_time = sum(is_on_time for is_on_time, _ in outcomes)
    print(f"Of {len(tasks)}: {on_time} on time, {sum(map(all, outcomes))} right and on time.")


if __name__ == "__main__":
    compare_chunk_sizes()
    if not (shutil.which("vllm") or RUNNING_SERVER in os.environ) or not GSM8K.exists():
        print("The rest is skipped: it needs vllm on the PATH, and GSM8K.")
        sys.exit()
    folder = results_folder("vllm")
    with serve(USUAL, folder / "vllm.log") as url:
        token_s = asyncio.run(compare_waits(url))
        asyncio.run(serve_new_tasks(url, token_s, folder))
