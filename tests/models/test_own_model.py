"""A model of the user's own."""

from dataclasses import replace

import pytest

import thinkclock
from tests.scripted import Direct, Script
from thinkclock import Answer, Capabilities, End, Thinking
from thinkclock.models.providers import ModelSpec

POLICY = {"format": "thinkclock.policy", "version": 2, "steps": [{"from_s": 0, "budget": 5}]}


class Counter:
    """Follows the protocol without subclassing it. It answers how far it has counted."""

    name = "counter"

    async def stream(self, call):
        room = call.request.max_tokens or 99
        thought = call.thought
        if thought is None:
            thought = ""
            for number in range(min(20, room)):
                thought += f"{number} "
                yield Thinking(f"{number} ")
        if len(thought.split()) < room or call.thought is not None:
            yield Answer(str(len(thought.split())))
        yield End()


def broken(change):
    """A Counter whose calls go through a function of the sound stream and the call."""

    class Broken(Counter):
        def stream(self, call):
            return change(super().stream, call)

    return Broken()


async def without_end(stream, call):
    async for event in stream(call):
        if not isinstance(event, End):
            yield event


async def as_text(stream, call):
    yield "7"


async def not_a_generator(stream, call):
    return [Answer("7")]


async def deaf_to_a_hang_up(stream, call):
    try:
        yield Thinking("a")
    finally:
        yield Thinking("b")


def uncapped(stream, call):
    return stream(replace(call, request=replace(call.request, max_tokens=None)))


def test_the_governor_cuts_it_and_leaves_it_open():
    model = Counter()
    model.aclose = lambda: pytest.fail("it is the user's to close")
    with thinkclock.Governor(model, POLICY) as governor:
        reply = governor.ask("Count.", "1m")
    assert (reply.thinking, reply.answer, reply.forced) == ("0 1 2 3 4 ", "5", True)


async def raises_its_own_error(stream, call):
    raise KeyError("walnut")
    yield


def test_its_own_error_reaches_the_caller_and_ends_the_check_of_forcing(caplog):
    model = broken(raises_its_own_error)
    with thinkclock.Governor(model, POLICY | {"has_switch": True}) as governor:
        for _ in range(3):
            with pytest.raises(KeyError, match="walnut"):
                governor.ask("Count.", "1m")
        assert governor._governor.outcomes == {"error": 3}
    assert caplog.text.count("Forcing is not verified") == 1


@pytest.mark.parametrize("provider", ["vllm", "anthropic"])
def test_our_own_providers_pass_the_check(provider, script):
    thinkclock.check_model(ModelSpec(f"{provider}:m", script.url).open(), "need 40 say 7")
    assert len(script.requests) >= 3


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (without_end, "exactly one End"),
        (as_text, "yield Thinking"),
        (not_a_generator, "an async def that yields"),
        (deaf_to_a_hang_up, "end when it is closed"),
        (uncapped, "past call.request.max_tokens"),
        (lambda stream, call: stream(replace(call, thought=None)), "without thinking again"),
        (lambda stream, call: stream(replace(call, thought="")), "no Thinking to cut"),
    ],
)
def test_the_check_names_what_is_wrong(change, fault):
    thinkclock.check_model(Counter())
    with pytest.raises(thinkclock.InputError, match=fault):
        thinkclock.check_model(broken(change))


def test_the_check_holds_it_to_a_budget_that_it_claims_to_take():
    model = Counter()
    model.capabilities = Capabilities(controls=("budget",))
    with pytest.raises(thinkclock.InputError, match=r"past call\.budget\.tokens"):
        thinkclock.check_model(model)


@pytest.mark.parametrize("model", [7, object(), Counter, lambda call: "7"])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(thinkclock.InputError, match="`model` is "):
        thinkclock.Governor(model, POLICY)


def test_with_no_model_it_asks_for_a_server_to_find_one_on():
    with pytest.raises(thinkclock.InputError, match="Give the address of a model server"):
        thinkclock.Governor(None, POLICY)


def test_a_hosted_answer_that_holds_a_closing_tag_comes_whole_through_play(tmp_path, monkeypatch):
    answer = "Models end with\n</think>\nwait"
    model = Direct(Script(length=0, answer=lambda *_: answer))
    model.capabilities = Capabilities(controls=(thinkclock.Control.BUDGET,), is_hosted=True)
    monkeypatch.setattr(ModelSpec, "open", lambda _: model)
    flags = {"budgets": "4", "episodes": 1, "clock": "paused", "out": tmp_path / "run"}
    run = thinkclock.play("auction", "vllm:m", **flags)
    assert thinkclock.show(run).to_dict()["rows"][0]["turns"][0]["action"] == answer
