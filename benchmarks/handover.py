"""What a handover is worth: SmolLM3-3B on a real vLLM, beside a timeout, the hedge and a prefill.

The model thinks once about each GSM8K task, and every arm goes on from that one trace, through the
real thinking loop. Answers are held to a JSON schema, so that none can solve its task again. The
replies are live, but the clock is modelled, since a CPU is no guide to a service's speed. The
wording is chosen on the first tasks, and the arms are compared on the others. It needs `vllm` on
the PATH.
"""

import asyncio
import json
import sys
from dataclasses import replace
from unittest.mock import patch

from scipy.stats import binomtest

from benchmarks.common import results_folder
from benchmarks.live_forms import GSM8K, SCHEMA
from tests.vllm.server import MODEL, USUAL, serve
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.models.chat import Vllm
from thinkclock.models.protocol import Control
from thinkclock.thinking import handover
from thinkclock.thinking.check import check_forcing
from thinkclock.thinking.loop import Limits

TASKS_TO_CHOOSE_ON = 20
TASKS_TO_REPORT_ON = 60
TOKEN_S = 0.02
FIRST_TOKEN_S = 0.5
DEADLINE_S = 6.6
BUDGET = Budget(260)
"""What the deadline leaves beside two first tokens and 20 tokens of answer."""
WORDINGS = {
    "bare": "Time is up. Answer now.",
    "finish": (
        "Time is up. Give your final reply to my request now, in the form that it asks for. Rely "
        "on your notes and finish from where they stop. Do not start again, and do not mention "
        "them."
    ),
    "result": (
        "Those are your own notes on my request. Reply to it now with the result that they "
        "reached, in the form that I asked for. Do not mention the notes."
    ),
}


def read_tasks():
    """Each task's request, and its gold."""
    answer_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    for line in GSM8K.read_text().splitlines()[: TASKS_TO_CHOOSE_ON + TASKS_TO_REPORT_ON]:
        row = json.loads(line)
        request = Request.of_prompt(f'{row["question"]} Reply as JSON: {{"answer": NUMBER}}.')
        gold = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
        yield replace(request, response_format=answer_format, temperature=0), gold


def succeeds(reply, gold, seconds):
    try:
        return json.loads(reply.answer)["answer"] == gold and seconds <= DEADLINE_S
    except ValueError:
        return False


class Task:
    """One task with its trace, and whether each arm is right and on time on it."""

    def __init__(self, model, limits, request, gold):
        self.model, self.limits, self.request, self.gold = model, limits, request, gold

    async def think(self):
        """For as long as a reply that is left alone could still be on time."""
        most = Budget(round((DEADLINE_S - FIRST_TOKEN_S) / TOKEN_S))
        self.trace = await self.limits.loop(self.model, self.request, most).record()

    async def cut(self, control, budget=BUDGET):
        loop = replace(self.limits, control=control).loop(self.model, self.request, budget)
        reply = await loop.run(self.trace)
        calls = 2 if reply.forced and budget.tokens else 1
        seconds = calls * FIRST_TOKEN_S + reply.usage.output_tokens * TOKEN_S
        return succeeds(reply, self.gold, seconds)

    async def timeout(self):
        if not self.trace.has_own_answer:
            return False
        seconds = FIRST_TOKEN_S + self.trace.sequel.end.output_tokens * TOKEN_S
        return succeeds(self.trace.sequel, self.gold, seconds)

    async def hedge(self):
        """A call with no thinking starts when a cut would, and the first answer to begin wins."""
        hedge_begins_at = BUDGET.tokens + FIRST_TOKEN_S / TOKEN_S
        if self.trace.has_own_answer and self.trace.tokens <= hedge_begins_at:
            return await self.timeout()
        return await self.cut(Control.HANDOVER, Budget(0))


async def for_each(tasks, work, at_once=12):
    """A few at a time, so that none waits in the server's queue until it times out."""
    slots = asyncio.Semaphore(at_once)

    async def in_turn(task):
        async with slots:
            return await work(task)

    return await asyncio.gather(*map(in_turn, tasks))


async def handed_over(tasks, wording):
    with patch.object(handover, "TIME_IS_UP", WORDINGS[wording]):
        return await for_each(tasks, lambda task: task.cut(Control.HANDOVER))


async def compare(url):
    model = Vllm(MODEL, f"{url}/v1")
    [prefill] = (await check_forcing(model, [""])).capabilities.prefills
    limits = Limits(Control.CUT, answer_tokens=24, prefill=prefill)
    tasks = [Task(model, limits, *each) for each in read_tasks()]
    await for_each(tasks, Task.think, at_once=40)
    to_choose_on, tasks = tasks[:TASKS_TO_CHOOSE_ON], tasks[TASKS_TO_CHOOSE_ON:]
    # This comes first, while the server's cache still holds the traces.
    arms = {"a prefill": await for_each(tasks, lambda task: task.cut(Control.CUT))}

    scores = {name: sum(await handed_over(to_choose_on, name)) for name in WORDINGS}
    chosen = max(scores, key=scores.get)
    print(f"Each wording, of {len(to_choose_on)} tasks: {scores}. Chosen: {chosen}.")
    arms["a handover"] = await handed_over(tasks, chosen)
    arms["the hedge"] = await for_each(tasks, Task.hedge)
    arms["a timeout"] = [await task.timeout() for task in tasks]
    await model.aclose()

    print(f"{sum(task.trace.tokens >= BUDGET.tokens for task in tasks)} of {len(tasks)} are cut.")
    for name, results in arms.items():
        low, high = binomtest(sum(results), len(results)).proportion_ci(method="wilson")
        pairs = list(zip(results, arms["a handover"], strict=True))
        print(
            f"{name}: {sum(results)} right and on time ({low:.0%} to {high:.0%}); "
            f"{pairs.count((True, False))} that a handover is not, "
            f"and {pairs.count((False, True))} the reverse"
        )


def main():
    if not GSM8K.exists():
        sys.exit(f"Skipped: {GSM8K} is not there.")
    with serve(USUAL, results_folder("handover") / "vllm.log") as url:
        asyncio.run(compare(url))


if __name__ == "__main__":
    main()
