"""Serving speed from `vllm bench serve`, and from SGLang's bench_serving, which shares its keys."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from thinkclock.core.clocks import Speed, Spread
from thinkclock.core.errors import InputError, quoted
from thinkclock.formats.speeds.figures import Figures, spread_of, stated_spread, varying_settings

_SETTINGS = ("framework", "backend", "model_id", "label", "tag")
_MEAN_LATENCY_KEYS = ("mean_e2e_latency_ms", "mean_e2el_ms")
"""The mean time of a whole request, as SGLang and vLLM name it."""

HEADING = "Serving Benchmark Result"
_CLOSING_RULE = re.compile(r"^={10,}[^\S\n]*$", re.MULTILINE)
_FIGURE = re.compile(r"^(\w[^:\n]*):[^\S\n]+(\S+)[^\S\n]*$", re.MULTILINE)
"""A line such as "Mean TTFT (ms):   129.43"."""
_NUMBER = re.compile(r"-?\d+(\.\d*)?|inf|nan")
_SAVED_KEYS = {
    "successful_requests": "completed",
    "failed_requests": "failed",
    "total_generated_tokens": "total_output_tokens",
    "request_rate_configured_rps": "request_rate",
    "traffic_request_rate": "request_rate",
    "traffic_ramp_up_strategy": "ramp_up_strategy",
    "maximum_request_concurrency": "max_concurrency",
    "max_request_concurrency": "max_concurrency",
    "max_reqeuest_concurrency": "max_concurrency",  # As SGLang 0.4 spells it.
}
"""The printed figures that the saved JSON has under another name."""
_ANNOUNCED = ("request_rate", "ramp_up_strategy", "max_concurrency")
"""What vLLM prints as a run begins. Older versions do not repeat it in the table."""


def speeds(runs: Sequence[Figures], path: Path) -> list[Speed]:
    """The speed of each run in which any request gave output."""
    return [_speed(run, _load(run, runs), path) for run in runs if _answered(run)]


def _speed(run: Figures, load: str, path: Path) -> Speed:
    """The speed of one run."""
    caveats = []
    first_token = _stated(run, "ttft")
    # TPOT is the time per token. ITL is the time per chunk, which may hold many tokens.
    per_token = _stated(run, "tpot")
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
        first_token = spread_of(_waits_s(run))

    requests = _requests(run)
    if requests is None:
        failed = 0.0
        caveats.append("The benchmark does not say how many requests failed; its times omit them.")
    else:
        failed = 1 - _answered(run) / requests
    return Speed(load, first_token, per_token, failed, " ".join(caveats), _streams(run, per_token))


def _streams(run: Figures, per_token: Spread) -> float | None:
    """The requests that were writing at once: by Little's law, tokens a second times their time."""
    if run.get("output_throughput"):
        return _number(run, "output_throughput") * per_token.mean_s
    if run.get("max_concurrency"):
        return _number(run, "max_concurrency")
    return None


def _lacks(metric: str, load: str, path: Path) -> InputError:
    return InputError(
        f"`speed`: {path} states no {metric}, for the load {quoted(load)}; supply the JSON that "
        "SGLang saves, run vllm bench serve with --percentile-metrics ttft,tpot, or state the "
        'speed as `latency="20ms"`.'
    )


def _stated(run: Figures, metric: str) -> Spread | None:
    """The spread that the run's summary gives for a metric, if it gives one."""
    if run.get(f"mean_{metric}_ms") is None:
        return None
    return stated_spread(
        run[f"mean_{metric}_ms"], run[f"median_{metric}_ms"], run.get(f"p99_{metric}_ms")
    )


def _per_token_from_totals(run: Figures) -> Spread | None:
    """All the time after first tokens, over all the tokens after the first, if the run has both."""
    latency_ms = next((run[key] for key in _MEAN_LATENCY_KEYS if run.get(key)), None)
    if latency_ms is None or not run.get("total_output_tokens"):
        return None
    later_tokens = run["total_output_tokens"] / run["completed"] - 1
    if later_tokens <= 0:
        return None
    mean_ms = max(0.0, latency_ms - run["mean_ttft_ms"]) / later_tokens
    return stated_spread(mean_ms, mean_ms, None)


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


def _load(run: Figures, runs: Sequence[Figures]) -> str:
    """A run's load in words: what sets it apart, its rate, and its limit on concurrency."""
    words = varying_settings(run, runs, _SETTINGS)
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


def printed_runs(text: str) -> list[Figures]:
    """The figures of each table in a benchmark's output."""
    opening, *sections = text.split(HEADING)
    # Each section is a table, and then whatever the next run printed before its own.
    parts = [("", opening), *map(_split_at_closing_rule, sections)]
    runs: list[Figures] = []
    for (_, before), (table, _) in pairwise(parts):
        announced = {key: value for key, value in _figures(before).items() if key in _ANNOUNCED}
        run = announced | _figures(table)
        if "failed" in run:  # A vLLM that counts failures states any rate that has a limit.
            run.setdefault("request_rate", "inf")
        runs.append(run)
    return runs


def _split_at_closing_rule(section: str) -> tuple[str, str]:
    """A section's table, and what follows it."""
    _, _, below_heading = section.partition("\n")
    table, *after = _CLOSING_RULE.split(below_heading, maxsplit=1)
    return table, "".join(after)


def _figures(text: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for label, value in _FIGURE.findall(text):
        key = "_".join(re.findall(r"\w+", label.lower()))
        key = _SAVED_KEYS.get(key, key)
        if _NUMBER.fullmatch(value):
            figures[key] = float(value)
        elif value != "None":
            figures[key] = value
    return figures
