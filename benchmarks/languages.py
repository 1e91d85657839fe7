"""The default grader on SmolLM3-3B's replies to the same tasks in seven languages.

`languages.jsonl` holds those replies, each with a model's label of whether it is right. With
`--ask`, this asks a real vLLM anew, and prints replies that have yet to be labelled. The tasks are
model-written, and their answers have decimals, thousands or a sign.
"""

import asyncio
import json
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.common import figure, results_folder
from tests.scripted import one_call
from tests.vllm.server import MODEL, USUAL, serve
from thinkclock.core.chat import Request
from thinkclock.core.tasks import FinalAnswer, Task
from thinkclock.models.chat import Vllm
from thinkclock.tasks.graders import load_grader

REPLIES = Path(__file__).with_name("languages.jsonl")


def rows():
    return [json.loads(line) for line in REPLIES.read_text().splitlines()]


async def ask(url):
    model = Vllm(MODEL, f"{url}/v1")

    async def answered(row):
        request = replace(
            Request.of_prompt(row["prompt"]),
            max_tokens=220,
            temperature=0,
            extra={"chat_template_kwargs": {"enable_thinking": False}},
        )
        reply = await one_call(model, request)
        return row | {"reply": reply.answer, "cut_off": reply.finish == "length", "right": None}

    for row in await asyncio.gather(*map(answered, rows())):
        print(json.dumps(row, ensure_ascii=False))
    await model.aclose()


async def compare():
    grade = load_grader("auto")
    agreed, asked, times_ms = Counter(), Counter(), []
    wrong_passed = ambiguous = 0
    for row in rows():
        task = Task("t", Request.of_prompt(row["prompt"]), row["answer"])
        started_s = time.perf_counter()
        verdict = await grade(FinalAnswer(row["reply"], is_cut_off=row["cut_off"]), task)
        times_ms.append((time.perf_counter() - started_s) * 1000)
        asked[row["language"]] += 1
        agreed[row["language"]] += verdict.correct == row["right"]
        wrong_passed += verdict.correct and not row["right"]
        ambiguous += verdict.ambiguous
        if verdict.correct != row["right"]:
            print(f"Read {verdict.extracted!r} for {row['answer']} in: {row['reply'][-150:]!r}")
    for language, count in asked.items():
        print(f"{language}: {agreed[language]} of {count} agree")
    wrong = sum(not row["right"] for row in rows())
    print(f"{agreed.total()} of {asked.total()} agree; {wrong} are wrong, {ambiguous} ambiguous")
    figure("wrong replies that pass", wrong_passed, at_most=0)
    figure("median ms a reply", statistics.median(times_ms), at_most=5)


if __name__ == "__main__":
    if "--ask" in sys.argv:
        with serve(USUAL, results_folder("languages") / "vllm.log") as url:
            asyncio.run(ask(url))
    else:
        asyncio.run(compare())
