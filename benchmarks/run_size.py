"""The memory and disk that a run of a realistic size takes: 16,000 tokens an attempt, 8 budgets.

No model would write 32 million tokens in a benchmark's time. So one attempt is measured on a
stand-in that writes about 4 characters a token at a jittery pace, and its records are stored
under every task. The commands that then read the run are the real ones.
"""

import asyncio
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

import thinkclock
from benchmarks.common import figure, upstream
from tests.scripted import in_virtual_time
from thinkclock.core.records import GradeRecord
from thinkclock.core.reply import End
from thinkclock.formats.runs.folder import read_run
from thinkclock.models.protocol import Answer, Model, Thinking
from thinkclock.models.providers import ModelSpec
from thinkclock.run.log import start_or_resume
from thinkclock.run.task_sets import load_tasks

TOKENS = 16_000
BUDGETS = "0,250,500,1000,2000,4000,8000,16000"
ATTEMPTS = 4
ANSWER_TOKENS = 100


class Verbose(Model):
    """Thinks until it is stopped, at about 20 ms a token."""

    name = "m"

    async def stream(self, call):
        rng = random.Random(0)
        thinking = call.thought is None
        tokens = call.request.max_tokens if thinking else ANSWER_TOKENS
        for _ in range(tokens):
            await asyncio.sleep(rng.lognormvariate(-4, 0.3))
            text = " " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 5)))
            yield Thinking(text, 1) if thinking else Answer(text, 1)
        yield End(prompt_tokens=100, output_tokens=tokens)


def write_tasks(path, count):
    tasks = [{"prompt": f"need 1 say {n}", "answer": n} for n in range(count)]
    path.write_text(json.dumps(tasks))
    return path


def measure_one_attempt(folder):
    tasks = write_tasks(folder / "one.json", 1)
    flags = {"tasks": tasks, "budgets": BUDGETS, "attempts": 1, "check": False}
    with (
        patch.object(ModelSpec, "open", lambda _: Verbose()),
        patch.object(asyncio, "run", in_virtual_time),
    ):
        return read_run(thinkclock.measure("vllm:m", out=folder / "one", **flags).path)


def store_many(sample, out, tasks_file):
    """A run with the sample's records under every attempt, stopped before its last trials."""
    [[trace_entry]] = sample.traces.values()
    trace = sample.load(trace_entry)
    trials = [(sample.load(entry), entry.facts.verdict) for entry in sample.trials.values()]
    tasks = load_tasks(str(tasks_file), None, 0).tasks
    with start_or_resume(out, sample.config, tasks) as log:
        log.append(sample.check)
        for task in tasks:
            for attempt in range(ATTEMPTS):
                log.append(replace(trace, task=task.id, attempt=attempt))
                if task is tasks[-1]:
                    continue
                verdicts = []
                for trial, verdict in trials:
                    copy = replace(trial, task=task.id, attempt=attempt)
                    log.append(copy)
                    verdicts.append((copy.key, verdict))
                log.append(GradeRecord(grader="auto", verdicts=verdicts))


def peak_mb_and_seconds(*words):
    started = time.perf_counter()
    command = [sys.executable, "-m", "thinkclock", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024 / 1e6, time.perf_counter() - started


def costs(sample, folder, url, attempts):
    """Each command's peak memory and time on a run of that many attempts; and the run's bytes."""
    out = folder / f"run-{attempts}"
    tasks = write_tasks(folder / f"{attempts}.json", attempts // ATTEMPTS)
    store_many(sample, out, tasks)
    same_command = ["measure", "--model", "vllm:m", "--base-url", url, "--budgets", BUDGETS]
    same_command += ["--tasks", tasks, "--attempts", ATTEMPTS, "--out", out]
    by_command = {
        "resume": peak_mb_and_seconds(*same_command),
        "plan": peak_mb_and_seconds("plan", out, "--deadline", "60s"),
        "show": peak_mb_and_seconds("show", out),
    }
    assert len(read_run(out).trials) == 8 * attempts
    return by_command, sum(path.stat().st_size for path in out.iterdir())


with tempfile.TemporaryDirectory() as name, upstream() as (_, url):
    folder = Path(name)
    sample = measure_one_attempt(folder)
    # What a command takes on next to no run is Python's and its libraries', and is set apart.
    least = 2 * ATTEMPTS
    baseline, _ = costs(sample, folder, url, least)
    for attempts in (200, 2000):
        by_command, size = costs(sample, folder, url, attempts)
        print(f"{attempts:,} attempts: {size / 1e6:.0f} MB on disk")
        figure("  bytes a token", size / (attempts * TOKENS), at_most=12)
        for command, (peak_mb, seconds) in by_command.items():
            base_mb = baseline[command][0]
            label = f"  {command}: {seconds:.1f} s, {peak_mb:.0f} MB against {base_mb:.0f}"
            added_mb = (peak_mb - base_mb) / (attempts - least)
            figure(f"{label}; MB added by an attempt", added_mb, at_most=0.3)
