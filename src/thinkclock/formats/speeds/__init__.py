"""Serving speed from the results of benchmark tools. Each tool has a module here."""

from collections import Counter
from pathlib import Path

from thinkclock.core.clocks import Speed
from thinkclock.core.errors import InputError, listed
from thinkclock.formats.files import json_records, laid_out_as, read_text
from thinkclock.formats.request_log import request_log_at
from thinkclock.formats.speeds import guidellm, llama_bench, logged, vllm

_FASTEST_TOKEN_S = 1e-5
"""No server writes 100,000 tokens a second for one request. Below this, none were timed."""


def read_speeds(path: Path) -> list[Speed]:
    """One speed for each load that a benchmark ran, or for each model in a request log."""
    log = request_log_at(str(path))
    if log is not None:
        return _streamed(logged.speeds(log), path)
    text = read_text(path)
    with laid_out_as("a serving benchmark", path):
        speeds = _speeds_in(text, path)
    if not speeds:
        raise InputError(
            f"`speed`: {path} holds no timed generation; supply the JSON of vllm bench serve "
            "--save-result, SGLang's bench_serving, GuideLLM or llama-bench -o json, or state it "
            'as `latency="20ms"`.'
        )
    return _streamed(_with_distinct_loads(speeds), path)


def _speeds_in(text: str, path: Path) -> list[Speed]:
    """The speeds in a file's text, or none if no known tool wrote it."""
    opening = text.lstrip()[:1]
    # Printed output may open with "[", as a log's lines do, but JSON may also quote the heading.
    if vllm.HEADING in text and opening != "{":
        runs = vllm.printed_runs(text)
    elif opening in ("{", "["):
        runs = [record for _, record in json_records(text, path)]
    else:
        runs = []
    if not runs or not all(isinstance(run, dict) for run in runs):
        return []

    keys = runs[0].keys()
    if "benchmarks" in keys:
        return guidellm.speeds(runs[0]["benchmarks"])
    if "avg_ts" in keys:
        return llama_bench.speeds(runs)
    if "mean_ttft_ms" in keys or "mean_tpot_ms" in keys:
        return vllm.speeds(runs, path)
    return []


def _streamed(speeds: list[Speed], path: Path) -> list[Speed]:
    """The speeds that time each token.

    Where replies came whole, or had one token, the tools report a time per token of 0. To plan
    with that would make all thinking free.
    """
    timed = [speed for speed in speeds if speed.per_token.median_s >= _FASTEST_TOKEN_S]
    if not timed:
        raise InputError(
            f"`speed`: {path} gives a time per token of 0; run the benchmark with streaming, and "
            "with replies of more than one token."
        )
    left_out = [speed.load for speed in speeds if speed not in timed]
    if left_out:
        caveat = f"{timed[0].caveat} Loads that timed no tokens are left out: {listed(left_out)}."
        timed[0] = timed[0]._replace(caveat=caveat.strip())
    return timed


def _with_distinct_loads(speeds: list[Speed]) -> list[Speed]:
    """The speeds, with the repeats of a load numbered: 10/s, 10/s #2 and so on."""
    seen: Counter[str] = Counter()
    distinct = []
    for speed in speeds:
        seen[speed.load] += 1
        if seen[speed.load] > 1:
            speed = speed._replace(load=f"{speed.load} #{seen[speed.load]}")
        distinct.append(speed)
    return distinct
