"""An object of the wrong kind is refused with InputError, at every entry point that takes one."""

import asyncio
from functools import partial

import polars as pl
import pytest

import thinkclock
from tests.probe_tables import probe_rows
from tests.scripted import Direct, Script
from thinkclock.worlds.auction import Auction

MODEL = Direct(Script(length=3))
ROWS = [{"prompt": "need 1 say 7", "answer": "7"}]
POLICY = {"steps": [{"from_s": 0, "budget": 2}]}
PROBES = pl.DataFrame(probe_rows(0, tasks=2, attempts=1), infer_schema_length=None)

ANYWHERE = {"a number": 42, "an object": object(), "a list of numbers": [1, 2]}
"""What no argument below takes."""
NEAR_MISSES = {
    "tasks": {"a class": thinkclock.Task, "one row": ROWS[0], "bytes": b"tasks.csv"},
    "grader": {"a class": Auction, "a dict": {"name": "exact"}, "no gold": lambda _, task: True},
    "model": {"a class": Direct, "a function": print, "a dict": {"name": "m"}},
    "policy": {"a class": thinkclock.Policy, "a result's class": thinkclock.PlanResult},
    "trials": {"a class": pl.DataFrame, "a column": pl.Series([1]), "a dict": {"task": ["a"]}},
    "stop_rule": {"a class": thinkclock.Probe, "no parameter": lambda: True, "a text": "sure"},
    "messages": {"a class": thinkclock.Request, "one message": {"role": "user", "content": "hi"}},
    "world": {"a dict": {"name": "auction"}},
}


@pytest.fixture(scope="module")
def calls():
    """Each entry point, with arguments that it takes."""
    run_settings = {"model": MODEL, "tasks": ROWS, "check": False, "grader": "exact"}
    measured = run_settings | {"budgets": [8], "attempts": 1}
    played = run_settings | {"world": "desk", "policy": POLICY, "episodes": 1, "clock": "paused"}
    served = {"model": MODEL, "policy": POLICY}
    asked = {"messages": "need 1 say 7", "deadline": "1m"}
    run = thinkclock.measure(**measured)

    def to_its_end(function, **arguments):
        return asyncio.run(function(**arguments))

    with thinkclock.Governor(**served) as governor:

        async def read_stream(**arguments):
            return [event async for event in governor.stream_async(**arguments)]

        yield {
            "measure": partial(thinkclock.measure, **measured),
            "measure_async": partial(to_its_end, thinkclock.measure_async, **measured),
            "play": partial(thinkclock.play, **played),
            "plan": partial(thinkclock.plan, trials=PROBES),
            "simulate": partial(thinkclock.simulate, curve="saturating:64", budgets=[8]),
            "show": partial(thinkclock.show, run=run),
            "grade": partial(thinkclock.grade, run=run),
            "check_model": partial(thinkclock.check_model, model=MODEL, prompt="need 1 say 7"),
            "check_world": partial(thinkclock.check_world, world=Auction()),
            "serve": partial(thinkclock.serve, **served, port=0),
            "proxy_app": partial(thinkclock.proxy_app, **served),
            "Governor": lambda **changed: thinkclock.Governor(**served | changed).close(),
            "ask": partial(governor.ask, **asked),
            "ask_async": partial(to_its_end, governor.ask_async, **asked),
            "stream": lambda **changed: list(governor.stream(**asked | changed)),
            "stream_async": partial(to_its_end, read_stream, **asked),
        }


ARGUMENTS = {
    "measure": ["model", "tasks", "grader", "columns"],
    "measure_async": ["model", "tasks", "grader"],
    "play": ["world", "model", "tasks", "grader", "policy"],
    "plan": ["trials", "stop_rule", "columns", "speed"],
    "simulate": ["curve", "speed"],
    "show": ["run"],
    "grade": ["run", "grader"],
    "check_model": ["model"],
    "check_world": ["world", "actions"],
    "serve": ["model", "policy", "stop_rule", "log"],
    "proxy_app": ["model", "policy", "stop_rule", "log", "deadline"],
    "Governor": ["model", "policy", "stop_rule"],
    "ask": ["messages"],
    "ask_async": ["messages"],
    "stream": ["messages"],
    "stream_async": ["messages"],
}
CASES = [
    pytest.param(function, {argument: value}, id=f"{function}-{argument}-{kind}")
    for function, arguments in ARGUMENTS.items()
    for argument in arguments
    for kind, value in (ANYWHERE | NEAR_MISSES.get(argument, {})).items()
]


@pytest.mark.parametrize("function", [name for name in ARGUMENTS if name != "serve"])
def test_the_other_arguments_are_sound(calls, function):
    """Or the refusals below would show nothing. `serve` never returns, and is as `proxy_app`."""
    calls[function]()


@pytest.mark.parametrize(
    ("function", "changed"),
    [
        *CASES,
        ("check_world", {"world": Auction}),
        ("play", {"world": Auction()}),
        ("plan", {"on_time": "0.9"}),
        ("plan", {"max_cost": "$1"}),
        ("plan", {"capacity": "75%"}),
        ("simulate", {"budgets": 8}),
        ("Governor", {"model": "vllm:m", "base_url": 8000}),
        ("Governor", {"policy": thinkclock.Policy(POLICY["steps"])}),
        ("Governor", {"policy": thinkclock.Policy(())}),
        ("ask", {"max_tokens": "5"}),
        ("proxy_app", {"api_key": ""}),
        ("plan", {"stop_rule": lambda _: "no"}),
    ],
)
def test_an_object_of_the_wrong_kind_is_bad_input(calls, function, changed):
    with pytest.raises(thinkclock.InputError):
        calls[function](**changed)


@pytest.mark.parametrize("saver", ["save_table", "save_chart", "save_report", "save_policy"])
def test_a_result_is_saved_only_to_a_path(calls, saver):
    with pytest.raises(thinkclock.InputError, match="`path`"):
        getattr(calls["plan"](), saver)(3)


def test_a_misspelt_argument_is_named_with_the_right_one(calls):
    with pytest.raises(TypeError, match=r"^measure\(\).*attempts"):
        calls["measure"](atempts=2)


def test_the_newer_name_of_max_tokens_caps_a_reply_too(calls):
    assert calls["ask"](max_completion_tokens=2).output_tokens <= 2 < calls["ask"]().output_tokens


def test_a_grader_whose_gold_is_no_sample_reply_is_taken(calls):
    run = calls["measure"](
        tasks=[{"prompt": "need 1 say 8", "answer": "even"}],
        grader=lambda answer, expected: (int(answer) % 2 == 0) == (expected == "even"),
    )
    assert run.table["correct"].to_list() == [True]
