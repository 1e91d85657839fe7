"""The adapters for Responses and Messages, against a real vLLM's routes of those names."""

import pytest

from tests.models.test_conformance import run
from tests.proxy.clients import STRICT, Messages, Responses
from tests.samples import says
from tests.scripted import one_call, serving, under_budget
from tests.vllm.server import MODEL, USUAL, serve
from thinkclock.core.chat import Request
from thinkclock.formats.serve_config import ProxySettings, ServedModel
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import open_backend
from thinkclock.thinking.loop import Limits

pytestmark = [
    pytest.mark.live,
    pytest.mark.parametrize("provider", ["responses", "anthropic"]),
]

QUESTION = "What is 2 + 3?"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serve(USUAL, tmp_path_factory.mktemp("vllm") / "log") as url:
        yield url


@pytest.fixture
def reached(provider, url, monkeypatch):
    """The model's name and its address."""
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "none")
    return f"{provider}:{MODEL}", f"{url}/v1" if provider == "responses" else url


def test_thinking_is_streamed_counted_and_capped(reached, tokenizer):
    model = ModelSpec(*reached).open()
    request = Request([says("user", QUESTION)], max_tokens=12)
    reply = run(model, one_call(model, request))
    assert (reply.finish, reply.answer, reply.usage.output_tokens) == ("length", "", 12)
    assert 8 <= len(tokenizer.encode(reply.thinking).ids) <= 12
    assert reply.usage.prompt_tokens > 20


def test_with_no_thinking_it_calls_a_tool_and_reads_the_result(reached):
    parameters = {"type": "object", "properties": {"a": {"enum": [2]}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}]
    messages = [says("user", "Look up item 2, and say its name.")]
    limits = Limits(Control.EFFORT, answer_tokens=32)
    model = ModelSpec(*reached).open()

    async def work():
        calling = await under_budget(model, Request(messages, tools, "required"), "none", limits)
        [call] = calling.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Its name is Zanzibar."}
        history = [*messages, {"role": "assistant", "content": "", **calling.fields}, result]
        return calling, await under_budget(model, Request(history, temperature=0), "none", limits)

    calling, answering = run(model, work())
    assert (calling.tool_calls[0].name, calling.thinking.strip()) == ("look_up", "")
    assert "Zanzibar" in answering.answer


def test_a_handover_in_the_callers_own_api_is_one_reply_that_can_be_continued(
    provider, reached, policy, monkeypatch
):
    # vLLM's own events are passed on, and lack fields that the SDKs declare.
    monkeypatch.setitem(STRICT, "_strict_response_validation", False)
    name, address = reached
    slow = {"latency_s": 1, "first_token_s": 5}
    rules = policy({0: 6}, speed=slow)
    served = ServedModel(model=name, base_url=address, policy=rules, control="handover")
    with serving(ProxyApp([open_backend(served)], ProxySettings())) as root:
        client = (Responses if provider == "responses" else Messages)(root, streamed=True)
        for question, answer in (("What is 2 + 3?", "5"), ("And twice that?", "10")):
            turn = client.say(f"{question} Give just the number.", max_tokens=48)
            assert turn.thinking
            assert answer in turn.text
