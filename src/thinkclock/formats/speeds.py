"""Serving speed from `vllm bench serve`, GuideLLM and llama-bench."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinkclock.core.errors import InputError
from thinkclock.core.speeds import Speed, Spread
from thinkclock.formats.files import laid_out_as, read_text
from thinkclock.formats.tables import json_records

_CONSOLE_HEADING = "Serving Benchmark Result"
_CONSOLE_KEYS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Request rate configured (RPS)": "request_rate",
    "Maximum request concurrency": "max_concurrency",
}
_LLAMA_SETTINGS = ("model_filename", "n_threads", "n_gpu_layers", "n_batch", "n_ubatch", "type_k")


def read_speeds(path: Path) -> list[Speed]:
    """One speed for each load in the file."""
    text = read_text(path)
    with laid_out_as("a serving benchmark", path):
        if _CONSOLE_HEADING in text and not text.lstrip().startswith("{"):
            runs: list[Any] = list(map(_console_run, text.split(_CONSOLE_HEADING)[1:]))
        elif text.lstrip().startswith(("{", "[")):
            runs = [record for _, record in json_records(text, path)]
        else:
            runs = []
        keys = runs[0].keys() if runs else set()
        if "benchmarks" in keys:
            speeds = list(_guidellm(runs[0]["benchmarks"]))
        elif "avg_ts" in keys:
            speeds = list(_llama_bench(runs))
        else:
            speeds = list(_vllm(runs)) if "mean_ttft_ms" in keys else []
    if not speeds:
        raise InputError(
            f"--speed: {path} holds no timed generation; supply the JSON of vllm bench serve "
            "--save-result, GuideLLM or llama-bench -o json, or state it as --latency 20ms."
        )
    seen: Counter[str] = Counter()
    for at, speed in enumerate(speeds):
        seen[speed.load] += 1
        if seen[speed.load] > 1:
            speeds[at] = speed._replace(load=f"{speed.load} #{seen[speed.load]}")
    return speeds


def _vllm(runs: Sequence[Any]) -> Iterator[Speed]:
    """TPOT is the time per token. ITL is the time per chunk, which may hold many tokens."""
    for run in (run for run in runs if run["completed"]):
        first, token = (
            Spread(*(run.get(f"{of}_{metric}_ms") for of in ("mean", "median", "p99"))).scaled(1e-3)
            for metric in ("ttft", "tpot")
        )
        requests = run.get("num_prompts") or run["completed"] + run.get("failed", 0)
        completed = run["completed"]
        if run.get("ttfts"):
            # A request with no output is listed with a time of 0, which the summary averages in.
            pairs = zip(run["ttfts"], run["output_lens"], strict=True)
            served = [seconds for seconds, tokens in pairs if seconds and tokens]
            first, completed = _spread(served), len(served)
        rate, limit = float(run.get("request_rate") or "inf"), run.get("max_concurrency")
        load = [
            *_varying(run, runs, ("framework", "backend", "model_id", "label")),
            f"{rate:g}/s" if rate < np.inf else None if limit else "all at once",
            limit and f"{limit} at once",
        ]
        yield Speed(" ".join(filter(None, load)), first, token, 1 - completed / requests)


def _console_run(text: str) -> dict[str, float]:
    return {
        _CONSOLE_KEYS.get(name, "_".join(re.findall(r"\w+", name.lower()))): float(value)
        for name, value in re.findall(r"^(\w[^:\n]*): +([\d.]+) *\r?$", text, re.MULTILINE)
    }


def _guidellm(benchmarks: Sequence[Any]) -> Iterator[Speed]:
    """Its time per output token includes the wait for the first; inter-token latency does not."""
    for each in benchmarks:
        totals = each.get("request_totals") or each["metrics"]["request_totals"]
        if not totals["successful"]:
            continue
        first, token = (
            Spread(stats["mean"], stats["median"], stats["percentiles"]["p99"]).scaled(1e-3)
            for metric in ("time_to_first_token_ms", "inter_token_latency_ms")
            for stats in [each["metrics"][metric]["successful"]]
        )
        strategy = (each.get("args") or each["config"])["strategy"]
        rate, streams = strategy.get("rate"), strategy.get("streams")
        load = f"{rate:.3g}/s" if rate else f"{streams} at once" if streams else strategy["type_"]
        failed = totals["errored"] / (totals["errored"] + totals["successful"])
        yield Speed(load, first, token, failed)


def _llama_bench(tests: Sequence[Any]) -> Iterator[Speed]:
    """A load is a depth of context. Reading the prompt at that depth stands for the first token."""

    def setting(test: Any) -> list[str]:
        return [*_varying(test, tests, _LLAMA_SETTINGS), f"depth {test.get('n_depth', 0)}"]

    def seconds(test: Any, tokens: int) -> Spread:
        rates = test.get("samples_ts") or [test["avg_ts"]]
        return _spread([tokens / rate for rate in rates])._replace(mean_s=tokens / test["avg_ts"])

    prompts = {tuple(setting(test)): test for test in tests if not test["n_gen"]}
    for test in (test for test in tests if test["n_gen"] and not test["n_prompt"]):
        prompt = prompts.get(tuple(setting(test)))
        first = seconds(prompt, prompt["n_prompt"]) if prompt else Spread(0.0, 0.0, None)
        caveat = (
            f"The time to first token is llama-bench's time to read {prompt['n_prompt']:,} tokens."
            if prompt
            else "llama-bench timed no prompt, so the time to first token is left out."
        )
        yield Speed(" ".join(setting(test)), first, seconds(test, 1), caveat=caveat)


def _spread(seconds: Sequence[float]) -> Spread:
    return Spread(float(np.mean(seconds)), *map(float, np.quantile(seconds, [0.5, 0.99])))


def _varying(run: Mapping[str, Any], runs: Sequence[Any], names: Sequence[str]) -> list[str]:
    """The settings that tell this run from the others."""
    differ = (name for name in names if any(each.get(name) != run.get(name) for each in runs))
    return [
        f"{name[2:]} {run[name]}" if name[:2] == "n_" else str(run.get(name)) for name in differ
    ]
