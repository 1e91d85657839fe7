"""What every world has to do, and how each is won and lost."""

import io
import re
import time
from contextlib import closing
from itertools import accumulate

import gymnasium
import numpy as np
import pytest
from PIL import Image

import thinkclock
from tests.scripted import in_virtual_time
from thinkclock.core.chat import Request
from thinkclock.core.tasks import Task
from thinkclock.core.time import Paused, TokenClock
from thinkclock.run.play.world_loop import Decision, Playthrough, play_episode
from thinkclock.tasks.graders import load_grader
from thinkclock.worlds.auction import Auction
from thinkclock.worlds.board import Board
from thinkclock.worlds.catalogue import open_world
from thinkclock.worlds.crossing import Crossing

auto = load_grader("auto")
TASKS = [Task(str(n), Request.of_prompt(f"say {n}"), str(n)) for n in range(9)]


def book(seen):
    if "No train is chosen" not in seen:
        return 'click "Confirm"'
    trains = re.findall(
        r'Leaves (\d+):\d+, takes (\d) h, costs \$(\d+).*?"(Train \w)"', seen, re.DOTALL
    )
    _, name = min(
        (int(cost), name) for at, hours, cost, name in trains if int(at) + int(hours) < 12
    )
    return f'click "{name}"'


# A solver, a careless player, and the seconds a decision at which the solver is too slow.
PLAYERS = {
    "desk": (lambda seen: seen[-1], lambda _: "3", 11),
    "auction": (Auction.solve, lambda _: "buy", 5.5),
    "crossing": (Crossing.solve, lambda _: "go", 3),
    "board": (
        Board.solve,
        lambda seen: f"take 1 from {re.search(r'(.) has [1-9]', seen)[1]}",
        10.5,
    ),
    "booking": (book, lambda seen: book(seen) if "No train" not in seen else 'click "Train A"', 16),
}


@pytest.fixture
def world(request):
    if request.param == "booking":
        request.getfixturevalue("chromium")
    with closing(open_world(request.param, {}, TASKS, auto)) as world:
        yield world


def outcome(world, seed, player, clock, tokens=0):
    async def agent(seen, _):
        return Decision(player(seen.text), tokens)

    world.reset(seed)
    return in_virtual_time(play_episode(world, agent, clock, Playthrough()))


@pytest.mark.parametrize("world", [*PLAYERS, "gym:CartPole-v1", "gym:FrozenLake-v1"], indirect=True)
def test_it_keeps_the_protocol(world):
    thinkclock.check_world(world, ["1", "go", "buy", "take 1 from A", 'click "Train A"'])
    world.reset(0)
    assert (world.passed, world.act("")) == (None, False)


@pytest.mark.parametrize(("world", "players"), PLAYERS.items(), indirect=["world"], ids=PLAYERS)
def test_it_can_be_won_and_is_lost_by_the_slow_and_by_the_careless(world, players):
    (solver, careless, slow_s), seeds = players, range(4 if players[0] is book else 40)

    def wins(*how):
        return sum(outcome(world, seed, *how) == "pass" for seed in seeds) / len(seeds)

    assert wins(solver, Paused()) == wins(solver, TokenClock(10), 5) == 1
    assert wins(solver, TokenClock(10), int(slow_s * 10)) <= 0.5
    assert wins(careless, Paused()) <= 0.5


@pytest.mark.parametrize(("right", "passed"), [(4, True), (3, False)])
def test_a_desk_passes_with_four_tickets_of_five(right, passed):
    world, replies = (
        open_world("desk", {}, TASKS, auto),
        iter([False] + [True] * right + [False] * 9),
    )
    assert (
        outcome(world, 0, lambda seen: seen[-1] if next(replies) else "no", Paused()) == "pass"
    ) == passed


@pytest.mark.parametrize(
    ("deadline_s", "tokens", "result"), [(None, 100, "pass"), (None, 101, "fail"), (2, 21, "fail")]
)
def test_a_ticket_expires_after_its_tasks_deadline(deadline_s, tokens, result):
    world = open_world(
        "desk",
        {"tickets": 1},
        [Task("t", Request.of_prompt("say 1"), "1", deadline_s=deadline_s)],
        auto,
    )
    assert outcome(world, 0, lambda _: "1", TokenClock(10), tokens) == result


@pytest.mark.parametrize(("own_s", "result"), [(None, "pass"), (12, "fail")])
def test_a_desks_deadline_serves_the_tasks_without_one(own_s, result):
    tasks = [Task("t", Request.of_prompt("say 1"), "1", deadline_s=own_s)]
    world = open_world("desk", {"tickets": 1, "deadline_s": 16}, tasks, auto)
    assert outcome(world, 0, lambda _: "1", TokenClock(10), 160) == result


def test_a_desk_expects_nothing_of_a_ticket_with_no_gold():
    world = open_world("desk", {"tickets": 1}, [Task("t", Request.of_prompt("say 1"), None)], auto)
    outcome(world, 0, lambda _: "1", TokenClock(10), 1000)
    assert world.explain_mistake() == "Ticket 1 expired before its reply."


def test_gymnasium_takes_the_idle_action_while_the_model_thinks():
    world, bare = (
        open_world("gym:CartPole-v1", {"step_s": 0.5, "idle_action": 1}, (), auto),
        gymnasium.make("CartPole-v1"),
    )
    world.reset(3)
    world.advance(1.7)
    world.act("I push left: 0")
    bare.reset(seed=3)
    state = [bare.step(action)[0] for action in (1, 1, 1, 0)][-1]
    assert world.observe() == f"Observation: {state.astype(float).round(4).tolist()}"


def test_cartpole_is_balanced_when_paused_and_falls_under_a_slow_clock():
    def balance(seen):
        place, speed, angle, turning = map(float, re.findall(r"-?\d[\d.e-]*", seen))
        return str(int(0.02 * place + 0.1 * speed + angle + 0.5 * turning > 0))

    world = open_world("gym:CartPole-v1", {}, (), auto)
    assert [outcome(world, 0, balance, clock, 5) for clock in (Paused(), TokenClock(1))] == [
        "pass",
        "fail",
    ]


@pytest.mark.parametrize("world", ["booking"], indirect=True)
def test_a_pages_timers_stand_still_until_the_world_advances(world):
    world.reset(0)
    time.sleep(1.2)
    assert "held for 30 s" in world.observe()
    world.advance(12)
    assert "held for 18 s" in world.observe()
    world.advance(18.1)
    assert (world.passed, "expired" in world.observe()) == (False, True)


@pytest.mark.parametrize(
    ("method", "fault", "rule"),
    [
        ("observe", lambda self: str(time.perf_counter_ns()), "same seed"),
        ("advance", lambda self, _: Crossing.advance(self, 1), "four short advances"),
        ("act", lambda *_: None, "whether it understood"),
        ("act", thinkclock.World.act, "write its act"),
    ],
)
def test_the_checker_names_the_rule_that_is_broken(method, fault, rule):
    with pytest.raises(thinkclock.InputError, match=rule):
        thinkclock.check_world(type("Broken", (Crossing,), {method: fault})())


def test_the_checker_tolerates_a_timer_that_expires_on_a_frame_boundary():
    class Fuse(thinkclock.World):
        frame_s = 0.1

        def reset(self, seed):
            self.time_s = 0
            self.passed = None

        def observe(self):
            return "burning"

        def advance(self, seconds):
            self.time_s += seconds
            if self.time_s >= 1:
                self.passed = False

        def act(self, action):
            return False

    # Ten frames fall just short of the timer, and forty quarters just pass it.
    assert list(accumulate([0.1] * 10))[-1] < 1 <= list(accumulate([0.025] * 40))[-1]
    thinkclock.check_world(Fuse())


def test_gymnasium_shows_the_frame_that_it_renders_and_scores_its_return():
    world = open_world("gym:CartPole-v1", {"observe": "both"}, (), auto)
    thinkclock.check_world(world, ["0", "1"])
    bare = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    bare.reset(seed=3)
    bare.step(0)
    bare.step(0)
    world.reset(3)
    world.advance(2)
    seen = world.observe()
    assert (np.asarray(Image.open(io.BytesIO(seen.pictures[0]))) == bare.render()).all()
    assert seen.text.startswith("Observation: [")
    assert world.score == 2
