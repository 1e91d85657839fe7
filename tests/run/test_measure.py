import asyncio
import json
import re
from functools import partial

import pytest

import thinkclock
from tests.conftest import DATA, KEY


def accuracy(outcome):
    return {row["budget"]: row["accuracy"] for row in outcome.json["rows"]}


@pytest.mark.parametrize("control", ["cut", "budget"])
def test_it_finds_the_scripted_curve_and_plan_reads_the_run(measure, cli, control):
    assert accuracy(measure(f"--json --control {control}")) == {0: 0, 20: 0.25, 40: 0.5, 80: 1}
    best = cli("plan run --json --clock paused,token:10 --deadline 5s").json["best"]
    assert [(each["budget"], each["pass_k"]) for each in best] == [(80, 1), (40, 0.5)]


def test_one_trace_serves_every_budget(measure, script, stored):
    assert measure("--no-check").code == 0
    thoughts = [each for each in script.requests if "continue_final_message" not in each]
    assert (len(thoughts), len(script.requests)) == (12, 60)
    assert all(
        trial["composed"] and trial["thinking_tokens"] == trial["budget"] for trial in stored()
    )


@pytest.mark.parametrize("control", ["cut", "budget"])
def test_a_dry_run_calls_nothing_and_bounds_the_real_one(measure, script, tmp_path, control):
    # It never stops thinking or answering by itself, and so takes all that it is allowed.
    script.length, script.answer = 10**6, lambda *_: "word " * 1000
    flags = f"--answer-tokens 8 --control {control} --no-check"
    [cost] = measure(f"{flags} --dry-run --json").json["rows"]
    assert not script.requests
    assert not (tmp_path / "run").exists()
    measure(flags)
    allowed = sum(request["max_tokens"] for request in script.requests)
    assert (cost["trials"], cost["calls"]) == (48, len(script.requests))
    assert cost["max_output_tokens"] == allowed
    assert 0.9 * allowed <= script.generated <= allowed
    assert measure(f"{flags} --dry-run --json").json["rows"][0]["calls"] == 0


def test_a_run_is_extended_with_only_what_it_lacks(measure, script, stored):
    measure("--no-check --attempts 1", "20,80")
    script.requests.clear()
    measure("--no-check --attempts 1", "20,40,80")
    assert len(script.requests) == 4
    assert accuracy(measure("--attempts 2 --json", "20,40,80")) == {20: 0.25, 40: 0.5, 80: 1}
    assert len(stored()) == 24


@pytest.mark.parametrize("change", ["--count 4", "--count 4 --attempts 2"])
def test_added_tasks_extend_a_run(measure, script, stored, change):
    measure("--no-check --attempts 1 --count 2", "80")
    pilot = stored()
    script.requests.clear()
    assert accuracy(measure(f"--attempts 1 --json {change}", "80")) == {80: 1}
    trials = stored()
    assert trials[:2] == pilot
    assert len(script.requests) == 2 * (len(trials) - 2)
    assert {trial["expected"] for trial in trials} == {"11", "31", "51", "71"}
    assert 'its task "t50" is missing' in measure("--attempts 1 --count 2", "80").err


def test_another_model_or_task_set_is_refused(measure, tasks):
    measure("--attempts 1")
    assert "a different model" in measure(model="vllm:other").err
    assert "give the same --answer-tokens," in measure("--answer-tokens 9").words
    tasks.write_text(tasks.read_text().replace("say 11", "say 12"))
    assert "a different task set" in measure().err


def test_only_the_answer_is_graded_and_it_can_be_graded_again(measure, script, cli, write):
    write("prompt,answer\nneed 1 say 5,t2\n", "tasks.csv")
    assert accuracy(measure("--json --grader regex", "20")) == {20: 0}
    script.requests.clear()
    assert accuracy(cli("grade run --json --grader operator:ne")) == {20: 1}
    assert cli("plan run --json").json["best"][0]["pass_k"] == 1
    assert not script.requests


def test_show_filters_traces(measure, cli):
    measure()
    shown = cli("show run --task t30 --budget 20 --outcome wrong").words
    assert "3 of 3" in shown
    assert all(
        text in shown for text in ("need 30 say 31", "t19 t20 answer -1 extracted -1 expected 31")
    )
    assert 'Did you mean "t30"' in cli("show run --task t300").err


def test_an_overshoot_is_stored_flagged_and_charged(measure, script, stored, cli):
    script.length, script.obeys = 2500, False
    outcome = measure("--control budget --attempts 1 --count 1 --answer-tokens 4000", "512")
    assert "Overshoot" in outcome.err
    assert [(each["budget"], each["thinking_tokens"]) for each in stored()] == [(512, 2500)]
    [row] = cli("plan run --json --clock token:100 --deadline 10s").json["rows"]
    assert (row["pass_1"], row["late"]) == (0, 1)


def test_a_budget_with_no_effect_is_never_called_enough(measure, script, cli):
    script.length, script.obeys = 1000, False
    ignored = partial(measure, budgets="16,64,256")
    outcome = ignored("--control budget")
    assert (outcome.code, len(script.requests)) == (2, 2)
    assert "The budget has no effect on this server" in outcome.err
    ignored("--control budget --no-check --attempts 1 --count 2")
    assert cli("plan run").words.startswith("The budget has no effect on this server")


@pytest.mark.parametrize("prefill", ["refuse", "restart"])
def test_a_server_that_cannot_be_forced_scores_nothing(measure, script, stored, prefill):
    script.prefill = prefill
    outcome = measure(model="openai:m")
    assert (outcome.code, stored()) == (2, [])
    assert "Forcing an answer is unsupported" in outcome.err
    with_own_budget = measure("--json")
    assert accuracy(with_own_budget)[40] == 0.5
    assert "Its own budget is used" in with_own_budget.err


def test_missing_usage_is_a_warning_and_stays_unknown(measure, script, stored):
    script.usage = "none"
    assert "reports no token usage" in measure("--attempts 1").err
    assert {trial["output_tokens"] for trial in stored()} == {None}


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_effort_labels_are_measured(measure, provider):
    outcome = measure("--json --attempts 1", "high,low", f"{provider}:m")
    assert accuracy(outcome) == {"low": 0.25, "high": 1}


def test_retries_are_bounded_and_kept_apart_from_the_models_time(measure, script, stored):
    flags = "--no-check --control budget --attempts 1 --count 2"
    script.fail = lambda body: 503 if "need 30" in str(body) else 429 * (len(script.requests) < 3)
    assert "--retry-errors" in measure(flags, "80").err
    passed, failed = stored()
    assert (passed["retries"], failed["retries"], len(script.requests)) == (2, 3, 7)
    assert passed["waited_s"] >= 0.04
    assert (passed["outcome"], failed["outcome"]) == ("right", "error")
    script.fail = lambda _: None
    assert accuracy(measure(f"{flags} --json", "80")) == {80: 0.5}
    assert accuracy(measure(f"{flags} --json --retry-errors", "80")) == {80: 1}
    assert len(script.requests) == 8


@pytest.mark.parametrize(("status", "code"), [(401, 2), (400, 0)])
def test_a_refused_key_stops_at_once_and_no_key_is_kept(measure, script, tmp_path, status, code):
    script.fail = lambda _: status
    outcome = measure("--no-check --attempts 1 --count 1")
    assert (outcome.code, len(script.requests)) == (code, 1)
    assert KEY not in outcome.words + "".join(each.read_text() for each in tmp_path.glob("run/*"))


def test_times_from_unlike_hosts_are_not_pooled_silently(measure, cli, tmp_path):
    measure("--attempts 1")
    assert "unlike hosts" not in cli("plan run --deadline 1s").err
    log = tmp_path / "run" / "log.jsonl"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    [*_, last_trial] = (record for record in records if record["type"] == "trial")
    last_trial["hardware"] = "H100"
    log.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "unlike hosts" in cli("plan run --deadline 1s").err


def test_it_runs_inside_a_notebooks_event_loop(script, tasks, tmp_path):
    async def cell():
        flags = {"base_url": script.url, "tasks": tasks, "budgets": [40], "out": tmp_path / "run"}
        return thinkclock.measure("vllm:m", **flags)._repr_html_()

    assert "50.0" in asyncio.run(cell())


def test_the_embedded_model_is_measured(small_model, tmp_path):
    flags = {"tasks": "chains-plain", "count": 2, "attempts": 2, "budgets": [0, 8, 24]}
    run = thinkclock.measure(f"local:{small_model}", out=tmp_path / "run", **flags)
    trials = thinkclock.show(run).to_dict()["rows"]
    assert sorted(trial["thinking_tokens"] for trial in trials) == [0] * 4 + [8] * 4 + [24] * 4
    assert all(trial["answer"].startswith("The answer is") for trial in trials)


def test_a_real_llama_server_is_measured(llama_server, tmp_path):
    flags = {"tasks": "chains-plain", "count": 1, "attempts": 1, "base_url": llama_server}
    flags |= {"budgets": [8, 24], "temperature": 0, "answer_tokens": 24}
    trials = thinkclock.show(thinkclock.measure("llamacpp:m", out=tmp_path / "a", **flags))
    longer, shorter = trials.to_dict()["rows"]
    assert longer["thinking"].startswith(shorter["thinking"])
    assert (shorter["thinking_tokens"], longer["thinking_tokens"]) == (8, 24)
    assert shorter["answer"].startswith("The answer is")
    # This model's template has no thinking tags, so the server ignores its own budget.
    with pytest.raises(thinkclock.InputError, match="no effect"):
        thinkclock.measure("llamacpp:m", out=tmp_path / "b", control="budget", **flags)


def test_stored_runs_of_format_version_1_open():
    measured, played = (thinkclock.plan(DATA / name) for name in ("run-v1", "episodes-v1"))
    assert (measured.budget, measured.table["pass_1"].to_list()) == (40, [0, 0.5])
    assert set(played.table["clock"]) == {"paused", "token:4"}


def test_a_cut_is_priced_as_the_two_calls_that_serving_makes(cli, measure, script):
    # As a server does, it counts the thinking that a call is handed among the prompt's tokens.
    def count_the_thought(chunk):
        if "usage" in chunk:
            last = script.requests[-1]["messages"][-1]
            handed = len(re.findall(r"t\d+ ", last["content"]))
            chunk["usage"]["prompt_tokens"] += handed
        return chunk

    script.rewrite = count_the_thought
    measure("--attempts 1", budgets="0,40,500")
    rows = cli("plan run --price 1,10 --json").json["rows"]
    no_thinking = 200 + 10 * 1
    cut = 200 + (200 + 40) + 10 * (40 + 1)
    own_end = 200 + 10 * (100 + 1)
    assert [row["mean_cost"] * 1e6 for row in rows] == pytest.approx([no_thinking, cut, own_end])


def test_a_dry_run_bounds_the_cost_of_the_run(measure, script):
    [bound] = measure("--dry-run --price 1,10 --answer-tokens 1 --json").json["rows"]
    assert not script.requests
    measure("--no-check --answer-tokens 1")
    read = sum(200 + len(body["messages"][-1]["content"].split()) for body in script.requests)
    spent = (read + 10 * script.generated) / 1e6
    assert spent <= bound["max_cost"] <= 3 * spent
    assert "--dry-run" in measure("--price 1,10").err
