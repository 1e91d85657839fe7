"""The adapter for Realtime-Bench, on a stand-in that follows its contract."""

import io
from contextlib import closing

import psutil
import pytest
from PIL import Image

import thinkclock
from tests.conftest import DATA
from tests.players import action, as_the_model, pictures_in
from thinkclock.worlds.protocol import WorldError
from thinkclock.worlds.suites import realtime_bench


def play(task, out, player, clock):
    options = {"path": str(DATA / "realtime_bench")}
    flags = {"budgets": [100], "clock": clock, "options": options, "check": False}
    with as_the_model(player) as script:
        run = thinkclock.play(f"realtime-bench:{task}", "vllm:m", out=out, **flags)
    return thinkclock.show(run).to_dict()["rows"], [call.request for call in script.requests]


def test_a_web_task_keeps_its_servers_time_and_verdict(chromium, tmp_path):
    def player(request):
        return action("click", target="P1") if "3 s left" in request.prompt else action("wait")

    (slow, paused), requests = play("rt_hold", tmp_path, player, "paused,token:16")
    assert (slow["cause"], paused["outcome"]) == ("late", "pass")
    assert paused["task"] == "realtime-bench:rt_hold/seed=42"
    assert [turn["at_s"] for turn in paused["turns"]] == [0, 1, 2]
    assert "Confirm the hold" in requests[0].messages[0]["content"]
    assert 'P1 button "Confirm 42, 5 s left"' in requests[0].prompt
    [png] = pictures_in(requests[0].messages[-1])
    assert Image.open(io.BytesIO(png)).size == (1920, 1080)
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not any("realtime_tasks" in command for command in commands)


def test_a_game_is_won_by_the_peak_of_its_score_and_lost_at_its_own_end(chromium, tmp_path):
    # The cart needs 100 frames of 16 ms. It has rolled back by the time that it is next seen.
    def player(_):
        return action("hold_key", key="d", duration=1.7)

    (slow, paused), requests = play("catch", tmp_path, player, "paused,token:35")
    assert (paused["outcome"], paused["score"]) == ("pass", 1)
    assert (slow["outcome"], slow["cause"]) == ("fail", "late")
    assert slow["score"] == pytest.approx((4 - 106 / 35) / 1.6, abs=0.03)
    assert "Controls: d." in requests[0].messages[0]["content"]
    assert requests[0].prompt.startswith("R1 canvas from 18,18 to 218,118")
    assert "column: A=38, B=118, C=198. Y of each row: 2=28, 1=108." in requests[0].prompt


def test_a_game_that_did_not_take_its_seed_is_not_played(chromium, write, monkeypatch):
    monkeypatch.setattr(realtime_bench, "_SEED_SCRIPT", write("__benchmarkSeed = 7;", "seed.js"))
    game = realtime_bench.open_task("catch", str(DATA / "realtime_bench"))
    with closing(game), pytest.raises(WorldError, match="seed 7"):
        game.reset(42)
