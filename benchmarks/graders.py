"""The default grader beside two that we did not write: how often it is right, and how fast.

Usage: make bench ONLY=graders. The real replies are read from the folder that
THINKCLOCK_PUBLIC_DATA names, and are left out without it.
"""

import asyncio
import json
import logging
import re
import statistics
import time

import math_verify
from inspect_ai.scorer._common import match_str

from benchmarks import traces
from benchmarks.common import figure
from tests.tasks.replies import RIGHT, WRONG
from thinkclock.core.chat import Request
from thinkclock.core.tasks import FinalAnswer, Task
from thinkclock.tasks.graders import load_grader
from thinkclock.tasks.graders.built_in import kind_of

CUT_AT_TOKENS = 512
PATHOLOGICAL = {
    "a tower of powers": r"\boxed{9^{9^{9^{9}}}}",
    "a huge factorial": r"\boxed{(10^{9})!}",
    "open boxes": "\\boxed{" * 100_000,
    "open brackets": "\\(" * 300_000,
    "digits": "9" * 1_000_000,
    "a sum": "1+" * 500_000,
    "bold and phrases": "**the answer is $" * 50_000,
    "denied letters": "not **B** " * 100_000,
    "a list": "1," * 500_000,
    "checks": "1. Check. " * 100_000,
    "an open fence": "```" + "\n" * 100_000,
    "myriads": "答案是" + "1万" * 300_000,
    "separators": "Die Antwort ist " + "1.234, " * 100_000,
    "line breaks": "\n" * 1_000_000 + "7",
}
grade = load_grader("auto")


def task_of(gold, question="?"):
    return Task("t", Request.of_prompt(question), gold)


def inspects_match(reply, gold):
    return match_str(reply, gold, numeric=True)[1]


def math_verify_alone(reply, gold):
    return math_verify.verify(math_verify.parse(f"${gold}$"), math_verify.parse(reply))


def real_replies(folder):
    """Sets of (answer, task, the plain gold, whether it is right) on GSM8K."""

    def lines(name):
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    problems = lines("gsm8k_test_300.jsonl")
    solutions = []
    for problem in problems:
        working, gold = problem["answer"].split("\n#### ")
        task = task_of(problem["answer"], problem["question"])
        solutions.append((FinalAnswer(re.sub("<<.*?>>", "", working)), task, gold, True))
    replies = []
    for row in lines("measured_smollm3_replies.jsonl"):
        _, task, gold, _ = solutions[int(row["task"].removeprefix("gsm8k-"))]
        answer = FinalAnswer(row["reply"], is_cut_off=row["output_tokens"] >= CUT_AT_TOKENS)
        replies.append((answer, task, gold, bool(row["correct"])))
    return {"SmolLM3's replies": replies, "GSM8K's solutions, less the last line": solutions}


async def compare(name, cases):
    times_ms = []
    agreed = {"thinkclock": 0, "Inspect's match": 0, "math-verify alone": 0}
    for answer, task, gold, is_right in cases:
        started_s = time.perf_counter()
        ours = await grade(answer, task)
        times_ms.append((time.perf_counter() - started_s) * 1000)
        agreed["thinkclock"] += ours.correct == is_right
        agreed["Inspect's match"] += inspects_match(answer.text, gold) == is_right
        agreed["math-verify alone"] += math_verify_alone(answer.text, gold) == is_right
    print(f"{name}: of {len(cases)} labels, these agree: {agreed}")
    figure("  median ms a reply", statistics.median(times_ms), at_most=5)


def own_cases(kind):
    cases = []
    for labelled, is_right in ((RIGHT, True), (WRONG, False)):
        for gold, reply, *question in labelled:
            task = task_of(gold, *question)
            if kind_of(task) == kind:
                cases.append((FinalAnswer(reply), task, gold, is_right))
    return cases


async def worst_time_s(reply):
    worst_s = 0.0
    for gold in ("7", r"\sqrt{2}", "B", "Paris", '{"a": 1}'):
        started_s = time.perf_counter()
        try:
            await grade(FinalAnswer(reply), task_of(gold))
        except TimeoutError:
            print(f"  (stopped at the limit, against {gold})")
        worst_s = max(worst_s, time.perf_counter() - started_s)
    return worst_s


async def main():
    logging.disable()
    await grade(FinalAnswer("$x + 3$"), task_of("2 + x"))  # starts math-verify's process
    if traces.FOLDER.is_dir():
        for name, cases in real_replies(traces.FOLDER).items():
            await compare(name, cases)
    await compare("Our own cases, numbers", own_cases("number"))
    await compare("Our own cases, expressions", own_cases("math"))
    for name, reply in PATHOLOGICAL.items():
        figure(f"seconds on {name}", await worst_time_s(reply), at_most=10)


asyncio.run(main())
