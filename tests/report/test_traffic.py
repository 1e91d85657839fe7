"""`report`: its sums against logs whose contents we know, and its intervals against the truth."""

import gzip
import random
from statistics import fmean

import pytest
from scipy import stats

import thinkclock
from tests.conftest import DATA
from tests.logged import canary, feedback, line, poisson, text_of, through_proxy
from tests.scripted import in_virtual_time
from tests.tuned import Answering, traces
from thinkclock.formats import traffic


@pytest.fixture
def report(write):
    def report(lines, **settings):
        return thinkclock.traffic_report(write(text_of(lines), "log.jsonl"), **settings).to_dict()

    return report


def both_arms(count, governed=None, control=None):
    arms = [("governed", governed or {}), ("control", control or {})]
    return [line(number, arms[number % 2][0], **arms[number % 2][1]) for number in range(count)]


def test_each_arm_has_its_counts(report):
    lines = [
        line(0, stopped_by="deadline", rehearsed={"prompt_tokens": 7, "output_tokens": 9}),
        line(1, outcome="late", stopped_by="deadline"),
        line(2, outcome="abandoned", seconds=1.0, prompt_tokens=None, output_tokens=40),
        line(3, "control", outcome="abandoned", seconds=4.99),
        line(4, "control"),
        line(5, outcome="invalid"),
        feedback("r0", correct=True),
        feedback("r1", score=0.5),
        feedback("r4", correct=False),
    ]
    result = report(lines)
    keys = ("arm", "requests", "on_time", "prompt_tokens", "output_tokens", "feedback", "correct")
    assert [tuple(arm[key] for key in keys) for arm in result["arms"]] == [
        ("governed", 3, 1, 207, 1049, 2, 1.5),
        ("control", 2, 1, 200, 1000, 1, 0),
    ]
    assert [(arm["rescued"], arm["on_time_rate"]) for arm in result["arms"]] == [(1, 0.5), (0, 0.5)]
    assert (result["requests"], result["invalid"]) == (5, 1)


def test_a_cut_that_reads_the_prompt_twice_is_shown_to_cost_more(cli, write):
    lines = both_arms(
        40, {"prompt_tokens": 20_400, "output_tokens": 400}, {"prompt_tokens": 10_000}
    )
    log = write(text_of(lines), "log.jsonl")
    saved = cli("report --json --price 1,4", log).json["saved"]
    assert saved["output_tokens"]["total"] == 20 * 100
    assert saved["dollars"]["total"] == pytest.approx(20 * (100 * 4 - 10_400) / 1e6)
    words = cli("report --price 1,4", log).words
    assert "Governing cost $0.20 more" in words
    assert "Next: Governing costs more" in words


def test_with_no_sessions_its_interval_is_close_to_welchs(report):
    draw = random.Random(0)
    lines = [each | {"output_tokens": draw.randrange(1000)} for each in both_arms(200)]
    gap = report(lines)["comparison"]["output_tokens"]
    tokens = [each["output_tokens"] for each in lines]
    welch = stats.ttest_ind(tokens[::2], tokens[1::2], equal_var=False).confidence_interval()
    assert gap["difference"] == pytest.approx(fmean(welch))
    assert gap["high"] - gap["low"] == pytest.approx(welch.high - welch.low, rel=0.1)


def test_intervals_cover_the_truth_although_one_users_requests_are_alike(report):
    population = [
        {
            "governed": ({"output_tokens": min(tokens, 600)}, tokens < 700),
            "control": ({"output_tokens": tokens}, tokens < 900),
        }
        for tokens in range(0, 1000, 10)
    ]
    truth = {
        "output_tokens": -fmean(max(0, each - 600) for each in range(0, 1000, 10)),
        "accuracy": -0.2,
    }
    gaps = [report(canary(population, 60, 0.4, seed))["comparison"] for seed in range(60)]
    for name, true in truth.items():
        assert sum(each[name]["low"] <= true <= each[name]["high"] for each in gaps) >= 54


def test_a_share_that_was_raised_on_a_hard_day_is_not_taken_for_a_loss(report):
    easy = [line(n, "governed" if n < 10 else "control", share=0.1) for n in range(100)]
    hard = [
        line(n, "governed" if n < 190 else "control", share=0.9, output_tokens=5000)
        for n in range(100, 200)
    ]
    assert report(easy + hard)["comparison"]["output_tokens"]["difference"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("count", "governed_right", "verdict", "step"),
    [
        (200, 0.5, "worse", "roll_back"),
        (200, 0.9, "unknown", "keep_running"),
        (8000, 0.9, "no_loss", "raise_share"),
    ],
)
def test_it_says_whether_quality_differs_or_how_much_more_it_needs(
    report, count, governed_right, verdict, step
):
    rights = [governed_right, 0.9]
    verdicts = [feedback(f"r{n}", correct=n // 2 % 10 < 10 * rights[n % 2]) for n in range(count)]
    result = report(both_arms(count) + verdicts)
    assert (result["quality"]["verdict"], result["next"]) == (verdict, step)
    if verdict == "unknown":
        # 2 x 0.9 x 0.1 x (1.96 / 0.02)^2 in each arm
        assert result["quality"]["more_requests"] == pytest.approx(3458 - 200, rel=0.25)


def test_a_small_loss_of_quality_beside_many_rescues_is_no_reason_to_roll_back(report):
    verdicts = [feedback(f"r{number}", correct=number % 20 != 0) for number in range(400)]
    result = report(both_arms(400, control={"outcome": "late"}) + verdicts)
    assert (result["quality"]["verdict"], result["next"]) == ("worse", "weigh_lateness")


def test_a_governed_arm_that_fails_is_rolled_back_whatever_its_quality(report, cli):
    lines = both_arms(400)
    for each in lines[:200]:
        if each["arm"] == "governed":
            each["outcome"] = "error"
    result = report(lines)
    assert result["next"] == "roll_back"
    assert result["comparison"]["output_tokens"]["requests"] == 100
    assert "ended in an error: 100 governed." in cli("report log.jsonl").words


def test_a_small_scenario_that_collapses_is_not_hidden_by_the_rest(report):
    lines = both_arms(4000)
    for each in lines[:30]:
        each["scenario"] = "sql"
    verdicts = [feedback(f"r{n}", correct=n % 2 == (n < 30) or n > 60) for n in range(4000)]
    result = report(lines + verdicts)
    assert (result["quality"]["verdict"], result["next"]) == ("no_loss", "check_scenarios")
    assert result["notices"][0]["figures"] == {
        "scenario": "sql",
        "what": "right",
        "governed": 0,
        "control": 1,
    }


def test_reading_more_and_saving_nothing_is_a_cost_at_any_price(report):
    assert report(both_arms(40, {"prompt_tokens": 300}))["next"] == "check_costs"


def test_a_copy_of_part_of_a_log_is_warned_of(report):
    lines = both_arms(20)
    assert report(lines + lines[5:8])["notices"] == [
        {"code": "requests_repeated", "figures": {"count": 3}}
    ]


def test_an_answer_that_cannot_be_graded_erases_no_verdict(report):
    later = feedback("r0", "2026-12-09T00:00:00.000000+00:00", answer="42")
    [arm] = report([line(0), feedback("r0", correct=True), later])["arms"]
    assert (arm["feedback"], arm["correct"]) == (1, 1)


def test_it_claims_nothing_that_its_log_cannot_show(cli, write):
    def words(lines):
        return cli("report", write(text_of(lines), "log.jsonl")).words

    never_read = line(99, model=None, outcome="abandoned")
    unforecast = words([*(line(n, "shadow", outcome="late") for n in range(9)), never_read])
    assert unforecast.startswith("9 of 9 requests were not on time. On time:")
    assert "Next: Govern a tenth" in unforecast

    uncounted = line(99, "control", outcome="abandoned", seconds=5, output_tokens=None)
    assert "Saved: That cannot be told" in words([*both_arms(20), uncounted])

    later = [line(number, share=1, outcome="missed") for number in range(20, 100)]
    assert words(both_arms(20) + later).startswith("20 of 100 requests were on time.")


def test_later_feedback_replaces_earlier_by_either_id_and_from_any_replica(write):
    first = [
        line(0, reply_id="chatcmpl-0"),
        feedback("r0", "2026-12-09T00:00:00.000000+00:00", correct=False),
    ]
    second = [feedback("chatcmpl-0", correct=True), feedback("nobody's", correct=True)]
    logs = [
        write(text_of(first), "a.jsonl.1"),
        write(gzip.compress(text_of(second).encode()), "b.gz"),
    ]
    for order in (logs, logs[::-1], logs * 2):
        result = thinkclock.traffic_report(order)
        [arm] = result.to_dict()["arms"]
        assert (arm["requests"], arm["feedback"], arm["correct"]) == (1, 1, 0)
        assert result.notices == [
            {"code": "feedback_for_unknown_ids", "figures": {"count": 1, "ids": ["nobody's"]}}
        ]


def test_feedback_on_an_id_that_is_used_again_goes_to_the_request_before_it(report):
    lines = [
        line(0, "governed"),
        feedback("r0", "2026-12-01T11:00:00.000000+00:00", correct=True),
        line(0, "control", time="2026-12-01T12:00:00.000+00:00"),
        feedback("r0", correct=False),
    ]
    assert [(arm["feedback"], arm["correct"]) for arm in report(lines)["arms"]] == [(1, 1), (1, 0)]


def test_a_right_answer_is_graded_where_the_log_has_the_reply(report):
    bodies = {
        "request": {"messages": [{"role": "user", "content": "6 x 7?"}]},
        "reply": {"content": "It is 42."},
    }
    answers = [
        feedback(f"r{number}", answer=answer) for number, answer in enumerate(["42", "43", "42"])
    ]
    result = report([line(0, **bodies), line(1, **bodies), line(2), *answers])
    assert (result["arms"][0]["feedback"], result["arms"][0]["correct"]) == (2, 1)
    assert result["notices"] == [{"code": "feedback_ungraded", "figures": {"count": 1}}]


@pytest.mark.parametrize("block_bytes", [300, 2**24])
def test_torn_lines_are_counted_and_named_however_the_file_is_split(
    write, monkeypatch, block_bytes
):
    monkeypatch.setattr(traffic, "_BLOCK_BYTES", block_bytes)
    lines = text_of(both_arms(12)).splitlines()
    lines[0] = lines[0][50:]
    lines[4] = lines[4][:80] + lines[5]
    lines[7] = '{"some": "other program"}'
    lines[8] = ""
    lines[11] = lines[11][:-1]
    result = thinkclock.traffic_report(write("\ufeff" + "\r\n".join(lines), "log.jsonl"))
    assert (result.to_dict()["requests"], result.to_dict()["torn_lines"]) == (7, 4)
    assert result.notices[0]["figures"]["lines"] == [1, 5, 8, 12]


def test_a_log_of_the_release_opens():
    result = thinkclock.traffic_report(DATA / "requests-v1.jsonl").to_dict()
    assert [(arm["arm"], arm["requests"]) for arm in result["arms"]] == [("governed", 2)]
    assert result["next"] == "add_control"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b\n1,2\n", "is no request log"),
        ("", "hold no valid request"),
        (text_of([line(0, version=2)]), "upgrade thinkclock"),
        (gzip.compress(text_of(both_arms(9)).encode())[:-20], "is damaged"),
    ],
)
def test_what_is_no_log_is_refused(cli, write, content, words):
    outcome = cli("report", write(content, "log.jsonl"))
    assert (outcome.code, words in outcome.err) == (2, True)


def test_made_up_scenarios_are_put_together_and_stay_text(cli, write):
    lines = [line(number, scenario=f"\x1b[2J[bold]{number}") for number in range(300)]
    log = write(text_of(lines), "log.jsonl")
    rows = [row for row in cli("report --json", log).json["rows"] if row["by"] == "scenario"]
    assert (len(rows), sum(row["requests"] for row in rows)) == (201, 300)
    assert "\x1b" not in cli("report", log).out


@pytest.mark.parametrize("times_out", [False, True])
def test_shadow_forecasts_the_rescues_that_governing_then_gives(tmp_path, times_out):
    recordings = traces(0)
    for number, recording in enumerate(recordings.values()):
        recording.cuts = {100 + 5 * number: recording.cuts[600]}
        recording.steps.clear()
        recording.reply_tokens = 10 + number % 7 * 20
    arrivals = list(poisson(recordings, 150, 1, (1, 10)))

    def served(**settings):
        server = Answering(recordings, per_stream_s=0.0005, chunk_tokens=50)
        log = tmp_path / f"{len(settings)}.jsonl"
        return log, in_virtual_time(
            through_proxy(server, arrivals, log, times_out=times_out, **settings)
        )

    (log, shadow), (_, governed) = served(shadow=True), served()
    rescued = sum(
        before["outcome"] != "on_time" and after["outcome"] == "on_time"
        for before, after in zip(shadow, governed, strict=True)
    )
    result = thinkclock.traffic_report(log).to_dict()
    assert rescued > 50
    assert result["shadow"]["would_rescue"] == pytest.approx(rescued, rel=0.15)
    assert result["next"] == "start_canary"
