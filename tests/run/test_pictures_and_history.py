"""What a model is shown in an episode, and what is stored of it."""

import io
import json
from base64 import b64encode, urlsafe_b64encode

import pytest
from PIL import Image

import thinkclock
from tests.players import as_the_model, pictures_in
from thinkclock.core.chat import Message

COLOURS = ("red", "blue", "green")


def square(colour):
    png = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(png, "PNG")
    return png.getvalue()


class Lamp(thinkclock.World):
    """Shows a colour a second, in turn, for five seconds."""

    horizon_s = 5

    def reset(self, seed):
        self.time_s = 0
        self.passed = None
        self.score = seed

    def observe(self):
        second = int(self.time_s)
        return thinkclock.Observation(f"at {second}", [square(COLOURS[second % 3])])

    def advance(self, seconds):
        self.time_s += seconds

    def act(self, action):
        self.action_result = f"the lamp heard {action}" if action == "ok" else None
        return action == "ok"


FLAGS = {"clock": "paused", "episodes": 1, "check": False}


def test_history_has_observations_actions_results_and_only_the_latest_pictures(tmp_path):
    with as_the_model(lambda request: "eh" if "at 3" in request.prompt else "ok") as script:
        flags = FLAGS | {"history": 3, "history_pictures": 1, "budgets": [0]}
        thinkclock.play(Lamp, "vllm:m", out=tmp_path, **flags)
    _, *messages = script.requests[-1].request.messages
    assert [message["role"] for message in messages] == ["user", "assistant"] * 3 + ["user"]
    assert [Message.parse(message).text[-4:] for message in messages] == [
        *("at 1", "ok", "at 2", "ok", "at 3", "eh", "at 4")
    ]
    assert [pictures_in(each) for each in messages[::2]] == [
        *([], [], [square("red")], [square("blue")])
    ]
    assert "the lamp heard ok" in Message.parse(messages[2]).text
    assert "not understood" in Message.parse(messages[6]).text


@pytest.mark.parametrize("agent", ["reactive", "planning", "dual", "governed"])
def test_every_kind_of_agent_sends_the_picture_in_every_call(tmp_path, policy, agent):
    flags = {"policy": policy({0: 8})} if agent == "governed" else {"budgets": [8]}
    flags |= FLAGS | {"clock": "paused,wall", "agent": agent}
    with as_the_model(lambda _: "ok") as script:
        thinkclock.play(Lamp, "vllm:m", out=tmp_path / "run", **flags)
    assert {len(pictures_in(call.request.messages[-1])) for call in script.requests} == {1}


@pytest.mark.parametrize("provider", ["vllm", "openai", "anthropic", "gemini"])
def test_pictures_reach_each_provider(script, tmp_path, provider):
    url = script.url if provider in ("vllm", "openai") else script.url.removesuffix("/v1")
    flags = FLAGS | {"history": 1, "budgets": ["low"], "base_url": url}
    run = thinkclock.play(Lamp, f"{provider}:m", out=tmp_path, **flags)
    assert run.table["error"].to_list() == [None]
    encode = urlsafe_b64encode if provider == "gemini" else b64encode
    for colour in ("red", "blue"):
        assert encode(square(colour)).decode() in json.dumps(script.requests[1])


def test_a_picture_is_stored_once_beside_the_log(tmp_path):
    with as_the_model(lambda _: "ok"):
        run = thinkclock.play(Lamp, "vllm:m", out=tmp_path, budgets=[0, 8], **FLAGS)
    stored = {path.name: path.read_bytes() for path in (tmp_path / "pictures").iterdir()}
    assert len(stored) == 3
    for episode in thinkclock.show(run).to_dict()["rows"]:
        seen = [stored[turn["pictures"][0]] for turn in episode["turns"]]
        assert seen == [square(colour) for colour in (*COLOURS, "red", "blue")]
    assert b64encode(square("red")) not in (tmp_path / "log.jsonl").read_bytes()


def test_exact_seeds_are_played_and_their_mean_score_has_students_interval(tmp_path):
    with as_the_model(lambda _: "ok"):
        flags = FLAGS | {"budgets": [0], "world_seeds": "1-4,10"}
        run = thinkclock.play(Lamp, "vllm:m", out=tmp_path, **flags)
    assert run.table["task"].to_list() == [f"Lamp/seed={seed}" for seed in (1, 2, 3, 4, 10)]
    plan = thinkclock.plan(run)
    # The variance is 12.5, and t is 2.776 at 4 degrees of freedom.
    assert "4.00 (-0.39 to 8.39)" in repr(plan)
    plan_of_table = thinkclock.plan(run.table)
    assert plan_of_table.to_dict()["rows"] == plan.to_dict()["rows"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world-seeds 7-3", "is not a seed"),
        ("--world-seeds 0-4000000000", "more than 1,000,000"),
        ("--history -1", "--history"),
        ("--observe video", "text, screenshot"),
        ("--observe screenshot", "drop --observe"),
    ],
)
def test_a_bad_setting_is_refused(cli, flags, message):
    refused = cli(f"play auction --model vllm:m --budgets 0 --out run {flags}")
    assert refused.code == 2
    assert message in refused.words


def test_a_world_is_checked_unless_check_is_off(tmp_path):
    class Forgetful(Lamp):
        def advance(self, seconds):
            self.time_s += 1

    with as_the_model(lambda _: "ok"):
        flags = FLAGS | {"budgets": [0], "out": tmp_path}
        with pytest.raises(thinkclock.InputError, match="not a sound world"):
            thinkclock.play(Forgetful, "vllm:m", **flags | {"check": True})
        assert thinkclock.play(Forgetful, "vllm:m", **flags).table.height == 1


def test_the_embedded_vision_model_names_the_colour_that_it_is_shown(vision_model, tmp_path):
    class Quiz(Lamp):
        horizon_s = 2

        def observe(self):
            return super().observe().with_text("What colour is this?")

    flags = FLAGS | {"budgets": [0], "answer_tokens": 6, "answer_prefix": "The colour is"}
    run = thinkclock.play(Quiz, f"local:{vision_model}", out=tmp_path, **flags)
    [episode] = thinkclock.show(run).to_dict()["rows"]
    first, second = (turn["action"].lower() for turn in episode["turns"])
    assert "red" in first
    assert "blue" in second
