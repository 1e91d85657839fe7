"""The loads and times of serving benchmarks, in the layouts that their tools write."""

import json

import pytest

from thinkclock.core.errors import InputError
from thinkclock.formats.speeds import read_speeds

TTFT = {"Mean TTFT (ms)": "50.00", "Median TTFT (ms)": "40.00", "P99 TTFT (ms)": "90.00"}
TPOT = {"Mean TPOT (ms)": "20.00", "Median TPOT (ms)": "19.00", "P99 TPOT (ms)": "30.00"}
ITL = {"Mean ITL (ms)": "60.00", "Median ITL (ms)": "57.00"}


def table(figures):
    rows = (f"{label + ':':<40} {value:<10}" for label, value in figures.items())
    heading = " Serving Benchmark Result ".center(50, "=")
    return "\n".join([heading, f"{'Successful requests:':<40} 10", *rows, "=" * 50, ""])


def saved(tpot_ms=20, **more):
    times = {
        f"{statistic}_{metric}_ms": ms
        for statistic in ("mean", "median", "p99")
        for metric, ms in {"ttft": 50, "tpot": tpot_ms}.items()
    }
    return json.dumps({"completed": 10, "request_rate": 4, **times, **more}) + "\n"


@pytest.fixture
def speeds(write):
    return lambda text: read_speeds(write(text, "bench.txt"))


@pytest.mark.parametrize(
    ("settings", "load"),
    [
        ({"Traffic request rate": "4.0", "Max request concurrency": "not set"}, "4/s"),
        ({"Traffic request rate": "inf", "Max request concurrency": "not set"}, "all at once"),
        ({"Traffic request rate": "inf", "Max reqeuest concurrency": "8"}, "8 at once"),
        ({"Traffic request rate": "4.0", "Max request concurrency": "8"}, "4/s 8 at once"),
        ({"Traffic request rate": "trace"}, "trace"),
        ({"Failed requests": "0", "Maximum request concurrency": "8"}, "8 at once"),
        ({"Failed requests": "0"}, "all at once"),
        ({}, "an unstated load"),
    ],
)
def test_a_printed_load_is_named_as_it_was_set(speeds, settings, load):
    [speed] = speeds(table(settings | TTFT | TPOT))
    assert speed.load == load


def test_a_rate_that_is_announced_above_a_table_belongs_to_that_table(speeds):
    runs = (
        f"Traffic request rate: {rate}\nMaximum request concurrency: None\n{table(TTFT | TPOT)}"
        for rate in ("2.0", "8.0", "inf")
    )
    assert [speed.load for speed in speeds("".join(runs))] == ["2/s", "8/s", "all at once"]


def test_a_trace_or_ramp_is_no_steady_rate(speeds):
    ramp = {"ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 9}
    found = speeds(saved(request_rate="trace") + saved(request_rate="inf", **ramp))
    assert [speed.load for speed in found] == ["trace", "1 to 9/s"]
    printed = table({"Failed requests": "0"} | TTFT | TPOT)
    [speed] = speeds(f"Traffic ramp-up strategy: linear.\n{printed}")
    assert speed.load == "a rising rate"


def test_without_tpot_the_time_per_token_comes_from_the_totals_and_not_from_chunks(speeds):
    # Each request waits 50 ms for its first token, and 20 ms for each of 100 more.
    totals = {"Total generated tokens": "1010", "Mean E2E Latency (ms)": "2050.00"}
    [speed] = speeds(table(totals | TTFT | ITL))
    assert speed.per_token == pytest.approx((0.02, 0.02, None))
    assert "states no TPOT" in speed.caveat


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table(TTFT | ITL), "states no TPOT.*--percentile-metrics"),
        (table(TPOT), "states no TTFT"),
        (saved(tpot_ms=0), "run the benchmark with streaming"),
        (saved(request_rate="fast"), '"request_rate" is "fast", not a number'),
        (saved(ttfts=[0.0], output_lens=[0]), "holds no timed generation"),
        (saved(ttfts=[0.1], output_lens=[]), "differ in length"),
        ("[1, 2]", "holds no timed generation"),
        ('{"avg_ts": 0, "n_gen": 8, "n_prompt": 0}', "not a number above 0"),
    ],
    ids=range(8),
)
def test_a_benchmark_that_gives_no_speed_says_why(speeds, text, words):
    with pytest.raises(InputError, match=f"bench.txt.*{words}"):
        speeds(text)


def test_a_load_that_timed_no_tokens_is_left_out_and_not_free(speeds):
    [speed] = speeds(saved(tpot_ms=0, request_rate=1) + saved())
    assert speed.load == "4/s"
    assert "left out: 1/s" in speed.caveat


def test_failures_are_counted_from_the_best_that_a_run_has(speeds):
    listed = saved(completed=3, ttfts=[0.1, 0.1, 0.1, 0], output_lens=[9, 9, 9, 0])
    found = speeds(listed + saved(num_prompts=1000, failed=0) + saved())
    assert [speed.failed for speed in found] == [0.25, 0, 0]
    assert ["how many requests failed" in speed.caveat for speed in found] == [False, False, True]


def test_guidellm_says_when_many_requests_were_cut_off(speeds):
    def benchmark(rate, incomplete):
        times = {"successful": {"mean": 9, "median": 9, "percentiles": {"p99": 9}}}
        return {
            "args": {"strategy": {"rate": rate}},
            "request_totals": {"successful": 60, "errored": 0, "incomplete": incomplete},
            "metrics": {"time_to_first_token_ms": times, "inter_token_latency_ms": times},
        }

    calm, swamped = speeds(json.dumps({"benchmarks": [benchmark(1, 1), benchmark(50, 40)]}))
    assert not calm.caveat
    assert "At 50/s, GuideLLM stopped with 40% of its requests unfinished" in swamped.caveat


def test_llama_bench_pairs_a_prompt_with_the_generation_of_the_same_settings(speeds):
    tests = [
        {"flash_attn": flash, "n_prompt": prompt, "n_gen": generated, "avg_ts": rate}
        for flash, prompt_rate in ((0, 100), (1, 400))
        for prompt, generated, rate in ((200, 0, prompt_rate), (0, 50, 10))
    ]
    waits_s = {speed.load: speed.first_token.mean_s for speed in speeds(json.dumps(tests))}
    assert waits_s == {"flash_attn 0 depth 0": 2, "flash_attn 1 depth 0": 0.5}


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        (dict.fromkeys(["mean_ttft_ms", "median_ttft_ms", "p99_ttft_ms"], 0), "chunks of thinking"),
        ({"p99_tpot_ms": 2}, "under its median"),
    ],
)
def test_a_time_that_cannot_be_true_is_refused(speeds, figures, words):
    with pytest.raises(InputError, match=words):
        speeds(saved(**figures))


def test_a_time_per_token_that_the_other_figures_contradict_is_flagged(speeds):
    assert "own mean" not in speeds(saved(mean_e2el_ms=2050, total_output_tokens=1010))[0].caveat
    assert "gives 80 ms" in speeds(saved(mean_e2el_ms=8050, total_output_tokens=1010))[0].caveat
    assert "fewer chunks" in speeds(saved(mean_itl_ms=400, median_itl_ms=400))[0].caveat


def test_its_streams_follow_from_its_counts_and_keep_within_its_limit(speeds):
    counts = {"total_output_tokens": 1000, "duration": 10, "output_throughput": 9000}
    assert speeds(saved(**counts))[0].streams == pytest.approx(2)
    assert speeds(saved(**counts, max_concurrency=1))[0].streams == 1
