"""Does confidence tell changed answers from unchanged ones, in prose, a schema and a tool call?

SmolLM3-3B on a real vLLM answers the same GSM8K tasks in each form, under `measure --probes`. A
probe has changed if the reply that the model gave after all its thinking says something else. It
also writes the traces that the demo replays, and needs `vllm` on the PATH.
"""

import asyncio
import json
import sys
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import mannwhitneyu

import thinkclock
from benchmarks.common import results_folder
from benchmarks.traces import FOLDER
from tests.vllm.server import MODEL, USUAL, serve
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.runs.folder import read_run
from thinkclock.govern.audit import commits_to
from thinkclock.run.measure import measurement
from thinkclock.run.task_sets import load_tasks

GSM8K = FOLDER / "gsm8k_test_300.jsonl"
TASKS = 32
MOST_THINKING = 640
SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "number"}},
    "required": ["answer"],
    "additionalProperties": False,
}
SUBMIT = {"name": "submit_answer", "description": "Submit the final answer.", "parameters": SCHEMA}


class Seen(NamedTuple):
    """One probe."""

    thinking_tokens: int
    confidence: float
    has_changed: bool


def tasks_in_each_form():
    for number, line in enumerate(GSM8K.read_text().splitlines()[:TASKS]):
        row = json.loads(line)
        question = row["question"]
        gold = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
        yield {"scenario": "prose", "id": number, "prompt": question, "answer": str(gold)}
        yield {
            "scenario": "schema",
            "id": number,
            "prompt": f'{question} Reply as JSON: {{"answer": NUMBER}}.',
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": SCHEMA},
            },
            "answer": json.dumps({"answer": gold}),
        }
        yield {
            "scenario": "tools",
            "id": number,
            "prompt": f"{question} Give the answer by calling submit_answer.",
            "tools": [{"type": "function", "function": SUBMIT}],
            "tool_choice": "required",
            "answer": json.dumps({"name": SUBMIT["name"], "arguments": {"answer": gold}}),
        }


def answer_of(record):
    calls = tuple(call.as_call() for call in record.tool_calls)
    return FinalAnswer(record.answer, calls, record.finish == "length")


async def probes_by_trace(run, scenario, requests):
    """Each trace's probes before its end, each compared with the trace's own reply."""
    finals = {key.task: run.load(each) for key, each in run.trials.items() if key[0] == scenario}
    traces = defaultdict(list)
    for key, entry in run.probes.items():
        probe = run.load(entry)
        if (
            key.scenario != scenario
            or probe.budget >= run.traces[probe.attempt_key][-1].facts.tokens
        ):
            continue
        request = requests[scenario, key.task]
        agrees = await commits_to(answer_of(finals[key.task]), answer_of(probe), request)
        traces[key.task].append(Seen(probe.budget, probe.confidence or 0.0, not agrees))
    return [sorted(probes) for probes in traces.values()], [
        each.facts for key, each in run.trials.items() if key.scenario == scenario
    ]


def auroc(traces):
    """The chance that an unchanged probe is surer than a changed one."""
    probes = [probe for trace in traces for probe in trace]
    same = [each.confidence for each in probes if not each.has_changed]
    changed = [each.confidence for each in probes if each.has_changed]
    return mannwhitneyu(same, changed).statistic / len(same) / len(changed)


def report(scenario, traces, finals):
    probes = [probe for trace in traces for probe in trace]
    draw = np.random.default_rng(0)
    resampled = [
        auroc([traces[i] for i in draw.integers(len(traces), size=len(traces))])
        for _ in range(1000)
    ]
    low, high = np.percentile(resampled, [2.5, 97.5])
    print(
        f"{scenario}: {sum(each.verdict.correct for each in finals)} of {len(finals)} right; "
        f"{sum(each.has_changed for each in probes)} of {len(probes)} probes changed; "
        f"AUROC {auroc(traces):.2f} (95% bootstrap over tasks, {low:.2f} to {high:.2f})"
    )
    for threshold in (0.999, 0.99, 0.95):
        sure = [[each for each in trace if each.confidence > threshold] for trace in traces]
        stops = [each[0] for each in sure if each]
        changed = sum(each.has_changed for each in stops)
        print(f"  above {threshold}: {len(stops)} stop, of which {changed} change")


def demo_traces(probed, off):
    """The demo's table: each structured task's answer with thinking off, and after each step."""
    with_none = off.table.with_columns(answer_tokens="output_tokens", thinking_tokens=0)
    columns = (
        pl.format("{}-{}", "scenario", "task").alias("trace"),
        pl.col("thinking_tokens").cast(pl.Int64),
        "correct",
        pl.col("answer_tokens").cast(pl.Int64),
    )
    after_steps = probed.probes.filter(pl.col("scenario") != "prose")
    rows = pl.concat([with_none.select(columns), after_steps.select(columns)])
    return rows.sort("trace", "thinking_tokens")


def main():
    if not GSM8K.exists():
        sys.exit(f"Skipped: {FOLDER} does not hold GSM8K.")
    folder = results_folder("live-forms")
    tasks = folder / "tasks.jsonl"
    tasks.write_text("".join(json.dumps(task) + "\n" for task in tasks_in_each_form()))
    measurement.SINGLE_STREAM_TASKS = 0  # no time is read here, and one stream alone is slow
    with serve(USUAL, folder / "vllm.log") as url:
        measure = partial(
            thinkclock.measure,
            model=f"vllm:{MODEL}",
            base_url=f"{url}/v1",
            answer_tokens=400,
            attempts=1,
            concurrency=48,
        )
        probed = measure(tasks=tasks, budgets=[MOST_THINKING], probes=True, out=folder / "run")
        structured = [task for task in tasks_in_each_form() if task["scenario"] != "prose"]
        off = measure(tasks=structured, budgets=[0], endings="full", out=folder / "off")
    demo_traces(probed, off).write_csv(folder / "traces.csv")
    run = read_run(folder / "run")
    requests = {task.key: task.request for task in load_tasks(tasks, None, 0).tasks}
    for scenario in ("prose", "schema", "tools"):
        report(scenario, *asyncio.run(probes_by_trace(run, scenario, requests)))


if __name__ == "__main__":
    main()
