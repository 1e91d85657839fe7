"""The request log: what is written to it, and what `plan` and `measure` make of it."""

import json
import os
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.conftest import DATA, KEY
from tests.proxy.clients import APIS, Chat, Messages, body_for, root_of
from tests.scripted import eventually
from thinkclock.core.errors import InputError
from thinkclock.formats.deadlines import read_deadlines
from thinkclock.formats.speeds import read_speeds
from thinkclock.report.notices import sentence
from thinkclock.run.task_sets import load_tasks


def lines_of(path, count):
    """The log's lines, once it has that many."""
    eventually(lambda: path.exists() and path.read_text().count("\n") >= count, 10)
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def test_each_request_has_a_line_with_no_prompt_or_key(proxy, script, tmp_path):
    log = tmp_path / "requests.jsonl"
    url = root_of(proxy(log=log, api_key="the-proxys-key"))
    headers = {"X-Deadline": "30s", "X-Scenario": "voice", "X-Request-Id": "r1"}
    for api in APIS:
        api(url, True, "the-proxys-key").say("need 40 say private", extra_headers=headers)
    key = {"x-api-key": "the-proxys-key"}
    httpx.post(url + Chat.path, json=body_for(Chat), headers=key | {"X-Deadline": "1us"})
    httpx.post(url + Chat.path, json=body_for(Chat), headers={"x-api-key": "the-wrong-key"})
    script.fail = lambda body: (500, {"message": json.dumps(body)})
    httpx.post(url + Chat.path, json=body_for(Chat, "private"), headers=key)

    *served, refused, stranger, failed = lines_of(log, 6)
    expected = {"id": "r1", "model": "m", "scenario": "voice", "deadline_s": 30, "budget": 50}
    expected |= {"stopped_by": "budget", "thinking_tokens": 50, "output_tokens": 51}
    for line in served:
        assert (expected | {"outcome": "on_time", "prompt_tokens": 350}).items() <= line.items()
        assert line["queued_s"] < line["first_token_s"] < line["first_answer_s"] <= line["seconds"]
    assert [line["api"] for line in served] == ["chat", "responses", "messages"]
    assert (refused["outcome"], stranger["status"], failed["outcome"]) == ("refused", 401, "error")
    assert "500" in failed["upstream_error"]
    assert not any(word in log.read_text() for word in ("private", "t1 t2", "-key", KEY))
    assert log.stat().st_mode & 0o077 == 0


def test_no_part_of_a_key_is_left_in_a_scenario_that_is_cut_or_in_a_name(proxy, tmp_path):
    log = tmp_path / "requests.jsonl"
    url = root_of(proxy(log=log, log_bodies=True))
    body = body_for(Chat, thinkclock={"scenario": "a" * (201 - len(KEY)) + KEY})
    body["messages"][0][KEY] = 1
    httpx.post(url + Chat.path, json=body)
    [line] = lines_of(log, 1)
    assert line["scenario"].endswith("a[key]")
    assert KEY[:-1] not in log.read_text()


def test_with_bodies_a_key_in_a_prompt_or_a_field_is_still_left_out(proxy, tmp_path):
    log = tmp_path / "requests.jsonl"
    url = root_of(proxy(log=log, log_bodies=True))
    Messages(url).say(f"need 1 say 7 {KEY}", system="Hi.", extra_body={"api_key": "sk-other"})
    [line] = lines_of(log, 1)
    contents = [message["content"] for message in line["request"]["messages"]]
    assert (contents, line["reply"]["content"]) == (["Hi.", "need 1 say 7 [key]"], "7")
    assert "sk-other" not in log.read_text()


def test_it_survives_rotation_and_a_full_disk(proxy, tmp_path):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    log = tmp_path / "requests.jsonl"
    url = root_of(proxy({0: 0}, log=log))

    def ask(request_id):
        assert Chat(url).say("need 0 say 7", extra_headers={"X-Request-Id": request_id}).text == "7"

    ask("first")
    lines_of(log, 1)
    rotated = log.rename(tmp_path / "requests.jsonl.1")
    log.symlink_to("/dev/full")
    ask("lost")
    eventually(lambda: httpx.get(f"{url}/health").json()["log_lines_lost"] == 1, 10)
    log.unlink()
    ask("last")
    assert [line["id"] for line in lines_of(rotated, 1) + lines_of(log, 2)] == ["first", "last"]


def test_a_disk_that_hangs_holds_up_no_request(proxy, tmp_path):
    log = tmp_path / "requests.jsonl"
    os.mkfifo(log)  # writing to it waits for ever, or until it is read
    url = root_of(proxy({0: 0}, log=log))
    assert [Chat(url).say("need 0 say 7").text for _ in range(3)] == ["7"] * 3
    with log.open() as pipe:
        assert json.loads(pipe.readline())["outcome"] == "on_time"


@pytest.fixture
def log_of(write):
    """Writes a log whose lines differ from the stored sample's first by some fields."""
    sample = json.loads((DATA / "requests-v1.jsonl").read_text().splitlines()[0])

    def log_of(changes, name="requests.jsonl"):
        return write("".join(json.dumps(sample | change) + "\n" for change in changes), name)

    return log_of


def asking(number, **fields):
    messages = [{"role": "user", "content": f"need 10 say {number}"}]
    return {"id": f"r{number}", "request": {"messages": messages}} | fields


def test_the_stored_sample_is_read_for_all_three_uses():
    path = DATA / "requests-v1.jsonl"
    assert read_deadlines([str(path)]).default.seconds.tolist() == [2, 30]
    assert len(read_speeds(path)) == 1
    assert {task.scenario for task in load_tasks(str(path), None, 0).tasks} == {"voice", "(none)"}


def test_each_scenario_gets_its_own_deadlines_and_each_call_its_share(log_of):
    path = log_of(
        [
            {"scenario": "voice", "deadline_s": 1},
            {"scenario": "agent", "deadline_s": 12, "calls_left": 3},
            {"scenario": "agent", "deadline_s": 5, "outcome": "refused"},
            {"scenario": "agent", "deadline_s": None},
            {"scenario": "agent", "deadline_s": 99, "outcome": "invalid"},
        ]
    )
    deadlines = read_deadlines([str(path)])
    seconds = [deadlines.of(name).seconds.tolist() for name in ("voice", "agent", "other")]
    assert seconds == [[1], [4, 5], [1, 4, 5]]
    assert "1 request with no deadline" in deadlines.notes[0]


def test_planning_on_a_log_equals_planning_on_its_figures(cli, log_of, smollm2):
    speed = {"first_token_s": 0.3, "token_s": 0.05, "streams": 1}
    path = log_of([{"deadline_s": 9, "speed": speed}] * 5, "requests.jsonl.1")
    with path.open("a") as file:
        file.write('{"format": "thinkclock.request", "vers')  # the proxy is still writing this
    logged = cli("plan --json", smollm2, "--deadline", path, "--speed", path).json
    stated = cli("plan --json --deadline 9s --latency 50ms --first-token 300ms", smollm2).json
    rates = [[row["pass_k"] for row in plan["rows"]] for plan in (logged, stated)]
    assert np.allclose(*rates)
    assert "1 broken line" in " ".join(logged["notes"])


def test_the_logged_speed_is_the_servers(proxy, script, tmp_path):
    script.length = 20
    script.token_s = 0.05
    log = tmp_path / "requests.jsonl"
    Chat(root_of(proxy(log=log))).say("hi")
    lines_of(log, 1)
    [speed] = read_speeds(log)
    assert speed.per_token.median_s == pytest.approx(0.05, rel=0.5)


def test_a_sample_is_seeded_and_lies_within_any_larger_one(log_of):
    path = str(log_of([asking(number % 150) for number in range(300)]))

    def ids(count, seed):
        return [task.id for task in load_tasks(path, count, seed).tasks]

    assert ids(10, 0) == ids(None, 0)[:10] != ids(10, 1)
    assert (len(ids(None, 0)), len(ids(999, 0))) == (100, 150)
    assert max(int(each[1:]) for each in ids(10, 0)) > 10


def test_one_model_can_be_picked_and_unfit_requests_are_passed_over(log_of, cli, smollm2):
    unfit = {"request": {"messages": [{"role": "user", "content": ""}]}, "model": "a"}
    path = log_of(
        [asking(1, model="a"), asking(2, model="a", id="r1"), asking(3, model="b"), unfit]
    )
    picked = load_tasks(f"{path}#a", None, 0)
    assert sorted(task.id for task in picked.tasks) == ["r1", "r1 #2"]
    assert "line 4" in sentence(picked.warnings[0])
    assert [speed.load for speed in read_speeds(path)] == ["a, logged", "b, logged"]
    assert "#a" in cli("plan --deadline 5s --save p.json", smollm2, "--speed", path).err
    with pytest.raises(InputError, match="use one of a, b"):
        read_speeds(Path(f"{path}#c"))


def test_a_log_that_lacks_what_is_asked_of_it_says_how_to_get_that(cli, log_of, measure, smollm2):
    path = log_of([{"request": None, "deadline_s": None, "speed": None}])
    assert "--log-bodies" in cli("measure --model vllm:m --budgets 8 --out run --tasks", path).err
    assert "had a deadline" in cli("plan", smollm2, "--deadline", path).words
    assert "--latency 20ms" in cli("plan --deadline 5s", smollm2, "--speed", path).words
    assert "upgrade" in cli("plan", smollm2, "--deadline", log_of([{"version": 2}])).words
