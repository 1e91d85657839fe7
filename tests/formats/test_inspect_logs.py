"""Logs that the real Inspect writes, against what its mock model is known to have spent."""

import json
import math
import weakref

import anyio
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ModelCost,
    ModelInfo,
    ModelOutput,
    ModelUsage,
    get_model,
    model_origin,
    set_model_info,
)
from inspect_ai.scorer import Score, accuracy, match, score, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import collect

from thinkclock.core.errors import InputError
from thinkclock.formats.harnesses import inspect as inspect_logs
from thinkclock.formats.sources import Reader
from thinkclock.report.notices import paragraph

CALL_S = 0.02
USAGE = {
    "input_tokens": 10,
    "input_tokens_cache_read": 30,
    "input_tokens_cache_write": 5,
    "output_tokens": 40,
    "reasoning_tokens": 35,
    "total_tokens": 85,
}


async def reply(messages, tools, choice, config):
    """Says yes, after a call of its tool if it has one. It spends 1,000 tokens on an aside."""
    await anyio.sleep(600 if messages[-1].text == "stall" else CALL_S)
    output = ModelOutput.from_content("mock", "yes")
    if tools and messages[-1].role != "tool":
        output = ModelOutput.for_tool_call("mock", tools[0].name, {})
    output.usage = ModelUsage(**USAGE)
    if messages[-1].text == "aside":
        output.usage = ModelUsage(input_tokens=1000, output_tokens=1000, total_tokens=2000)
    return output


def mock(name="model"):
    return get_model(f"mockllm/{name}", custom_outputs=reply)


@scorer(metrics=[accuracy()])
def graded_by(model=None):
    async def grade(state, target):
        await get_model(model).generate("aside")
        return Score(value="C")

    return grade


@scorer(metrics=[accuracy()])
def by_id(scores):
    async def grade(state, target):
        return scores[state.sample_id - 1]

    return grade


@solver
def doing(work):
    """Does some work of its own, and then has the model answer."""

    async def solve(state, generate):
        await work(state)
        return await generate(state)

    return solve


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs Inspect on the mock model. Options that are not the task's go to the evaluation."""
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "cache"))

    def evaluate(solver=None, scorer=None, prompts=("question",), **options):
        task = inspect_ai.Task(
            dataset=[Sample(prompt, target="yes") for prompt in prompts],
            solver=solver or generate(),
            scorer=scorer or match(),
        )
        options = {"model": mock(), "log_dir": str(tmp_path), "display": "none"} | options
        [log] = inspect_ai.eval(task, log_realtime=False, **options)
        assert log.status == "success", log.error
        return log

    return evaluate


def read(path, score=None):
    """The trials of a log, and all its warnings as one text."""
    trials = Reader({}, score).read([path]).trials
    return trials.frame.sort("task", "attempt").to_dicts(), paragraph(trials.warnings)


def times_s(log):
    """The times that Inspect recorded for the calls of its first sample."""
    return [event.output.time for event in log.samples[0].events if event.event == "model"]


def rewritten(log, change):
    """The path of a JSON log, once a function has changed its first sample."""
    with open(log.location) as file:
        document = json.load(file)
    change(document["samples"][0])
    with open(log.location, "w") as file:
        json.dump(document, file)
    return log.location


@pytest.mark.parametrize(("grader", "log_format"), [(None, "eval"), ("other", "json")])
def test_a_grader_adds_no_time_tokens_or_cost(evaluate, grader, log_format):
    price = ModelCost(input=1e3, output=2e3, input_cache_read=100, input_cache_write=1e3)
    set_model_info("mockllm/priced", ModelInfo(cost=price))
    grading = graded_by(mock(grader) if grader else None)
    log = evaluate(scorer=grading, model=mock("priced"), log_format=log_format)
    [trial], warnings = read(log.location)
    own_s, _ = times_s(log)
    assert trial["seconds"] == pytest.approx(own_s)
    tokens = [trial[f"{kind}_tokens"] for kind in ("prompt", "cached", "thinking", "output")]
    assert tokens == [45, 30, 35, 40]
    assert trial["cost"] == pytest.approx(0.010 + 0.003 + 0.005 + 0.080)
    assert not warnings


def test_calls_in_turn_add_up_without_the_tool_between_them(evaluate):
    @tool
    def wait():
        async def execute():
            """Waits."""
            await anyio.sleep(0.1)
            return "done"

        return execute

    log = evaluate([use_tools(wait()), generate()])
    [trial], _ = read(log.location)
    assert trial["seconds"] == pytest.approx(sum(times_s(log)))
    assert (trial["output_tokens"], trial["prompt_tokens"], trial["cost"]) == (80, 90, None)


@pytest.mark.parametrize("connections", [1, 3])
def test_calls_made_together_count_once_though_they_queue(evaluate, connections):
    async def draft(state):
        await collect(*(get_model().generate("draft") for _ in range(3)))

    log = evaluate(doing(draft), max_connections=connections, log_format="json")
    [trial], _ = read(log.location)
    *drafts_s, last_s = times_s(log)
    # On a loaded machine, one draft may end before the next has been asked for.
    drafts = [event for event in log.samples[0].events if event.event == "model"][:3]
    if max(each.timestamp for each in drafts) < min(each.completed for each in drafts):
        assert trial["seconds"] == pytest.approx(max(drafts_s) + last_s)
    assert trial["output_tokens"] == 160


def test_simulated_users_critics_and_scores_on_the_way_are_not_the_model(evaluate):
    async def consult(state):
        with model_origin("environment"):
            await get_model().generate("aside")
        await get_model(role="critic").generate("aside")
        await mock("other").generate("aside")
        await score(state)

    log = evaluate(doing(consult), graded_by(), model_roles={"critic": mock()})
    [trial], warnings = read(log.location)
    assert (trial["seconds"], trial["output_tokens"]) == pytest.approx((times_s(log)[-2], 40))
    assert "another model or role helped" in warnings


def test_a_failed_try_and_the_wait_after_it_are_left_out(evaluate, monkeypatch):
    failures = [ConnectionError("busy")]

    async def fail_once(*request):
        if failures:
            raise failures.pop()
        return await reply(*request)

    model = get_model("mockllm/flaky", custom_outputs=fail_once)
    monkeypatch.setattr(model.api, "should_retry", lambda error: True)
    monkeypatch.setattr(model.api, "retry_wait", lambda: lambda state: 0.1)
    log = evaluate(model=model)
    [trial], _ = read(log.location)
    _, answered_s = times_s(log)
    assert (trial["seconds"], trial["output_tokens"]) == pytest.approx((answered_s, 40))


def test_a_cached_reply_keeps_the_figures_of_the_call_that_made_it(evaluate):
    model = mock()
    first = evaluate(generate(cache=True), model=model)
    [trial], warnings = read(evaluate(generate(cache=True), model=model).location)
    assert (trial["seconds"], trial["output_tokens"]) == pytest.approx((*times_s(first), 40))
    assert "in 1 trial, replies came from Inspect's cache" in warnings


def test_a_call_that_a_time_limit_cuts_off_has_its_time_and_no_count(evaluate):
    log = evaluate(prompts=["stall"], time_limit=2)
    [trial], warnings = read(log.location)
    assert 0 < trial["seconds"] <= log.samples[0].total_time
    assert trial["output_tokens"] is None
    assert "Inspect's time limit stopped the model" in warnings


def test_the_call_that_passes_a_token_limit_counts(evaluate):
    log = evaluate(token_limit=10)
    [trial], warnings = read(log.location)
    assert (trial["seconds"], trial["output_tokens"]) == pytest.approx((*times_s(log), 40))
    assert "Inspect's token limit" in warnings


def test_a_solver_that_changes_the_budget_or_the_model_is_reported(evaluate):
    @solver
    def elsewhere():
        async def solve(state, generate):
            config = inspect_ai.model.GenerateConfig(reasoning_tokens=999)
            state.output = await mock("other").generate("question", config=config)
            return state

        return solve

    [trial], warnings = read(evaluate(elsewhere(), reasoning_tokens=64).location)
    assert trial["output_tokens"] == 40
    assert "the figures are those of mockllm/other" in warnings
    assert "another thinking budget than the log's 64" in warnings


def test_a_solver_that_calls_no_model_is_timed_up_to_its_scoring(evaluate):
    @solver
    def outside():
        async def solve(state, generate):
            await anyio.sleep(CALL_S)
            return state

        return solve

    log = evaluate(outside(), graded_by())
    [trial], warnings = read(log.location)
    [grader_s] = times_s(log)
    assert 0 < trial["seconds"] < log.samples[0].working_time - grader_s / 2
    assert trial["output_tokens"] is None
    assert "those of the whole solver" in warnings


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_a_sample_with_no_score_is_one_error(evaluate, log_format):
    scores = [None, Score.unscored(), *(Score(value=value) for value in ("C", "N", "0.5", "yes"))]
    log = evaluate(scorer=[by_id(scores), match()], prompts="abcdef", log_format=log_format)
    trials, warnings = read(log.location)
    assert [trial["correct"] for trial in trials] == [None, None, True, False, False, True]
    assert [trial["error"] for trial in trials] == ["not scored"] * 2 + [None] * 4
    assert [trial["task"] for trial in trials if not trial["answered"]] == ["4"]
    assert "in 2 trials, there is no score" in warnings


def test_an_unscored_sample_does_not_hide_a_scorers_metrics(evaluate):
    scores = [Score.unscored(), Score(value={"right": 1, "style": math.nan, "length": 7})]
    log = evaluate(scorer=by_id(scores), prompts="ab")
    assert [trial["correct"] for trial in read(log.location)[0]] == [None, True]
    assert [trial["correct"] for trial in read(log.location, "style")[0]] == [None, None]
    with pytest.raises(InputError, match='task "2" has the score "7", which is no mark'):
        read(log.location, "length")


def test_a_sample_that_fails_is_an_error_with_unknown_figures(evaluate):
    async def crash(state):
        raise RuntimeError("no sandbox")

    [trial], _ = read(evaluate(doing(crash), fail_on_error=False).location)
    assert "no sandbox" in trial["error"]
    assert (trial["seconds"], trial["output_tokens"]) == (None, None)


def test_older_layouts_give_the_models_own_figures_or_say_that_they_cannot(evaluate):
    log = evaluate(scorer=graded_by(), log_format="json")
    own_s, _ = times_s(log)

    def without_origins(sample):
        for event in sample["events"]:
            event.pop("origin", None)

    def with_steps(sample):
        own, grading = (
            {key: event[key] for key in ("event", "timestamp", "model", "output")}
            for event in sample["events"]
            if event["event"] == "model"
        )
        # The input tokens of these versions include the cached ones.
        own["output"]["usage"] |= {"input_tokens": 45}
        step = {"event": "step", "type": "scorer"}
        sample["events"] = [
            own | {"pending": True, "output": {}},  # A try that failed.
            {"event": "subtask", "events": [own]},
            {"event": "sample_limit", "timestamp": grading["timestamp"]},
            step | {"action": "begin"},
            grading,
            step | {"action": "end"},
        ]

    for layout in (without_origins, with_steps):
        [trial], warnings = read(rewritten(log, layout))
        figures = (trial["seconds"], trial["prompt_tokens"], trial["output_tokens"])
        assert figures == pytest.approx((own_s, 45, 40))
        assert not warnings

    [trial], warnings = read(rewritten(log, lambda sample: sample.pop("events")))
    assert trial["seconds"] == log.samples[0].working_time
    assert "seconds are working time, with any tools and scoring" in warnings


def test_a_transcript_is_let_go_once_its_sample_is_read(evaluate, monkeypatch):
    class Events(list):
        """A list that can be watched."""

    read_entry = inspect_logs._read_entry
    transcripts = []
    held = []

    def watched(*arguments):
        held.append(sum(transcript() is not None for transcript in transcripts))
        document = read_entry(*arguments)
        if "events" in document:
            document["events"] = Events(document["events"])
            transcripts.append(weakref.ref(document["events"]))
        return document

    log = evaluate(prompts="abcd")
    monkeypatch.setattr(inspect_logs, "_read_entry", watched)
    read(log.location)
    assert len(transcripts) == 4
    assert max(held) <= 1
