"""Fitting a stop rule to probes, beside a plain walk along each trace."""

import gzip
import json
import math
from pathlib import Path
from statistics import fmean

import polars as pl
import pytest

import thinkclock
from tests.probe_tables import probe_rows
from tests.replayed import recordings_of

HEADER = "task,attempt,thinking_tokens,answer,correct,confidence,finished,answer_tokens\n"


def frame(rows):
    return pl.DataFrame(rows, infer_schema_length=None)


def walk(recording, cap, threshold):
    """Whether the answer is right, the tokens written, and the thinking that is read again."""
    end = min(cap, recording.length)
    written = 0
    reread = 0
    last_probed = 0
    for place, probe in sorted(recording.steps.items()):
        is_due = place >= last_probed + max(64, last_probed // 8)
        if threshold is None or place > end or not is_due:
            continue
        last_probed = place
        written += probe.answer_tokens
        reread += place
        if probe.confidence > threshold:
            return probe.correct, place + written + probe.answer_tokens, reread
    return recording.cut_after(end).correct, end + written + 8, reread + end


@pytest.mark.parametrize("seed", range(4))
def test_each_rule_of_a_policy_scores_as_a_walk_along_the_traces_does(seed, tmp_path):
    rows = probe_rows(seed)
    result = thinkclock.plan(frame(rows), mean_tokens=600)
    result.save_policy(tmp_path / "policy.json")
    frontier = result.to_dict()["policy"]["frontier"]
    recordings = recordings_of(rows).values()
    for rule in frontier:
        correct, tokens, _ = zip(
            *(walk(each, rule["cap"], rule["threshold"]) for each in recordings), strict=True
        )
        assert rule["success"] == pytest.approx(fmean(correct), abs=1e-4)
        assert rule["mean_tokens"] == pytest.approx(fmean(tokens), abs=0.1)
    assert (frontier[-1]["cap"], frontier[-1]["threshold"]) == (result.budget, result.threshold)
    assert frontier[-1]["mean_tokens"] <= 600
    assert result.threshold == 0.9


def test_a_rule_of_ones_own_scores_as_our_threshold_rule_does():
    rows = probe_rows(0)
    own = {"sure": lambda probes: probes[-1].confidence > 0.9, "never": lambda _: False}
    result = thinkclock.plan(frame(rows), stop_rule=own)
    for scored, threshold in zip(result.own_rules.to_dicts(), (0.9, 1), strict=True):
        walks = [walk(each, math.inf, threshold) for each in recordings_of(rows).values()]
        assert scored["success"] == pytest.approx(fmean(correct for correct, _, _ in walks))
        assert scored["mean_tokens"] == pytest.approx(fmean(tokens for _, tokens, _ in walks))
        [ours] = thinkclock.plan(frame(rows), mean_tokens=scored["mean_tokens"]).best.to_dicts()
        assert scored["fitted_success"] == ours["success"]
    sure, never = result.own_rules.to_dicts()
    assert sure["gain_low"] > 0 >= never["gain"]
    assert "never" in repr(result)


def test_a_rule_of_ones_own_sees_the_probes_that_a_governor_would_make(write):
    """The probe at 80 comes too soon after the one at 64, and that at 300 after the stop."""
    rows = ["64,7,0,0.2,0", "80,7,0,0.9,0", "128,9,1,0.3,0", "200,9,1,0.4,0", "300,9,1,1,0"]
    rows.append("900,8,0,,1")
    table = write(HEADER + "".join(f"{task},0,{row},3\n" for task in "ab" for row in rows))
    seen = []

    def same_twice(probes):
        seen.append([(each.thinking_tokens, each.answer, each.confidence) for each in probes])
        return len(probes) > 1 and probes[-1].answer == probes[-2].answer

    [scored] = thinkclock.plan(table, stop_rule=same_twice).own_rules.to_dicts()
    made = [(64, "7", 0.2), (128, "9", 0.3), (200, "9", 0.4)]
    assert seen == [made[:1], made[:2], made] * 2
    assert (scored["rule"], scored["success"]) == ("same_twice", 1)
    assert scored["mean_tokens"] == 200 + 3 * 3 + 3

    without_answers = thinkclock.plan(pl.read_csv(table).drop("answer"), stop_rule=same_twice)
    assert [each["code"] for each in without_answers.notices] == ["probes_without_answers"]


@pytest.mark.parametrize("rule", [0.9, "sure", {"sure": None}, [bool]])
def test_what_is_no_stop_rule_is_refused(rule):
    with pytest.raises(thinkclock.InputError, match="`stop_rule` is"):
        thinkclock.plan(frame(probe_rows(0, tasks=2)), stop_rule=rule)


def test_a_rule_of_ones_own_needs_probes(smollm2):
    with pytest.raises(thinkclock.InputError, match="`stop_rule` needs probes"):
        thinkclock.plan(smollm2, stop_rule=lambda _: True)


def test_a_policy_from_a_table_warns_of_its_guessed_prefix(caplog):
    result = thinkclock.plan(frame(probe_rows(0)))
    assert isinstance(result, thinkclock.StoppingResult)
    assert [each["code"] for each in result.with_policy().notices] == ["probe_prefix_guessed"]
    assert not caplog.text
    assert result.policy.frontier[-1].threshold == result.threshold
    assert "does not say how its probes were worded" in caplog.text
    assert not result.warnings


def test_the_gain_to_expect_is_what_new_tasks_give():
    [best] = thinkclock.plan(frame(probe_rows(0, tasks=200)), mean_tokens=550).to_dict()["best"]
    new = recordings_of(probe_rows(1, tasks=1000)).values()
    success = fmean(walk(each, best["budget"], best["threshold"])[0] for each in new)
    assert best["low"] < success < best["high"]
    assert best["gain_low"] > 0.05


def test_only_budgets_that_were_measured_are_fixed_ones():
    rows = [
        row
        for row in probe_rows(0)
        if row["confidence"] or row["finished"] or row["thinking_tokens"] in (128, 512)
    ]
    fixed = thinkclock.plan(frame(rows)).to_dict()["stopping"]["fixed"]
    assert [each["budget"] for each in fixed if each["budget"] < 1500] == [128, 512]


def test_a_confidence_that_means_nothing_gives_a_plain_policy(cli):
    frame(probe_rows(0, informative=False)).write_csv("probes.csv")
    told = cli("plan probes.csv --mean-tokens 600 --save policy.json")
    assert "gains nothing on this model" in told.words
    assert "frontier" not in json.loads(Path("policy.json").read_text())


def test_a_limit_in_dollars_counts_what_probes_read_again():
    rows = probe_rows(2)
    table = frame(rows).with_columns(prompt_tokens=0)
    result = thinkclock.plan(table, price="1,10,0.5", max_cost=0.0065)
    walks = [walk(each, result.budget, result.threshold) for each in recordings_of(rows).values()]
    dollars = fmean(tokens * 10 + reread * 0.5 for _, tokens, reread in walks) / 1e6
    assert 0.006 < dollars <= 0.0065
    assert result.best["mean_cost"][0] == pytest.approx(dollars, rel=0.03)
    assert not result.warnings
    assert "prompt_tokens" in thinkclock.plan(frame(rows), price="1,10").warnings[0]


def test_files_about_the_same_traces_merge_however_they_are_saved(cli):
    whole = frame(probe_rows(3, tasks=20))
    whole.write_csv("whole.csv")
    probes = whole.filter(pl.col("confidence").is_not_null() | (pl.col("finished") == 1))
    Path("probes.csv.gz").write_bytes(gzip.compress(probes.reverse().write_csv().encode()))
    cuts = whole.filter(pl.col("confidence").is_null()).drop("confidence").rename(str.upper)
    Path("cuts.csv").write_text("Our cuts\n\n" + cuts.write_csv(separator=";"))
    assert cli("plan probes.csv.gz cuts.csv --json").json == cli("plan whole.csv --json").json


@pytest.mark.parametrize(
    ("second_file", "message"),
    [
        ("a,0,64,1,1,1.5,0,3", 'b.csv, row 2: "confidence" is "1.5"; use a probability'),
        ("a,0,64,1,1,-0.1,0,3", 'b.csv, row 2: "confidence" is "-0.1"'),
        ("a,0,64,1,1,nan,0,3", 'b.csv, row 2: "confidence" is "nan"'),
        ("a,0,64,1,0,0.5,0,3", "b.csv, row 2 contradicts a.csv, row 2"),
        ("a,0,64,1,1,0.9,0,3", "b.csv, row 2 contradicts a.csv, row 2"),
        ("a,0,300,1,1,,1,3", "b.csv, row 2 contradicts a.csv, row 3"),
        ("a,0,,1,1,,0,3", 'b.csv, row 2: "thinking_tokens" is empty'),
    ],
)
def test_a_bad_row_is_named(cli, write, second_file, message):
    write(HEADER + "a,0,64,1,1,0.5,0,3\na,0,200,1,1,,1,3\n", "a.csv")
    write(HEADER + second_file, "b.csv")
    told = cli("plan a.csv b.csv")
    assert (told.code, message in told.words) == (2, True), told.words


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--mean-tokens 5 --save policy.json", 1, "No rule keeps to a mean of 5 tokens"),
        ("--mean-tokens -1", 2, "--mean-tokens"),
        ("--max-cost 0.01", 2, "--price"),
        ("--deadline 1s --require 0.5", 2, "checked with no deadline"),
        ("--capacity 75", 2, "0.75"),
        ("--capacity 0.75 --deadline 9s", 2, "--per-stream"),
    ],
)
def test_a_limit_that_cannot_be_used_says_why(cli, flags, code, message):
    frame(probe_rows(0, tasks=5)).write_csv("probes.csv")
    told = cli(f"plan probes.csv {flags}")
    assert (told.code, message in told.words) == (code, True), told.words
    assert not Path("policy.json").exists()


def test_it_saves_a_chart_a_table_and_a_report(cli):
    frame(probe_rows(0, tasks=20)).write_csv("probes.csv")
    told = cli("plan probes.csv --chart c.svg --csv t.csv --report r.html")
    assert max(map(len, told.out.splitlines())) <= 80
    assert "fixed budget" in Path("c.svg").read_text()
    assert "Stop thinking at" in Path("r.html").read_text()
    assert pl.read_csv("t.csv")["mean_tokens"].is_sorted()


def test_the_public_traces_give_their_published_fixed_budgets(public):
    result = thinkclock.plan(sorted(public.glob("probes_governor_qwen3-8b_*")), mean_tokens=1500)
    fixed = {each["budget"]: each["success"] for each in result.to_dict()["stopping"]["fixed"]}
    assert (fixed[512], fixed[max(fixed)]) == (0.3965, 0.9404)
    assert result.best["gain_low"][0] > 0.08


def test_capacity_agrees_with_the_closed_form_for_equal_replies():
    # Each reply has 100 tokens and 5 s, so a token may take 50 ms: that is at 40 other streams,
    # each of which stays for 5 s.
    trials = frame(
        [{"task": task, "budget": 100, "correct": 1, "output_tokens": 100} for task in "abc"]
    )
    asked = {"deadline": "5s", "latency": "10ms", "per_stream": "1ms", "capacity": 0.9}
    [fixed] = thinkclock.plan(trials, **asked).to_dict()["capacity"]
    assert fixed["requests_per_s"] == pytest.approx(40 / 5, rel=0.02)


def test_capacity_takes_the_servers_speed_from_a_benchmark(cli, public, smollm2):
    speed = public / "vllm_serve_llama8b_rates.jsonl"
    found = cli("plan --capacity 0.6 --deadline 1s..4s --json --speed", speed, smollm2).json
    rates = {each["way"]: each["requests_per_s"] for each in found["capacity"]}
    assert 0 < rates["fixed"] < rates["cut"] <= rates["policy"]
