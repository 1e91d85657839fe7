"""The report on live traffic: whether its intervals cover the truth, shadow's forecast, and scale.

The first two replay the public traces of Qwen3-8B through the real proxy, in virtual time.
"""

import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import thinkclock
from benchmarks.common import figure
from benchmarks.tuning import recordings_for
from tests.logged import Arrival, canary, feedback, poisson, text_of, through_proxy
from tests.scripted import in_virtual_time
from tests.tuned import Answering, traces

RUNS = 400
PRICE = (0.1, 0.4)
DEADLINE_S = 45


def served(recordings, arrivals, folder, server_options=None, **settings):
    log = folder / "served.jsonl"
    log.unlink(missing_ok=True)
    server = Answering(recordings, chunk_tokens=64, **server_options or {})
    return in_virtual_time(through_proxy(server, arrivals, log, **settings))


def population_of(recordings, folder):
    """What each trace gives in each arm, from the shortest trace to the longest."""
    prompts = sorted(recordings, key=lambda prompt: recordings[prompt].length)
    order = random.Random(0).sample(prompts, len(prompts))
    arrivals = [Arrival(at_s, prompt, DEADLINE_S) for at_s, prompt in enumerate(order)]
    population = {prompt: {} for prompt in prompts}
    for arm, share in (("governed", 1), ("control", 0)):
        lines = served(recordings, arrivals, folder, share=share, log_bodies=True)
        for prompt, line in zip(order, lines, strict=True):
            rows = [*recordings[prompt].steps.values(), *recordings[prompt].cuts.values()]
            answer = line["reply"]["content"].partition("\\boxed{")[2].removesuffix("}.")
            is_right = any(row.correct and row.answer == answer for row in rows)
            fields = {key: line[key] for key in ("outcome", "prompt_tokens", "output_tokens")}
            population[prompt][arm] = fields, is_right
    return list(population.values())


def check_coverage(population, folder):
    values = {
        "output_tokens": lambda fields, _: fields["output_tokens"],
        "dollars": lambda fields, _: (
            (fields["prompt_tokens"] * PRICE[0] + fields["output_tokens"] * PRICE[1]) / 1e6
        ),
        "accuracy": lambda _, is_right: is_right,
    }
    truth = {
        name: fmean(value(*task["governed"]) - value(*task["control"]) for task in population)
        for name, value in values.items()
    }
    print(f"The true differences: {truth}")
    log = folder / "canary.jsonl"
    for users, share in ((300, 0.1), (300, 0.5), (40, 0.5)):
        reports = []
        for seed in range(RUNS):
            log.write_text(text_of(canary(population, users, share, seed)))
            reports.append(thinkclock.traffic_report(log, price=PRICE).to_dict()["comparison"])
        for name, true in truth.items():
            gaps = [each[name] for each in reports if each[name] is not None]
            covered = fmean(gap["low"] <= true <= gap["high"] for gap in gaps)
            figure(f"{users} users at {share}: {name} covered", covered, at_least=0.93)


def check_forecast(recordings, folder):
    options = {"per_stream_s": 0.00025}
    for rate, times_out in ((0.1, False), (0.1, True), (0.4, True)):
        arrivals = list(poisson(recordings, 1000, rate, (20, 120)))
        shadow, governed = (
            served(recordings, arrivals, folder, options, shadow=is_shadow, times_out=times_out)
            for is_shadow in (True, False)
        )
        forecast = sum(bool(line["shadow"] and line["shadow"]["would_rescue"]) for line in shadow)
        rescued = sum(
            before["outcome"] != "on_time" and after["outcome"] == "on_time"
            for before, after in zip(shadow, governed, strict=True)
        )
        callers = "time out" if times_out else "wait"
        name = f"{rate} a second, callers {callers}: {forecast} forecast, {rescued} rescued; error"
        figure(name, abs(forecast / rescued - 1), at_most=0.15)


def write_long_log(path, lines, template):
    """The proxy's own lines, with ids, sessions and arms of their own, and 5% feedback."""
    draw = random.Random(0)
    around = [json.dumps(each | {"id": "@", "reply_id": "@", "session": "@"}) for each in template]
    with path.open("w") as file:
        for number in range(lines):
            if number % 20 == 19:
                file.write(json.dumps(feedback(f"{number - 1:032x}", correct=True)) + "\n")
                continue
            parts = draw.choice(around).split("@")
            names = (
                f"{number:032x}",
                f"chatcmpl-{number:032x}",
                f"{draw.getrandbits(20):013x}",
                "\n",
            )
            file.write("".join(part + name for part, name in zip(parts, names, strict=True)))


BARE_SCAN = """
import polars as pl
sums = pl.col("prompt_tokens", "output_tokens").sum()
scan = pl.scan_ndjson(sys.argv[1]).group_by("arm")
scan.agg(pl.len(), (pl.col("outcome") == "on_time").sum(), sums).collect(engine="streaming")
"""
"""The sums of `arms`, with none of the intervals, feedback or checks."""
WHOLE_REPORT = f"import thinkclock; thinkclock.traffic_report(sys.argv[1], price={PRICE}).to_dict()"


def alone(program, path):
    """The seconds and the peak gigabytes of a program, in a process that imports nothing else."""
    command = [sys.executable, "-c", f"import sys\n{program}", path]
    started_s = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started_s, usage.ru_maxrss / 1e6


def check_scale(folder):
    recordings = traces(0)
    template = served(recordings, list(poisson(recordings, 50, 1, (3, 9))), folder, share=0.5)
    log = folder / "long.jsonl"
    seconds = {}
    for lines in (2_000_000, 10_000_000):
        write_long_log(log, lines, template)
        bare_s, _ = alone(BARE_SCAN, log)
        seconds[lines], peak_gb = alone(WHOLE_REPORT, log)
        print(f"{lines:,} lines, {log.stat().st_size / 1e9:.1f} GB: {seconds[lines]:.1f} s")
        figure("  over a bare Polars scan", seconds[lines] / bare_s, at_most=2)
        figure("  peak GB", peak_gb, at_most=1)
    figure(
        "Five times the lines take this many times as long",
        seconds[10_000_000] / seconds[2_000_000],
    )


def main():
    logging.getLogger("thinkclock").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        check_scale(folder)
        recordings = recordings_for("qwen3-8b")
        check_forecast(recordings, folder)
        check_coverage(population_of(recordings, folder), folder)


if __name__ == "__main__":
    main()
