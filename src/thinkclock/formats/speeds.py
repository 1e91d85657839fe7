"""Serving speed, read from vLLM's and SGLang's benchmarks, GuideLLM, llama-bench or our own log."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any, TypeAlias

import numpy as np

from thinkclock.core.errors import InputError, counted, listed, quoted
from thinkclock.core.time import SECONDS_PER_UNIT, Speed, Spread, Throughput, format_duration
from thinkclock.formats.files import json_records, laid_out_as, read_text
from thinkclock.formats.request_log import RequestLog, request_log_at

_FASTEST_TOKEN_S = 1e-5
"""A time per token below this (100,000 tokens a second) means that tokens were not timed."""
_MOST_TOKENS_A_CHUNK = 8
"""Speculative decoding seldom gives more, on average."""
_CONTRADICTION = 2
"""Two ways to take a mean time per token may differ, but not by this factor."""


def read_speeds(path: Path) -> list[Speed]:
    """One speed for each load that a benchmark ran, or for each model in a request log."""
    log = request_log_at(str(path))
    if log is not None:
        return _streamed(_logged_speeds(log), path)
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
    if _VLLM_HEADING in text and opening != "{":
        runs = _printed_runs(text)
    elif opening in ("{", "["):
        runs = [record for _, record in json_records(text, path)]
    else:
        runs = []
    if not runs or not all(isinstance(run, dict) for run in runs):
        return []

    keys = runs[0].keys()
    if "benchmarks" in keys:
        return _guidellm_speeds(runs[0]["benchmarks"], path)
    if "avg_ts" in keys:
        return _llama_bench_speeds(runs)
    if "mean_ttft_ms" in keys or "mean_tpot_ms" in keys:
        return _vllm_speeds(runs, path)
    return []


def _streamed(speeds: list[Speed], path: Path) -> list[Speed]:
    """Keep only the speeds that have a real time per output token.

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


# What the readers share: spreads of times, and the naming of loads

Figures: TypeAlias = Mapping[str, Any]
"""What a tool reports of one run at one load: its settings and its results."""


def _spread_of(seconds: Sequence[float]) -> Spread:
    """The mean, median and p99 of per-request latencies."""
    median_s, p99_s = np.quantile(seconds, [0.5, 0.99])
    return Spread(float(np.mean(seconds)), float(median_s), float(p99_s))


def _throughput(requests_per_s: float, reply_tokens: float) -> Throughput | None:
    """A server's throughput, unless a figure of it cannot be true."""
    is_sound = 0 < requests_per_s < math.inf and 0 < reply_tokens < math.inf
    return Throughput(requests_per_s, reply_tokens) if is_sound else None


def _stated_spread(mean_ms: object, median_ms: object, p99_ms: object) -> Spread:
    """The spread that a tool states in milliseconds. The 99th percentile may be None."""
    p99_s = None if p99_ms is None else _seconds(p99_ms, "99th percentile")
    spread = Spread(_seconds(mean_ms, "mean"), _seconds(median_ms, "median"), p99_s)
    if p99_s is not None and p99_s < spread.median_s:
        raise ValueError(f"a 99th percentile of {p99_ms} ms is under its median, {median_ms} ms")
    return spread


def _refuse_untimed_wait(first_token: Spread, load: str, path: Path) -> None:
    """Refuse a first token that took no time, which is what a tool reports when it saw none."""
    if first_token.median_s < _FASTEST_TOKEN_S:
        raise InputError(
            f"`speed`: {path} gives a time to first token of 0 for the load {quoted(load)}, as a "
            "benchmark does that ignores chunks of thinking. Run it on the completions route, or "
            "with no reasoning parser."
        )


def _varying_settings(run: Figures, runs: Sequence[Figures], names: Sequence[str]) -> list[str]:
    """In words, those of a run's named settings that tell it from the others.

    >>> runs = [{"n_threads": 4, "model": "a"}, {"n_threads": 8, "model": "a"}]
    >>> _varying_settings(runs[0], runs, ["n_threads", "model"])
    ['threads 4']
    """
    words = []
    for name in names:
        value = run.get(name)
        if value is None or all(other.get(name) == value for other in runs):
            continue
        if isinstance(value, int):  # A count or a switch means nothing without its name.
            words.append(f"{name.removeprefix('n_')} {value}")
        else:
            words.append(str(value))
    return words


def _seconds(milliseconds: object, statistic: str) -> float:
    """Validate a benchmark's milliseconds, and convert them. `statistic` is for the error."""
    if not isinstance(milliseconds, int | float) or not 0 <= milliseconds < math.inf:
        raise ValueError(f"a {statistic} time is {quoted(milliseconds)}, not a number of 0 or more")
    return milliseconds * SECONDS_PER_UNIT["ms"]


# `vllm bench serve`, and SGLang's bench_serving, which shares its keys

_VLLM_LABELS = ("label", "tag")
"""Free text, with which people name a server, or just one run."""
_VLLM_SETTINGS = ("framework", "backend", "model_id", *_VLLM_LABELS)
_MEAN_LATENCY_KEYS = ("mean_e2e_latency_ms", "mean_e2el_ms")
"""The mean time of a whole request, as SGLang and vLLM name it."""

_VLLM_HEADING = "Serving Benchmark Result"
_CLOSING_RULE = re.compile(r"^={10,}[^\S\n]*$", re.MULTILINE)
_FIGURE = re.compile(r"^(\w[^:\n]*):[^\S\n]+(\S+)[^\S\n]*$", re.MULTILINE)
"""A line such as "Mean TTFT (ms):   129.43"."""
_NUMBER = re.compile(r"-?\d+(\.\d*)?|inf|nan")
_SAVED_KEYS = {
    "successful_requests": "completed",
    "failed_requests": "failed",
    "total_generated_tokens": "total_output_tokens",
    "request_throughput_req_s": "request_throughput",
    "request_rate_configured_rps": "request_rate",
    "traffic_request_rate": "request_rate",
    "traffic_ramp_up_strategy": "ramp_up_strategy",
    "maximum_request_concurrency": "max_concurrency",
    "max_request_concurrency": "max_concurrency",
    "max_reqeuest_concurrency": "max_concurrency",  # As SGLang 0.4 spells it.
}
"""The printed figures that the saved JSON has under another name."""
_ANNOUNCED = ("request_rate", "ramp_up_strategy", "max_concurrency")
"""The settings that vLLM prints before a run. Older versions omit them from the table."""


def _vllm_speeds(runs: Sequence[Figures], path: Path) -> list[Speed]:
    """The speed of each run in which any request gave output."""
    of_runs = [name for name in _VLLM_LABELS if _labels_runs(name, runs)]
    of_servers = [name for name in _VLLM_SETTINGS if name not in of_runs]
    return [
        _vllm_speed(run, _vllm_load(run, runs), path)._replace(
            throughput=_vllm_throughput(run),
            server=" ".join(_varying_settings(run, runs, of_servers)),
            run_label=" ".join(_varying_settings(run, runs, of_runs)),
        )
        for run in runs
        if _answered(run)
    ]


def _labels_runs(name: str, runs: Sequence[Figures]) -> bool:
    """Whether a setting only labels runs: the loads differ, and no value of it groups several."""
    loads_by_value = defaultdict(set)
    for run in filter(_answered, runs):
        loads_by_value[str(run.get(name))].add((_rate(run), str(run.get("max_concurrency"))))
    groups = loads_by_value.values()
    return len(set().union(*groups)) > 1 and all(len(loads) == 1 for loads in groups)


def _vllm_throughput(run: Figures) -> Throughput | None:
    """What the server carried in a run, if that says."""
    if not run.get("request_throughput") or not run.get("total_output_tokens"):
        return None
    reply_tokens = _number(run, "total_output_tokens") / _number(run, "completed")
    return _throughput(_number(run, "request_throughput"), reply_tokens)


def _vllm_speed(run: Figures, load: str, path: Path) -> Speed:
    """The speed of one run."""
    caveats = []
    first_token = _vllm_spread(run, "ttft")
    # TPOT is the time per token. ITL is the time per chunk, which may hold many tokens.
    per_token = _vllm_spread(run, "tpot")
    if first_token is None:
        raise _lacks("TTFT, the time to first token", load, path)
    if per_token is None:
        per_token = _per_token_from_totals(run)
        if per_token is None:
            raise _lacks("TPOT, the time per output token", load, path)
        caveats.append(
            "The benchmark states no TPOT, so the time per token is worked out from its mean "
            "latency, and does not vary."
        )
    elif per_token.p99_s is None:
        caveats.append("The benchmark states no 99th percentile, so its times do not vary.")
    if run.get("ttfts"):
        first_token = _spread_of(_waits_s(run))
    _refuse_untimed_wait(first_token, load, path)
    caveats += _vllm_contradictions(run, load, per_token)

    requests = _requests(run)
    if requests is None:
        failed = 0.0
        caveats.append("The benchmark does not say how many requests failed; its times omit them.")
    else:
        failed = max(0.0, 1 - _answered(run) / requests)
    return Speed(load, first_token, per_token, failed, " ".join(caveats), _streams(run, per_token))


def _vllm_contradictions(run: Figures, load: str, per_token: Spread) -> Iterator[str]:
    """A sentence for each way in which a run's own figures disagree with its time per token."""
    if per_token.median_s < _FASTEST_TOKEN_S:
        return  # such a run is left out
    chunk = _vllm_spread(run, "itl")
    if chunk is not None and chunk.mean_s > _MOST_TOKENS_A_CHUNK * per_token.mean_s:
        yield (
            f"At {load}, the benchmark timed far fewer chunks than it counted tokens. If it "
            "ignored the thinking, its time per token is far too short."
        )
    from_totals = _per_token_from_totals(run)
    if from_totals is not None and from_totals.mean_s > _CONTRADICTION * per_token.mean_s:
        implied, stated = (format_duration(each.mean_s) for each in (from_totals, per_token))
        yield (
            f"At {load}, the benchmark's own mean latency gives {implied} a token, and not the "
            f"{stated} that it states."
        )


def _streams(run: Figures, per_token: Spread) -> float | None:
    """The mean concurrent streams. By Little's law, it is output throughput times mean TPOT."""
    most = _number(run, "max_concurrency") if run.get("max_concurrency") else None
    if run.get("total_output_tokens") and run.get("duration"):
        tokens_per_s = _number(run, "total_output_tokens") / _number(run, "duration")
    elif run.get("output_throughput"):
        tokens_per_s = _number(run, "output_throughput")
    else:
        return most
    return min(tokens_per_s * per_token.mean_s, most or math.inf)


def _lacks(metric: str, load: str, path: Path) -> InputError:
    """The error for a benchmark that does not report a metric that we need."""
    return InputError(
        f"`speed`: {path} states no {metric}, for the load {quoted(load)}; supply the JSON that "
        "SGLang saves, run vllm bench serve with --percentile-metrics ttft,tpot, or state the "
        'speed as `latency="20ms"`.'
    )


def _vllm_spread(run: Figures, metric: str) -> Spread | None:
    """The spread that the run's summary gives for a metric, if it gives one."""
    if run.get(f"mean_{metric}_ms") is None:
        return None
    return _stated_spread(
        run[f"mean_{metric}_ms"], run[f"median_{metric}_ms"], run.get(f"p99_{metric}_ms")
    )


def _per_token_from_totals(run: Figures) -> Spread | None:
    """Estimate TPOT as (mean latency - mean TTFT) / (mean output tokens - 1), if possible."""
    latency_ms = next((run[key] for key in _MEAN_LATENCY_KEYS if run.get(key)), None)
    if latency_ms is None or not run.get("total_output_tokens"):
        return None
    later_tokens = run["total_output_tokens"] / run["completed"] - 1
    if later_tokens <= 0:
        return None
    mean_ms = max(0.0, latency_ms - run["mean_ttft_ms"]) / later_tokens
    return _stated_spread(mean_ms, mean_ms, None)


def _waits_s(run: Figures) -> list[float]:
    """The times to first token of a run that lists its requests.

    A request with no output is listed with a time of 0, which the summary averages in.
    """
    if len(run["ttfts"]) != len(run["output_lens"]):
        raise ValueError('"ttfts" and "output_lens" differ in length')
    pairs = zip(run["ttfts"], run["output_lens"], strict=True)
    return [seconds for seconds, tokens in pairs if seconds and tokens]


def _answered(run: Figures) -> float:
    """How many requests gave output."""
    if run.get("ttfts"):
        return len(_waits_s(run))
    return _number(run, "completed")


def _requests(run: Figures) -> float | None:
    """How many requests were sent, if the run says."""
    if run.get("ttfts"):
        return len(run["ttfts"])
    # A data set may hold fewer prompts than were asked for, so a count of failures comes first.
    if run.get("failed") is not None:
        return _number(run, "completed") + _number(run, "failed")
    if run.get("num_prompts"):
        return _number(run, "num_prompts")
    return None


def _vllm_load(run: Figures, runs: Sequence[Figures]) -> str:
    """A run's load in words: what sets it apart, its rate, and its limit on concurrency."""
    words = _varying_settings(run, runs, _VLLM_SETTINGS)
    rate = _rate(run)
    if rate:
        words.append(rate)
    if run.get("max_concurrency"):
        words.append(f"{_number(run, 'max_concurrency'):g} at once")
    elif not rate:
        words.append("all at once" if run.get("request_rate") else "an unstated load")
    return " ".join(word for word in words if word)


def _rate(run: Figures) -> str | None:
    """The rate at which requests were sent, in words, or None if there was no limit on it."""
    if run.get("ramp_up_strategy"):
        if "ramp_up_end_rps" not in run:  # The printed figures do not have its rates.
            return "a rising rate"
        return f"{_number(run, 'ramp_up_start_rps'):g} to {_number(run, 'ramp_up_end_rps'):g}/s"
    if run.get("request_rate") == "trace":  # SGLang sent them at the times of a recorded trace.
        return "trace"
    if not run.get("request_rate") or _number(run, "request_rate") == math.inf:
        return None
    return f"{_number(run, 'request_rate'):g}/s"


def _number(run: Figures, key: str) -> float:
    """A figure that may be saved as text, as a rate of "inf" is."""
    try:
        return float(run[key])
    except (TypeError, ValueError):
        raise ValueError(f"{quoted(key)} is {quoted(run[key])}, not a number") from None


def _printed_runs(text: str) -> list[Figures]:
    """The figures of each table in a benchmark's output."""
    opening, *sections = text.split(_VLLM_HEADING)
    # Each section is a table, and then whatever the next run printed before its own.
    parts = [("", opening), *map(_split_at_closing_rule, sections)]
    runs: list[Figures] = []
    for (_, before), (table, _) in pairwise(parts):
        announced = {key: value for key, value in _figures(before).items() if key in _ANNOUNCED}
        run = announced | _figures(table)
        if "failed" in run:  # vLLM versions that print failures also print any finite rate.
            run.setdefault("request_rate", "inf")
        runs.append(run)
    return runs


def _split_at_closing_rule(section: str) -> tuple[str, str]:
    """A section's table, and what follows it."""
    _, _, below_heading = section.partition("\n")
    table, *after = _CLOSING_RULE.split(below_heading, maxsplit=1)
    return table, "".join(after)


def _figures(text: str) -> dict[str, Any]:
    """Parse printed "Label: value" lines into the keys that the benchmark's JSON uses."""
    figures: dict[str, Any] = {}
    for label, value in _FIGURE.findall(text):
        key = "_".join(re.findall(r"\w+", label.lower()))
        key = _SAVED_KEYS.get(key, key)
        if _NUMBER.fullmatch(value):
            figures[key] = float(value)
        elif value != "None":
            figures[key] = value
    return figures


# GuideLLM's report, in its older layout or its newer

_USUAL_UNFINISHED = 0.05
"""Any benchmark that ends on time cuts off a few requests. Above this share, they matter."""


def _guidellm_speeds(benchmarks: Sequence[Figures], path: Path) -> list[Speed]:
    """The speed of each benchmark in which any request succeeded."""
    found = []
    for benchmark in benchmarks:
        totals = benchmark.get("request_totals")
        if not totals:  # The newer layout.
            totals = benchmark["metrics"]["request_totals"]
        if not totals["successful"]:
            continue
        first_token = _guidellm_spread(benchmark, "time_to_first_token_ms")
        # GuideLLM's "time per output token" includes TTFT; its inter-token latency does not.
        per_token = _guidellm_spread(benchmark, "inter_token_latency_ms")
        failed = totals["errored"] / (totals["errored"] + totals["successful"])
        load = _guidellm_load(benchmark)
        _refuse_untimed_wait(first_token, load, path)
        concurrency = benchmark["metrics"].get("request_concurrency")
        streams = float(concurrency["successful"]["mean"]) if concurrency else None
        caveat = _unfinished_caveat(load, totals)
        speed = Speed(load, first_token, per_token, failed, caveat, streams)
        found.append(speed._replace(throughput=_guidellm_throughput(benchmark["metrics"])))
    return found


def _guidellm_throughput(metrics: Figures) -> Throughput | None:
    """What the server carried in a benchmark, if that says."""
    names = ("requests_per_second", "output_token_count")
    if not all(metrics.get(name) for name in names):
        return None
    return _throughput(*(float(metrics[name]["successful"]["mean"]) for name in names))


def _unfinished_caveat(load: str, totals: Figures) -> str:
    """A sentence on the requests that were still running at the end, if they were many."""
    unfinished = totals.get("incomplete", 0)
    share = unfinished / (unfinished + totals["errored"] + totals["successful"])
    if share <= _USUAL_UNFINISHED:
        return ""
    return (
        f"At {load}, GuideLLM stopped with {share:.0%} of its requests unfinished. Its times omit "
        "them, and so may be too short."
    )


def _guidellm_spread(benchmark: Figures, metric: str) -> Spread:
    """The spread of a metric over the requests that succeeded."""
    figures = benchmark["metrics"][metric]["successful"]
    return _stated_spread(figures["mean"], figures["median"], figures["percentiles"]["p99"])


def _guidellm_load(benchmark: Figures) -> str:
    """A benchmark's load in words: its rate, its streams, or else the name of its strategy."""
    settings = benchmark.get("args")
    if not settings:  # The newer layout.
        settings = benchmark["config"]
    strategy = settings["strategy"]
    if strategy.get("rate"):
        return f"{strategy['rate']:.3g}/s"
    if strategy.get("streams"):
        return f"{strategy['streams']} at once"
    return str(strategy["type_"])


# llama-bench, which times prefill and decode in separate tests

_LLAMA_BENCH_SETTINGS = (
    *("model_filename", "n_threads", "n_gpu_layers", "n_batch", "n_ubatch", "type_k", "type_v"),
    *("flash_attn", "no_kv_offload", "no_op_offload", "no_host", "n_cpu_moe", "embeddings"),
    *("devices", "main_gpu", "split_mode", "tensor_split", "tensor_buft_overrides"),
    *("use_mmap", "use_direct_io", "load_mode", "lazy_mode", "fit_target", "fit_min_ctx"),
    *("cpu_mask", "cpu_strict", "poll"),
)
"""The settings that a run can vary. A prefill test is paired with a decode test on all of them."""
_NO_SAMPLING = "It does not time sampling, so a server is somewhat slower."


def _llama_bench_speeds(tests: Sequence[Figures]) -> list[Speed]:
    """The speed of each test of generation alone.

    The prefill time under the same settings is used as the time to first token.
    """
    prompt_tests = {_llama_bench_load(test, tests): test for test in tests if not test["n_gen"]}
    generation_tests = [test for test in tests if test["n_gen"] and not test["n_prompt"]]
    found = []
    for test in generation_tests:
        load = _llama_bench_load(test, tests)
        if load in prompt_tests:
            tokens = prompt_tests[load]["n_prompt"]
            first_token = _time_for(tokens, prompt_tests[load])
            caveat = f"The time to first token is llama-bench's time to read {tokens:,} tokens."
        else:
            first_token = Spread(0.0, 0.0, None)
            caveat = "llama-bench timed no prompt, so the time to first token is left out."
        found.append(
            Speed(load, first_token, _time_for(1, test), caveat=f"{caveat} {_NO_SAMPLING}")
        )
    return found


def _llama_bench_load(test: Figures, tests: Sequence[Figures]) -> str:
    """A test's load in words: what sets it apart, and its depth of context."""
    depth = f"depth {test.get('n_depth', 0)}"
    return " ".join([*_varying_settings(test, tests, _LLAMA_BENCH_SETTINGS), depth])


def _time_for(tokens: int, test: Figures) -> Spread:
    """How long this many tokens took, from a test's rates in tokens a second."""
    mean_rate = test["avg_ts"]
    rates = test.get("samples_ts")
    if not rates:
        rates = [mean_rate]
    if not all(isinstance(rate, int | float) and rate > 0 for rate in (mean_rate, *rates)):
        raise ValueError("a rate of tokens is not a number above 0")
    spread = _spread_of([tokens / rate for rate in rates])
    # The mean follows the rate that llama-bench prints, so that the two can be compared.
    return spread._replace(mean_s=tokens / mean_rate)


# The proxy's own request log

_FEW_REQUESTS = 20


def _logged_speeds(log: RequestLog) -> list[Speed]:
    """Each model's speed, under the load that it really had."""
    found: list[Speed] = []
    for model, requests in log.grouped(lambda request: str(request.model)).items():
        timed = [request.speed for request in requests if request.speed is not None]
        if not timed:
            continue
        caveat = f"The speed of {model} is that of {counted(len(timed), 'logged request')}"
        caveat += ", which is few." if len(timed) < _FEW_REQUESTS else "."
        found.append(
            Speed(
                load="logged" if len(log.models) == 1 else f"{model}, logged",
                first_token=_spread_of([each.first_token_s for each in timed]),
                per_token=_spread_of([each.token_s for each in timed]),
                caveat=caveat,
                streams=mean(each.streams for each in timed),
                model=model,
                notes=(*log.warnings, *log.models_note),
            )
        )
    if not found:
        raise InputError(
            f"`speed`: no request in {log.name} had enough tokens to time; serve more, or state "
            'it as `latency="20ms"`.'
        )
    return found
