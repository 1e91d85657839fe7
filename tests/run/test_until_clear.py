import numpy as np
import pytest

import thinkclock
from thinkclock.planning.racing import ROUND_TASKS, Race


@pytest.mark.parametrize("tolerance", [0, 0.05])
def test_looking_after_every_round_keeps_the_confidence(tolerance):
    """The hardest case: every rival is only just too far behind to be accepted."""
    rng, rates, wrong = np.random.default_rng(0), np.array([0.499 - tolerance] * 3 + [0.5]), 0
    for _ in range(200):
        race = Race(len(rates), tolerance)
        for _ in range(30):
            race.add((rng.random((ROUND_TASKS, len(rates))) < rates).astype(float))
            if race.clear:
                break
        wrong += not race.alive[-1] or (race.clear and race.leader != 3)
    assert wrong <= 10


@pytest.fixture
def race(script, write, tmp_path):
    """At token:10 within 5 s, 40 tokens pass every task, 20 pass some, and 0 and 80 none."""
    rows = (f"need {35 if task % 5 < 2 else 15} say {task},{task}\n" for task in range(200))
    tasks = write("prompt,answer\n" + "".join(rows), "tasks.csv")
    flags = {"base_url": script.url, "budgets": "0,20,40,80", "attempts": 1, "check": False}
    flags |= {"until_clear": True, "deadline": "5s", "clock": "token:10", "out": tmp_path / "run"}
    return lambda **more: thinkclock.measure("vllm:m", tasks=tasks, **flags, **more)


def test_it_drops_beaten_budgets_and_stops_when_clear(race, script):
    run = race()
    assert "The choice is clear" in run.to_dict()["until_clear"]
    planned = thinkclock.plan(run, deadline="5s", clock="token:10")
    tasks = dict(planned.table.select("budget", "tasks").rows())
    assert tasks[0] == tasks[80] < tasks[40] < 60
    assert planned.best.select("budget", "tasks").row(0) == (40, tasks[40])
    assert "Dropped early" in str(planned.warnings)
    script.requests.clear()
    again = race().to_dict()
    assert [notice["code"] for notice in again["notices"]] == ["nothing_measured"]
    assert again | {"warnings": [], "notices": []} == run.to_dict()
    assert not script.requests


def test_it_stops_at_the_token_cap_and_says_that_nothing_is_clear(race):
    run = race(token_cap=1000)
    assert "not yet clear" in run.to_dict()["until_clear"]
    assert run.table["task"].n_unique() == ROUND_TASKS
