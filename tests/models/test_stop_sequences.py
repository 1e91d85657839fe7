"""A stop sequence is for the answer."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from thinkclock.core.chat import Request
from thinkclock.core.reply import End
from thinkclock.models.answers import until_stop_sequence
from thinkclock.models.protocol import Answer, Call, Thinking
from thinkclock.models.providers import ModelSpec

TEXTS = st.text("ab\n", max_size=4)


@given(st.lists(TEXTS, max_size=8), st.text("ab\n", min_size=1, max_size=3))
def test_the_answer_ends_before_the_sequence_however_it_is_chunked(chunks, sequence):
    async def events():
        yield Thinking(sequence)
        for chunk in chunks:
            yield Answer(chunk)
        yield End(finish="length")

    async def read():
        return [event async for event in until_stop_sequence(events(), [sequence])]

    thinking, *answers, end = asyncio.run(read())
    before, found, _ = "".join(chunks).partition(sequence)
    assert thinking == Thinking(sequence)
    assert "".join(each.text for each in answers) == before
    assert end.finish == ("stop" if found else "length")


def test_the_server_is_sent_it_only_with_a_forced_answer(script, policy):
    script.length = 10
    script.counts_each_chunk = True
    script.answer = lambda *_: "one two three"
    with thinkclock.Governor("vllm:m", policy({0: 20}), base_url=script.url) as governor:
        own = governor.ask("Count.", None, stop=" t")
        script.length = 50
        governor.ask("Count.", None, stop=" t")
    assert (own.answer, own.thinking_tokens, own.prompt_tokens) == ("one", 10, 200)
    assert [body.get("stop") for body in script.requests] == [None, None, " t"]


def test_ollama_is_not_sent_it_either_and_openai_is():
    request = Request([{"role": "user", "content": "Hi"}], extra={"stop": ["\n"]})
    ollama = ModelSpec("ollama:m").open()
    assert "stop" not in ollama.preview(Call(request))["options"]
    assert ollama.preview(Call(request, thought="so"))["options"]["stop"] == ["\n"]
    assert ModelSpec("openai:m").open().preview(Call(request))["stop"] == ["\n"]


@pytest.mark.parametrize("stop", [5, [1], ["x" * 257], ["x"] * 257])
def test_one_that_is_no_short_text_is_refused(script, policy, stop):
    with (
        thinkclock.Governor("vllm:m", policy({0: 20}), base_url=script.url) as governor,
        pytest.raises(thinkclock.InputError, match='"stop" must be'),
    ):
        governor.ask("Count.", None, stop=stop)
    assert script.requests == []
