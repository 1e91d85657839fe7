"""The ending is part of the choice: measured from one trace, planned on, and served."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from tests.conftest import DATA
from tests.scripted import Direct, Script, in_virtual_time, solve
from thinkclock.core.budgets import BOXED_PREFIX, JSON_PREFIX, LINE_PREFIX, Budget, Ending
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Answer, Control
from thinkclock.thinking.loop import Limits

RAMBLE = " and so on" * 10


class Scripted(Direct):
    """Writes its answer in the given pieces."""

    pieces = ()

    async def stream(self, call):
        async for event in super().stream(call):
            if isinstance(event, Answer):
                for piece in self.pieces:
                    yield Answer(piece, 1)
            else:
                yield event


@pytest.mark.parametrize(
    ("prefix", "kept", "dropped"),
    [
        (BOXED_PREFIX, r"\frac{1}{\sqrt{2}}}", ". Since {x}"),
        (BOXED_PREFIX, "never closed", "\nand more}"),
        (LINE_PREFIX, "\n\nParis, {of} course", "\nIt is"),
        (JSON_PREFIX, '{\n"a": 1\n}\n```', "\nThat is"),
        ("The answer is", " 7.", ""),
    ],
)
@given(data=st.data())
def test_a_brief_answer_ends_where_it_closes_however_it_is_chunked(prefix, kept, dropped, data):
    text = kept + dropped
    cuts = sorted(data.draw(st.sets(st.integers(1, len(text) - 1))))
    model = Scripted(Script(length=5))
    model.pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    loop = Limits(Control.CUT, brief_prefix=prefix).loop(
        model, Request.of_prompt("?"), Budget(9, ending=Ending.BRIEF)
    )
    reply = in_virtual_time(loop.run())
    assert (reply.answer, reply.finish) == (prefix + kept, "stop")


@given(
    length=st.integers(1, 30),
    budget=st.integers(0, 35),
    ending=st.sampled_from(Ending),
)
def test_a_replay_gives_what_a_call_of_its_own_would(length, budget, ending):
    script = Script(length=length, token_s=0.01, answer=lambda _, n: f"{n}}}{RAMBLE}")
    model = Direct(script)
    limits = Limits(Control.CUT, brief_prefix=BOXED_PREFIX)

    def loop(tokens, ending):
        return limits.loop(model, Request.of_prompt("?"), Budget(tokens, ending=ending))

    trace = in_virtual_time(loop(35, Ending.FULL).record())
    shared = in_virtual_time(loop(budget, ending).run(trace))
    direct = in_virtual_time(loop(budget, ending).run())
    assert (shared.thinking, shared.answer) == (direct.thinking, direct.answer)
    assert shared.usage.output_tokens == direct.usage.output_tokens
    assert shared.usage.seconds == pytest.approx(direct.usage.seconds)


@pytest.fixture
def rambling(script):
    script.length = 60
    script.answer = lambda prompt, thought: f"{solve(prompt, thought)}}}{RAMBLE}"
    return script


def test_both_endings_are_measured_from_one_trace(measure, rambling, stored):
    rows = measure("--endings brief,full --attempts 1 --no-check --json").json["rows"]
    assert [(row["budget"], row["ending"], row["accuracy"]) for row in rows] == [
        (budget, ending, accuracy)
        for budget, accuracy in [(0, 0), (20, 0.25), (40, 0.5), (80, 0.75)]
        for ending in ("brief", "full")
    ]
    thinking_calls = [each for each in rambling.requests if each["messages"][-1]["role"] == "user"]
    assert len(thinking_calls) == 4
    answers = {trial["ending"]: trial["answer"] for trial in stored("--task t10 --budget 80")}
    assert answers == {"brief": "The answer is \\boxed{11}", "full": "11}" + RAMBLE}


@pytest.mark.parametrize(("first", "thinks_again"), [("full", 0), ("brief", 4)])
def test_a_run_thinks_again_for_a_new_ending_only_to_get_the_models_own_answer(
    measure, rambling, stored, first, thinks_again
):
    assert measure(f"--endings {first} --attempts 1 --no-check").code == 0
    rambling.requests.clear()
    assert measure("--endings full,BRIEF --attempts 1 --no-check").code == 0
    assert len(stored()) == 32
    assert sum(each["messages"][-1]["role"] == "user" for each in rambling.requests) == thinks_again
    assert not any(trial["forced"] for trial in stored("--budget 80") if trial["ending"] == "full")


@pytest.mark.parametrize(
    ("row", "flags", "prefix"),
    [
        ("?,7", "", BOXED_PREFIX),
        ("?,Paris", "", LINE_PREFIX),
        ('?,"{""a"": 1}"', "", JSON_PREFIX),
        ("?,7", "--answer-prefix So:", "So:"),
    ],
)
def test_the_prefix_suits_the_grader(measure, write, stored, row, flags, prefix):
    write(f"prompt,answer\n{row}\n", "tasks.csv")
    measure(f"--endings brief --attempts 1 {flags}", budgets="8")
    assert stored()[0]["answer"] == f"{prefix}-1"


@pytest.mark.parametrize(
    ("flags", "budgets", "model", "message"),
    [
        ("--endings short", "8", "vllm:m", '--endings: "short" is not an ending'),
        ("--endings brief", "low", "vllm:m", "a brief ending needs the control cut"),
        ("--endings brief", "1024", "anthropic:m", "a brief ending needs the control cut"),
        ("--endings brief --control budget", "8", "vllm:m", "a brief ending needs the control cut"),
    ],
)
def test_an_ending_that_cannot_be_had_is_refused_before_any_call(
    measure, script, flags, budgets, model, message
):
    outcome = measure(flags, budgets, model)
    assert (outcome.code, script.requests) == (2, [])
    assert message in outcome.words


@pytest.fixture
def crossing(write):
    """Trials in which a full answer with no thinking lies between two brief ones, in time too."""
    arms = {
        (64, "brief"): (1, 3),
        (0, "full"): (3, 7),
        (256, "brief"): (5, 9),
        (256, "full"): (9, 8),
    }
    rows = [
        f"t{task},{budget},{ending},{task < solved},{seconds},{budget},{seconds * 60 + 10}\n"
        for (budget, ending), (seconds, solved) in arms.items()
        for task in range(10)
    ]
    return write(
        "task,budget,Ending,correct,seconds,thinking_tokens,output_tokens\n" + "".join(rows)
    )


@pytest.mark.parametrize(
    ("deadline", "best"), [("2s", (64, "brief")), ("4s", (0, "full")), ("20s", (256, "brief"))]
)
def test_the_best_choice_changes_in_kind_with_the_deadline(crossing, deadline, best):
    planned = thinkclock.plan(crossing, deadline=deadline)
    assert (planned.budget, planned.ending) == best
    assert f"{best[0]} tokens with the {best[1]} ending" in " ".join(str(planned).split())


def test_a_policy_steps_from_brief_to_full_and_back_as_the_stored_sample_does(crossing, tmp_path):
    thinkclock.plan(crossing, deadline="1s..9s").save_policy(tmp_path / "policy.json")
    policy = read_policy(tmp_path / "policy.json")
    assert [(step.from_s, str(step.budget), step.answer_tokens) for step in policy.steps] == [
        (0, "64 brief", 6),
        (3, "0 full", 190),
        (5, "256 brief", 54),
    ]
    # The sample is from a release that stored no `spent_share`.
    steps = tuple(replace(step, spent_share=None) for step in policy.steps)
    assert replace(policy, steps=steps) == read_policy(DATA / "policy-v2.json")


def test_a_column_of_that_name_about_something_else_is_left_out(write):
    planned = thinkclock.plan(write("task,budget,ending,correct\na,8,stop,1\nb,8,length,0\n"))
    assert (planned.budget, planned.ending) == (8, None)
    assert '"ending" holds no brief or full' in " ".join(planned.warnings)
    with pytest.raises(thinkclock.InputError, match=r'row 3.*"breif" is not an ending'):
        thinkclock.plan(write("task,budget,ending,correct\na,8,brief,1\nb,8,breif,0\n"))


def test_the_governor_keeps_time_for_the_answer_of_the_steps_own_ending(write):
    steps = [
        {"from_s": 0, "budget": 64, "ending": "brief", "answer_tokens": 1},
        {"from_s": 2, "budget": 0, "ending": "full", "answer_tokens": 190},
        {"from_s": 3, "budget": 256, "ending": "full", "answer_tokens": 190},
    ]
    document = {"format": "thinkclock.policy", "version": 2, "steps": steps}
    document |= {"speed": {"latency_s": 0.01}, "brief_prefix": BOXED_PREFIX}
    policy = read_policy(write(json.dumps(document), "policy.json"))
    model = Direct(Script(length=999, token_s=0.01, answer=lambda *_: "7}" + " w" * 189))

    async def ask(deadline_s):
        governor = AsyncGovernor(model, policy)
        return await governor.ask(Request.of_prompt("?"), deadline_s)

    replies = [in_virtual_time(ask(deadline_s)) for deadline_s in (1, 2.9, 3.5)]
    assert [reply.ending for reply in replies] == ["brief", "full", "full"]
    assert [reply.thinking_tokens for reply in replies] == [64, 0, pytest.approx(155, abs=3)]
    assert not any(reply.late for reply in replies)


def test_each_ending_is_served_as_it_was_measured(rambling, tasks, tmp_path):
    for ending in Ending:
        flags = {"tasks": tasks, "count": 1, "attempts": 1, "out": tmp_path / ending}
        run = thinkclock.measure(
            "vllm:m", base_url=rambling.url, budgets=[80], endings=[ending], **flags
        )
        [trial] = thinkclock.show(run).to_dict()["rows"]
        thinkclock.plan(run, deadline="1m").save_policy(tmp_path / "p.json")
        with thinkclock.Governor("vllm:m", tmp_path / "p.json", base_url=rambling.url) as governor:
            served = governor.ask(trial["prompt"], "1m")
        assert (served.answer, served.ending) == (trial["answer"], ending)
        assert served.output_tokens == trial["output_tokens"]
