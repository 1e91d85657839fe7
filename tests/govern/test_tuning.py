"""Self-tuning through the real governor, on a server that replays traces whose answers we know."""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import pytest

import thinkclock
from tests.conftest import DATA, KEY
from tests.replayed import Recording, Row
from tests.scripted import in_virtual_time
from tests.tuned import FIELDS, Answering, answer_in, ask_all, asker, essays, prompts_of, traces
from thinkclock.core.chat import Form
from thinkclock.core.policy import Segment
from thinkclock.core.probes import logprobs_of_values
from thinkclock.core.reply import Identity
from thinkclock.formats.policies import policy_document, policy_of
from thinkclock.formats.serve_config import ServedModel
from thinkclock.formats.state import StateFile
from thinkclock.govern.settings import open_governor
from thinkclock.govern.tuning import MOST_SEGMENTS
from thinkclock.models.protocol import Capabilities, Control, ModelError

TRACES = traces(0, misled=0.5)
FORMS = ["prose", "schema", "tools"]
PROMISE = 0.2
"""Loose, so that a few dozen requests show it."""


def server_of(recordings=TRACES, **options):
    return Answering(recordings, chunk_tokens=20, **options)


def governor_of(server, state=None, **settings):
    settings = {"max_changed": PROMISE} | settings
    return open_governor(ServedModel(model=server, **settings), state and StateFile(state))


def served(governor, count, recordings=TRACES, at_once=4, **request):
    """The prompts of so many requests, and their replies, once the governor has closed."""

    async def work():
        replies = await ask_all(asker(governor, **request), prompts, at_once)
        await governor.aclose()
        return replies

    prompts = prompts_of(recordings, count)
    return prompts, in_virtual_time(work())


def codes(caplog):
    return [record.notice["code"] for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("form", FORMS)
def test_it_learns_to_stop_where_that_changes_no_answer(form):
    server = server_of()
    prompts, replies = served(governor_of(server), 200, form=form)
    finals = [TRACES[prompt].cuts[600].answer for prompt in prompts]
    assert [answer_in(reply) for reply in replies] == finals

    assert all(reply.tuning.audit and reply.stopped_by == "model" for reply in replies[:15])
    assert (replies[0].tuning.learning, replies[0].tuning.threshold) == (True, None)
    last = replies[-1].tuning
    assert (last.learning, last.threshold, last.changed) == (False, 0.95, 0)
    assert 0 < last.changed_bound <= PROMISE
    assert {reply.stopped_by for reply in replies[100:] if not reply.tuning.audit} == {"sure"}
    assert fmean(reply.tuning.audit for reply in replies[100:]) < 0.15

    alone = server_of()
    served(governor_of(alone, max_changed=None), 200, form=form)
    saved = sum(alone.written.values()) - sum(server.written.values())
    assert last.tokens_saved == pytest.approx(saved, rel=0.1)


@pytest.mark.parametrize("form", ["schema", "tools"])
def test_a_sure_object_or_call_is_the_reply_and_its_braces_are_no_part_of_its_confidence(form):
    policy = {
        "steps": [{"from_s": 0, "budget": 999}],
        "thresholds": [{"form": form, "threshold": 0.95}],
    }
    governor = governor_of(server_of(), policy=policy, max_changed=None)
    reply = in_virtual_time(asker(governor, form)("question 0"))
    assert (reply.stopped_by, reply.probes, reply.calls) == ("sure", 2, 3)
    assert reply.confidence == pytest.approx(0.9995)
    assert answer_in(reply) == TRACES["question 0"].cuts[600].answer
    assert reply.finish == ("tool_calls" if form == "tools" else "stop")
    assert in_virtual_time(asker(governor, "prose")("question 0")).probes == 0


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ('{"|a|":| "|x: |y|",| "|b|":| [|true|,| -|1|.5|]}', "x: |y|true| -|1|.5"),
        ('<tool_call>|\n|{"|name|":| "|pay|",| "|arguments|":| {}}|</tool_call>', "pay"),
        ('```|json|\n{"|say|":| "|a \\"|b\\"| <c>|"}|<im_end>', 'a \\"|b\\"| <c>'),
        ("<function=pay>|<parameter=sum>|\n|18|\n|</parameter>", "18"),
    ],
)
def test_the_tokens_of_values_are_told_from_those_of_keys_tags_and_braces(written, values):
    tokens = written.split("|")
    chosen = logprobs_of_values(range(len(tokens)), tokens)
    assert "|".join(tokens[index] for index in chosen) == values


def test_a_released_policy_still_makes_no_probes_for_tools_or_schemas():
    governor = governor_of(server_of(), policy=DATA / "policy-v2-frontier.json", max_changed=None)
    probes = [in_virtual_time(asker(governor, form)("question 0")).probes for form in FORMS]
    assert probes[0] > 0
    assert probes[1:] == [0, 0]


def test_full_replies_that_do_not_commit_to_their_probes_count_as_changed(caplog):
    server = server_of(strays=frozenset(sorted(TRACES)[::2]))
    _, replies = served(governor_of(server), 100)
    assert {reply.stopped_by for reply in replies} == {"model"}
    assert replies[-1].tuning.unprobed == "no_gain"
    assert codes(caplog) == ["unprobed_for_no_gain"]


def test_an_audit_that_its_deadline_cuts_is_compared_with_the_answer_at_the_cut():
    steps = {100: Row(False, 3, 0.97, "7"), 550: Row(True, 3, 0.97, "8")}
    turns_late = {
        "q": Recording({64: Row(False, 3, answer="7"), 600: Row(True, 3, answer="8")}, steps, 5)
    }
    _, cut = served(governor_of(server_of(turns_late)), 60, turns_late, deadline_s=4)
    assert (cut[0].stopped_by, cut[-1].tuning.threshold is not None) == ("deadline", True)
    _, whole = served(governor_of(server_of(turns_late)), 60, turns_late)
    assert "sure" not in {reply.stopped_by for reply in whole}


def test_long_requests_that_their_callers_give_up_on_are_not_left_out():
    misled = Recording({5000: Row(True, 3, answer="8")}, {100: Row(False, 3, 0.9995, "7")}, 20)
    recordings = traces(0, 10, misled=0) | {f"long {number}": misled for number in range(10)}
    governor = governor_of(server_of(recordings))

    async def impatiently(prompt):
        with suppress(TimeoutError):
            return await asyncio.wait_for(asker(governor)(prompt), 15)

    replies = in_virtual_time(ask_all(impatiently, prompts_of(recordings, 150)))
    assert {reply.stopped_by for reply in replies if reply} == {"model"}


def test_an_outage_is_no_evidence_for_or_against_any_threshold():
    class Down(Answering):
        is_down = True

        def _events(self, call):
            if self.is_down:
                raise ModelError("Unavailable.", 503)
            return super()._events(call)

    server = Down(TRACES, chunk_tokens=20)
    governor = governor_of(server)

    async def work():
        for _ in range(200):
            with suppress(ModelError):
                await asker(governor)("question 0")
        server.is_down = False
        return await ask_all(asker(governor), prompts_of(TRACES, 60))

    first, *_, last = in_virtual_time(work())
    assert (first.tuning.learning, first.tuning.audits, last.tuning.threshold) == (True, 0, 0.95)


def test_rehearsals_keep_within_the_requests_that_may_run_at_once():
    class Counting(Answering):
        running = most_running = 0

        async def stream(self, call):
            self.running += not call.is_brief
            self.most_running = max(self.most_running, self.running)
            try:
                async for event in super().stream(call):
                    yield event
            finally:
                self.running -= not call.is_brief

    server = Counting(TRACES, chunk_tokens=20)
    served(governor_of(server, max_in_flight=4), 16)
    assert server.most_running == 4


def test_short_lived_governors_on_one_state_learn_and_go_on_auditing(tmp_path):
    replies = [served(governor_of(server_of(), tmp_path / "s"), 2)[1] for _ in range(100)]
    later = [reply for pair in replies[40:] for reply in pair]
    assert {reply.tuning.threshold for reply in later} == {0.95}
    assert any(reply.tuning.audit for reply in later)


def test_a_policy_that_is_saved_while_it_learns_stops_nothing_early():
    governor = governor_of(server_of(), policy=DATA / "policy-v2-frontier.json")
    assert governor.policy.stops_when_sure
    assert not governor.learnt_policy().stops_when_sure


def test_each_scenario_has_its_own_threshold():
    rash = {f"rash {name}": each for name, each in traces(1, 20, 1, 0.993).items()}
    governor = governor_of(server_of(TRACES | rash))

    async def work():
        await ask_all(asker(governor, scenario="calm"), prompts_of(TRACES, 60))
        await ask_all(asker(governor, scenario="rash"), prompts_of(rash, 60))

    in_virtual_time(work())
    expected = {Segment("calm", Form.PROSE): 0.95, Segment("rash", Form.PROSE): 0.995}
    assert governor.tuning.thresholds() == expected
    saved = policy_document(governor.learnt_policy())
    assert (saved["version"], policy_of(saved).thresholds) == (3, expected)

    other = governor_of(server_of(name="other"), policy=saved, max_changed=None)
    assert in_virtual_time(asker(other, scenario="calm")("question 0")).probes == 0

    follower = governor_of(server_of(TRACES | rash), policy=saved, max_changed=None)
    reply = in_virtual_time(asker(follower, scenario="rash")("rash question 0"))
    assert (reply.stopped_by, answer_in(reply)) == (
        "sure",
        rash["rash question 0"].cuts[600].answer,
    )


def swapped_midway(server, swap):
    """The replies after a swap, by a governor that had learnt to stop."""
    governor = governor_of(server)

    async def work():
        before = await ask_all(asker(governor), prompts_of(TRACES, 60))
        assert before[-1].tuning.threshold == 0.95
        swap()
        return await ask_all(asker(governor), prompts_of(TRACES, 200), at_once=1)

    return in_virtual_time(work())


def test_when_audits_contradict_the_rule_it_says_so_and_learns_a_stricter_one(caplog):
    server = server_of()
    replies = swapped_midway(
        server, lambda: setattr(server, "recordings", traces(0, 200, 1, 0.993))
    )
    assert any(reply.tuning.learning for reply in replies)
    assert replies[-1].tuning.threshold == 0.995
    assert codes(caplog) == ["threshold_contradicted"]


@pytest.mark.parametrize("new", [Identity("m-2", "fp1"), Identity("m", "fp2")])
def test_a_new_identity_ends_the_stopping_with_the_first_request_that_shows_it(new, caplog):
    server = server_of(identity=Identity("m", "fp1"))
    first, *_, last = swapped_midway(server, lambda: setattr(server, "identity", new))
    assert (first.stopped_by, first.tuning.learning, first.tuning.audits) == ("model", True, 0)
    assert last.tuning.threshold == 0.95
    assert codes(caplog) == ["model_changed", "upstream_changed"]


def test_two_replicas_of_different_builds_do_not_keep_it_from_learning():
    class TakingTurns(Answering):
        def _answer(self, call, row, thinking_tokens):
            self.identity = Identity("m", f"fp{len(call.request.prompt) % 2}")
            return super()._answer(call, row, thinking_tokens)

    _, replies = served(governor_of(TakingTurns(TRACES, chunk_tokens=20)), 80)
    assert replies[-1].tuning.threshold == 0.95


@pytest.mark.parametrize(
    ("recordings", "options", "reason"),
    [
        (essays(), {}, "no_gain"),
        (TRACES, {"gives_logprobs": False}, "no_logprobs"),
        (TRACES, {"reading_share": 0.05}, "no_prefix_cache"),
        (TRACES, {"reading_share": 0.001, "counts_cache": True}, "no_prefix_cache"),
    ],
)
def test_where_probes_cannot_pay_it_stops_making_them(recordings, options, reason, caplog):
    server = Answering(recordings, chunk_tokens=100, **options)
    _, replies = served(governor_of(server, max_changed=0.05), 500, recordings)
    assert {(reply.probes, reply.tuning.unprobed) for reply in replies[50:]} == {(0, reason)}
    assert codes(caplog) == [f"unprobed_for_{reason}"]
    alone = sum(600 + recordings[prompt].reply_tokens for prompt in prompts_of(recordings, 500))
    assert sum(server.written.values()) < 1.02 * alone


def test_many_scenarios_of_open_prose_waste_no_more_than_one_and_let_another_learn():
    server = Answering(essays() | TRACES, chunk_tokens=100)
    governor = governor_of(server)

    async def ask(number):
        return await asker(governor, scenario=f"s{number % 10}")("essay 0")

    async def work():
        await ask_all(ask, range(500), at_once=4)
        assert sum(server.written.values()) < 1.02 * 500 * 800
        return await ask_all(asker(governor), prompts_of(TRACES, 500))

    assert in_virtual_time(work())[-1].tuning.threshold == 0.95


def test_probes_that_begin_to_fail_are_soon_given_up_and_the_audits_are_kept(caplog):
    class Failing(Answering):
        fails = False

        def _events(self, call):
            if self.fails and call.is_brief:
                raise ModelError("It quotes the prompt.", 500)
            return super()._events(call)

    server = Failing(TRACES, chunk_tokens=20)
    replies = swapped_midway(server, lambda: setattr(server, "fails", True))
    assert {(reply.probes, reply.tuning.unprobed) for reply in replies[5:]} == {(0, "no_logprobs")}
    assert replies[-1].tuning.audits > 15
    assert "(it answers HTTP 500)" in caplog.text


def test_a_server_that_has_been_mended_is_tried_again_after_a_restart(tmp_path):
    served(governor_of(server_of(gives_logprobs=False), tmp_path / "state.json"), 20)
    _, replies = served(governor_of(server_of(), tmp_path / "state.json"), 60)
    assert replies[-1].tuning.threshold is not None


def test_a_server_that_cannot_be_cut_is_served_unprobed(caplog):
    server = server_of()
    server.capabilities = Capabilities(controls=(Control.EFFORT,))
    _, replies = served(governor_of(server), 3)
    assert {(reply.probes, reply.tuning.unprobed) for reply in replies} == {(0, "no_forcing")}
    assert codes(caplog) == ["unprobed_for_no_forcing"]


def test_made_up_scenarios_neither_fill_memory_nor_erase_what_was_learnt():
    governor = governor_of(Answering(TRACES, chunk_tokens=100))

    async def work():
        await ask_all(asker(governor), prompts_of(TRACES, 60))
        return [await asker(governor, scenario=f"s{n}")("question 0") for n in range(200)]

    last = in_virtual_time(work())[-1]
    assert (last.probes, last.tuning.unprobed) == (0, "too_many_scenarios")
    assert len(governor.tuning.statuses()) == MOST_SEGMENTS
    assert governor.tuning.thresholds() == {Segment(None, Form.PROSE): 0.95}


def test_the_state_holds_across_a_restart_and_has_no_prompt_answer_or_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    state = tmp_path / "state.json"
    _, before = served(governor_of(server_of(), state), 60, scenario=f"of {KEY}")
    _, [after] = served(governor_of(server_of(), state), 1, scenario=f"of {KEY}")
    assert (after.stopped_by, after.tuning.threshold) == ("sure", 0.95)
    assert after.tuning.audits >= before[-1].tuning.audits
    assert not any(text in state.read_text() for text in ("question", "boxed", KEY))
    assert state.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"name": "other"}, "setup_changed"),
        ({"identity": Identity("m", "fp2")}, "model_changed"),
    ],
)
def test_a_state_of_another_model_stops_nothing(change, code, tmp_path, caplog):
    server = server_of(identity=Identity("m", "fp1"))
    served(governor_of(server, tmp_path / "state.json"), 60)
    _, [reply] = served(governor_of(replace(server, **change), tmp_path / "state.json"), 1)
    assert (reply.stopped_by, reply.tuning.learning, codes(caplog)) == ("model", True, [code])


def test_a_stricter_promise_takes_the_same_audits_and_needs_more(tmp_path):
    served(governor_of(server_of(), tmp_path / "state.json"), 60)
    _, [reply] = served(governor_of(server_of(), tmp_path / "state.json", max_changed=0.01), 1)
    assert (reply.stopped_by, reply.tuning.learning) == ("model", True)
    assert reply.tuning.audits > 15


def test_the_sample_of_version_1_opens_whole(tmp_path):
    sample = (DATA / "state-v1.json").read_text()
    (tmp_path / "state.json").write_text(sample)
    governor = governor_of(server_of(), tmp_path / "state.json")
    assert governor.tuning.thresholds() == {Segment("sums", Form.PROSE): 0.95}
    assert json.loads((tmp_path / "state.json").read_text()) == json.loads(sample)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:200],
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"changed": 0', '"changed": 900'),
        lambda text: text.replace('"suspicion": 0.0', '"suspicion": NaN'),
        lambda text: text.replace('"prose"', '"verse"'),
    ],
)
def test_a_broken_state_is_set_aside_with_a_warning(spoil, tmp_path, caplog):
    broken = spoil((DATA / "state-v1.json").read_text())
    for number in (1, 2):
        (tmp_path / "state.json").write_text(broken)
        _, [reply] = served(governor_of(server_of(), tmp_path / "state.json"), 1)
        assert reply.tuning.learning
        assert (tmp_path / f"state.json.broken-{number}").read_text() == broken
    assert codes(caplog) == ["state_set_aside"] * 2


def test_a_state_that_cannot_be_kept_stops_no_request(tmp_path, caplog):
    (tmp_path / "file").touch()
    for place in (tmp_path, tmp_path / "file" / "state.json"):
        assert served(governor_of(server_of(), place), 2)[1][-1].answer
    assert codes(caplog) == ["state_unusable", "state_not_saved"]


def test_from_python_it_tunes_itself_and_saves_a_policy(tmp_path):
    server = Answering(traces(0, misled=0), alone_s=0.0001, chunk_tokens=20)
    with thinkclock.Governor(server, max_changed=0.5) as governor:
        while governor.ask("question 0", None).tuning.learning:
            pass
        governor.save_policy(tmp_path / "policy.json")
    assert policy_of(tmp_path / "policy.json").thresholds == {Segment(None, Form.PROSE): 0.5}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_changed": 5}, "`max_changed` is 5; use a number from 0.001 to 0.5"),
        ({"max_changed": "5%"}, "give a share, such as 0.05"),
        ({"max_changed": 0.05, "audit": 0}, "`audit` is 0; use a number from 0.001 to 1"),
        ({"audit": 0.1}, "`audit` is for self-tuning; add `max_changed"),
        ({"state": "state.json"}, "`state` is for self-tuning"),
        ({"max_changed": 0.05, "stop_rule": lambda probes: True}, "give only one"),
        ({"max_changed": 0.05, "state": "p.json", "policy": "p.json"}, "a file of its own"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(thinkclock.InputError, match=words):
        thinkclock.Governor(server_of(), **settings)


@pytest.mark.parametrize("form", ["schema", "tools"])
def test_measure_probes_them_too_and_the_policy_that_it_fits_stops_them(form, tmp_path):
    recordings = traces(0, count=24, misled=0.5)
    tasks = []
    for prompt, recording in recordings.items():
        gold = {"total": int(recording.cuts[600].answer)}
        if form == "tools":
            gold = {"name": "pay", "arguments": gold}
        tasks.append({"prompt": prompt, "answer": json.dumps(gold), **FIELDS[form]})
        if not recording.steps[100].correct:  # it stays misled for long, so that no cap suits all
            recording.steps |= dict.fromkeys([200, 300], recording.steps[100])
        recording.cuts[0] = Row(False, 3, answer="0")
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    server = Answering(recordings, alone_s=1e-6, chunk_tokens=20)
    flags = {"budgets": [40, 140, 700], "attempts": 1, "probes": True, "out": tmp_path / "run"}
    run = thinkclock.measure(server, tasks=tmp_path / "tasks.jsonl", **flags)

    first = run.probes.filter(thinking_tokens=100).to_dicts()[0]
    answer = '{"total": 7}' if form == "schema" else 'pay({"total": 7})'
    assert (first["answer"], first["correct"]) == (answer, False)
    assert first["confidence"] == pytest.approx(0.93)

    thinkclock.plan(run, mean_tokens=330).save_policy(tmp_path / "policy.json")
    governor = governor_of(server_of(recordings), policy=tmp_path / "policy.json", max_changed=None)
    assert governor.policy.probed_forms == {form}
    reply = in_virtual_time(asker(governor, form)("question 23"))
    assert (reply.stopped_by, answer_in(reply)) == (
        "sure",
        recordings["question 23"].cuts[600].answer,
    )
