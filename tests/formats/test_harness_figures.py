"""What tau2-bench and lm-evaluation-harness record that is not the model's own."""

import json

import pytest

from thinkclock.formats.sources import Reader
from thinkclock.report.notices import paragraph


def read(path, score=None):
    trials = Reader({}, score).read([path]).trials
    return trials.frame.to_dicts(), paragraph(trials.warnings)


def message(role, at_s, **more):
    return {"role": role, "timestamp": f"2025-07-17T15:00:{at_s:02}", **more}


def conversation(**timing):
    """The agent takes 2 s and 3 s. The simulated user takes 10 s twice, and the tool 4 s."""
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    details = {
        "prompt_tokens_details": {"cached_tokens": 60},
        "completion_tokens_details": {"reasoning_tokens": 15},
    }
    return [
        message("assistant", 0, cost=0.0, usage=None),
        message("user", 10, usage=usage, **timing),
        message("assistant", 12, usage=usage, **timing),
        message("tool", 16),
        message("assistant", 19, usage=usage, raw_data={"usage": usage | details}, **timing),
        message("user", 29, usage=usage, **timing),
    ]


@pytest.fixture
def simulation(write):
    """Reads a tau2-bench file of one simulation, with any fields changed."""

    def simulation(**fields):
        usual = {
            "task_id": "a",
            "trial": 0,
            "start_time": "2025-07-17T15:00:00",
            "duration": 29,
            "agent_cost": 0.25,
            "user_cost": 4,
            "reward_info": {"reward": 1.0},
            "messages": conversation(),
        }
        document = {"info": {"agent_info": {"llm": "m"}}, "simulations": [usual | fields]}
        [trial], warnings = read(write(json.dumps(document), "tau2.json"))
        return trial, warnings

    return simulation


@pytest.mark.parametrize(("timing", "seconds"), [({}, 5), ({"generation_time_seconds": 1.5}, 3)])
def test_tau2_figures_are_the_agents_without_the_simulated_user(simulation, timing, seconds):
    trial, warnings = simulation(messages=conversation(**timing))
    tokens = [trial[f"{kind}_tokens"] for kind in ("prompt", "cached", "thinking", "output")]
    assert tokens == [200, 60, 15, 40]
    assert (trial["seconds"], trial["cost"], warnings) == (seconds, 0.25, "")


def test_tau2_without_messages_says_that_its_seconds_are_not_the_agents(simulation):
    trial, warnings = simulation(messages=None, agent_cost=0.0)
    assert (trial["seconds"], trial["output_tokens"], trial["cost"]) == (29, None, None)
    assert "seconds cover the whole conversation" in warnings


def test_a_tau2_simulation_that_broke_down_is_an_error_and_not_instant(simulation):
    trial, _ = simulation(
        termination_reason="infrastructure_error",
        info={"error": "reset"},
        reward_info=None,
        duration=0.0,
        messages=[],
    )
    assert (trial["error"], trial["seconds"]) == ("infrastructure_error: reset", None)
    trial, _ = simulation(termination_reason="user_error", reward_info={"reward": 0.0})
    assert trial["error"] == "user_error"


@pytest.fixture
def samples(write):
    def samples(*lines):
        usual = {"doc_id": 0, "resps": [["4"]], "filtered_resps": ["4"]}
        return write("\n".join(json.dumps(usual | line) for line in lines), "samples.jsonl")

    return samples


def test_lm_eval_filters_that_have_no_names_are_not_attempts(samples):
    path = samples({"exact_match": 0}, {"exact_match": 1})
    assert [trial["correct"] for trial in read(path)[0]] == [False]
    assert [trial["correct"] for trial in read(path, "filter-2")[0]] == [True]


def test_lm_eval_passes_over_a_metric_that_is_no_mark(samples):
    line = {"metrics": ["perplexity", "acc"], "perplexity": -3.2, "acc": 1}
    [trial], warnings = read(samples(line | {"resps": [[["-3.2", "True"]]]}))
    assert trial["correct"]
    assert "the model did no thinking" in warnings


def test_lm_eval_reports_votes_and_documents_left_out(samples):
    _, warnings = read(samples({"acc": 1, "resps": [["4", "4", "5"]]}, {"doc_id": 1}))
    assert "may be a vote's" in warnings
    assert "left out for want of that score: 1 document" in warnings


def test_a_cost_that_rests_on_a_count_without_the_thinking_is_not_passed_on(simulation):
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    usage["completion_tokens_details"] = {"reasoning_tokens": 500}
    trial, warnings = simulation(messages=[message("assistant", 2, usage=usage)])
    assert (trial["output_tokens"], trial["cost"]) == (520, None)
    assert "counts leave out the thinking" in warnings


def test_turns_that_outlast_their_conversation_are_not_believed(simulation):
    trial, warnings = simulation(messages=conversation(generation_time_seconds=3600))
    assert (trial["seconds"], "whole conversation" in warnings) == (29, True)


def test_a_reply_that_took_no_time_is_not_taken_to_be_on_time(simulation):
    trial, warnings = simulation(messages=conversation(generation_time_seconds=0.0))
    assert (trial["seconds"], "0 s" in warnings) == (None, True)
