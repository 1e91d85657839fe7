"""The cause of a loss, for players whose fault is known."""

import re
from functools import reduce
from operator import xor

import pytest

import thinkclock
from tests.conftest import DATA
from tests.players import as_the_model
from tests.worlds.test_worlds import PLAYERS
from thinkclock.formats.sources import Reader
from thinkclock.report.episode_pages import episode_pages
from thinkclock.worlds.board import Board


def played(tmp_path, world, player, clock, episodes=12, **flags):
    with as_the_model(lambda request: player(request.prompt)):
        flags |= {"budgets": [100], "clock": clock, "episodes": episodes, "check": False}
        return thinkclock.play(world, "vllm:m", out=tmp_path / "run", **flags)


def causes(run):
    return set(run.table["loss_cause"].drop_nulls())


@pytest.mark.parametrize("world", ["auction", "crossing", "board", "booking"])
def test_the_slow_are_late_and_the_careless_are_wrong(request, tmp_path, world):
    episodes = 12
    if world == "booking":
        request.getfixturevalue("chromium")
        episodes = 1
    solver, careless, slow_s = PLAYERS[world]
    slow = played(tmp_path / "slow", world, solver, f"token:{100 / slow_s}", episodes)
    assert causes(slow) - {"out-of-time"} == {"late"}  # at a crossing it may also wait for ever
    # It thinks for a while too, but that is not why it loses.
    clock = "paused" if world == "crossing" else "token:80"
    assert causes(played(tmp_path / "careless", world, careless, clock, episodes)) == {"wrong"}


def test_a_player_that_only_waits_runs_out_of_time(tmp_path):
    assert causes(played(tmp_path, "crossing", lambda _: "wait", "paused", 1)) == {"out-of-time"}


@pytest.mark.parametrize(("clock", "cause"), [("token:130", "out-of-time"), ("token:80", "late")])
def test_a_pages_timer_is_lost_to_slowness_only_if_thinking_took_frames(
    chromium, tmp_path, clock, cause
):
    run = played(tmp_path, "miniwob:click-test", lambda _: 'click "Nothing"', clock, 1)
    assert causes(run) == {cause}


def test_episodes_with_no_recorded_cause_are_given_none(cli, write):
    table = write("task,budget,correct,played_clock\na,0,1,wall\na,8,0,wall\n")
    for source in (table, DATA / "episodes-v1"):
        words = cli("plan", source).words
        assert "by slowness or not" in words
        assert "acted wrongly" not in words


def test_gibberish_is_unparsed_under_every_clock_and_gets_a_warning(tmp_path):
    run = played(tmp_path, "board", lambda _: "hmm", "paused,token:30", 2)
    assert causes(run) == {"unparsed"}
    assert "No reply named an action" in " ".join(thinkclock.plan(run).warnings)


def test_plan_and_show_give_the_causes(cli, tmp_path):
    played(tmp_path, "board", PLAYERS["board"][0], "paused,token:5", 3)
    paused, slow = (row for row in cli("plan run --json").json["rows"] if not row["scenario"])
    assert (paused["pass_1"], slow["late"], slow["wrong"]) == (1, 1, 0)
    assert "acted too late" in cli("plan run").out
    assert "acted too late" in cli("show run --cause late").out
    assert cli("show run --cause wrong --json").json["matching"] == 0


def test_a_world_with_only_the_released_members_still_plays(tmp_path):
    class Plain:
        rules = ""
        examples = ()
        scenario = "plain"
        frame_s = 1
        horizon_s = 3
        passed = None

        def reset(self, seed):
            self.passed = None

        def observe(self):
            return "Say yes."

        glance = observe

        def advance(self, seconds):
            pass

        def act(self, action):
            if action:
                self.passed = self.score(action)
            return bool(action)

        def score(self, action):
            return action == "yes"

        def time_left_s(self):
            return None

        def close(self):
            pass

    thinkclock.check_world(Plain(), ["yes"])
    run = played(tmp_path, Plain, lambda _: "yes", "paused", 1)
    assert run.table.select("correct", "episode_score").rows() == [(True, None)]


def test_an_episodes_stored_seed_plays_it_again(tmp_path):
    def only_episode(run):
        [episode] = thinkclock.show(run).to_dict()["rows"]
        return episode

    def player(_):
        return "pass"

    first = only_episode(played(tmp_path, "auction", player, "paused", 1))
    with as_the_model(player):
        flags = {"budgets": [0], "clock": "paused", "world_seeds": [first["world_seed"]]}
        run = thinkclock.play("auction", "vllm:m", out=tmp_path / "again", check=False, **flags)
    again = only_episode(run)
    assert again["turns"][0]["seen"] == first["turns"][0]["seen"]


def test_clocks_that_were_played_on_other_tasks_get_a_warning(tmp_path):
    player = PLAYERS["board"][0]
    played(tmp_path, "board", player, "paused", 2)
    run = played(tmp_path, "board", player, "token:5", 1)
    assert any("different tasks" in warning for warning in thinkclock.plan(run).warnings)


def episode_pages_of(run):
    trials = Reader({}).read([run]).trials
    return episode_pages(trials.episodes)


def test_a_game_is_lost_by_the_move_that_gave_it_away_and_not_by_the_forced_last(tmp_path):
    run = played(tmp_path, "board", PLAYERS["board"][1], "paused")
    pages = episode_pages_of(run)
    assert [page.label.partition(",")[0] for page in pages] == [f"board/{n}" for n in range(12)]
    turns_of = {
        row["task"]: row["turns"] for row in thinkclock.show(run, limit=99).to_dict()["rows"]
    }
    for page in pages:
        turns = turns_of[page.label.partition(",")[0]]
        rows = [map(int, re.findall(r"has (\d+)", turn["seen"])) for turn in turns]
        # The player can win for as long as the rows' exclusive or is not 0.
        last_chance = sum(reduce(xor, each) != 0 for each in rows)
        assert page.decisive["Losing decision"].startswith(f"Number {last_chance} of {len(turns)}")
        assert Board.solve(turns[last_chance - 1]["seen"]) in page.decisive["Why"]


def test_a_desk_names_every_ticket_that_was_lost_with_its_gold(tmp_path, write):
    tasks = write("prompt,answer\n" + "".join(f"say {n},{n}\n" for n in range(41, 46)))
    replies = iter([True, False, True, False])
    run = played(
        tmp_path, "desk", lambda seen: seen[-2:] if next(replies) else "7", "paused", 1, tasks=tasks
    )
    [page] = episode_pages_of(run)
    assert page.decisive["Losing decision"].startswith("Number 2 of 4")
    first, second = page.decisive["Why"].splitlines()
    assert first.endswith(f"Expected: {page.decisive['It saw'][-2:]}")
    assert second.startswith("Number 4: Ticket 4 got a wrong answer")


def test_a_world_that_blames_no_decision_shows_its_last(tmp_path):
    [page] = episode_pages_of(played(tmp_path, "crossing", lambda _: "wait", "paused", 1))
    assert "Last decision" in page.decisive
    assert "Losing decision" not in page.decisive
