"""What every model has to do."""

import asyncio
import re
import socket
from contextlib import aclosing

import pytest

from tests.conftest import KEY
from tests.scripted import eventually, one_call, under_budget
from thinkclock.core.chat import Request
from thinkclock.core.reply import End
from thinkclock.models.protocol import Answer, Call, Control, ModelError, Thinking
from thinkclock.models.providers import ModelSpec
from thinkclock.tasks.chains import ANSWER_PREFIX, chains
from thinkclock.thinking.loop import Limits

SCRIPTED = ["openai", "vllm", "llamacpp", "responses", "anthropic", "gemini"]
PROMPT = [{"role": "user", "content": "need 40 say 7"}]
CHAIN = chains(1, 0, recheck=False)[0].request.messages[-3:]


@pytest.fixture(scope="module")
def local(small_model):
    return ModelSpec(f"local:{small_model}").open()


@pytest.fixture(params=[*SCRIPTED, "local", "llama-server"])
def subject(request):
    """A model, and messages that make it think."""
    if request.param == "local":
        return request.getfixturevalue("local"), CHAIN
    if request.param == "llama-server":
        return ModelSpec("llamacpp:m", request.getfixturevalue("llama_server")).open(), CHAIN
    return scripted(request.param, request.getfixturevalue("script")), PROMPT


def scripted(provider, script):
    return ModelSpec(f"{provider}:m", script.url).open()


def run(model, work):
    async def closing():
        async with aclosing(model):
            return await work

    return asyncio.run(closing())


async def events_of(model, request):
    return [event async for event in model.stream(Call(request))]


def test_thinking_comes_first_then_the_answer_then_one_usage(subject):
    model, messages = subject
    events = run(model, events_of(model, Request(messages, max_tokens=200, temperature=0)))
    letters = {Thinking: "t", Answer: "a", End: "u"}
    assert re.fullmatch("t+a+u", "".join(letters[type(event)] for event in events))
    assert "think>" not in "".join(event.text for event in events[:-1])
    assert sum(bool(event.text) for event in events[:-1]) <= events[-1].output_tokens < 200
    assert events[-1].prompt_tokens > 0
    assert events[-1].finish == "stop"


def test_max_tokens_caps_all_output(subject):
    model, messages = subject
    reply = run(model, one_call(model, Request(messages, max_tokens=9, temperature=0)))
    assert (reply.usage.output_tokens, reply.finish, reply.answer) == (9, "length", "")


@pytest.mark.parametrize("budget", [0, 12])
def test_its_first_control_holds_it_to_a_budget_and_it_still_answers(subject, budget):
    model, messages = subject
    request = Request(messages, temperature=0)
    limits = Limits(model.capabilities.controls[0], answer_tokens=12, answer_prefix=ANSWER_PREFIX)
    if limits.control is Control.EFFORT:
        pytest.skip("it takes no number of tokens")
    reply = run(model, under_budget(model, request, budget, limits))
    assert budget - 2 <= reply.usage.thinking_tokens <= budget
    assert re.fullmatch(r"(The answer is)? ?-?\d+\.?", reply.answer.strip())


def test_it_serves_the_next_request_after_a_reader_hangs_up(subject):
    model, messages = subject

    async def work():
        async with aclosing(model.stream(Call(Request(messages, temperature=0)))) as events:
            first = await anext(events)
        return first, await one_call(model, Request(messages, max_tokens=6, temperature=0))

    first, reply = run(model, work())
    assert reply.thinking.startswith(first.text)


@pytest.mark.parametrize("provider", SCRIPTED)
def test_hanging_up_closes_the_connection(provider, script):
    script.length, script.token_s, model = 10**6, 0.005, scripted(provider, script)

    async def work():
        async with aclosing(model.stream(Call(Request(PROMPT)))) as events:
            await anext(events)
        await asyncio.to_thread(eventually, lambda: script.open == 0, 5)

    run(model, work())
    assert script.most_open == 1


@pytest.mark.parametrize("provider", SCRIPTED)
def test_every_control_that_it_declares_works(provider, script):
    model = scripted(provider, script)

    async def work():
        budgets = {Control.CUT: 40, Control.BUDGET: 40, Control.EFFORT: "medium"}
        return [
            await under_budget(model, Request(PROMPT), budgets[c], Limits(c))
            for c in model.capabilities.controls
        ]

    replies = run(model, work())
    assert {(r.answer, r.usage.thinking_tokens, r.usage.output_tokens) for r in replies} == {
        ("7", 40, 41)
    }


@pytest.mark.parametrize("status", [401, 429, 503])
@pytest.mark.parametrize("provider", SCRIPTED)
def test_a_failure_is_not_retried_and_holds_no_key(provider, status, script):
    script.fail, model = lambda _: status, scripted(provider, script)
    with pytest.raises(ModelError) as failure:
        run(model, one_call(model, Request(PROMPT)))
    assert (failure.value.status, len(script.requests)) == (status, 1)
    assert KEY not in str(failure.value)


@pytest.mark.usefixtures("script")
@pytest.mark.parametrize("provider", SCRIPTED)
def test_a_refused_connection_is_a_retryable_error(provider):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        model = ModelSpec(f"{provider}:m", f"http://127.0.0.1:{deaf.getsockname()[1]}").open()
        with pytest.raises(ModelError) as failure:
            run(model, one_call(model, Request(PROMPT)))
    assert failure.value.retryable
    assert failure.value.passing


def test_the_environments_headers_and_http_proxy_apply_as_in_openais_sdk(script, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: a:b\nAuthorization: Basic c")
    monkeypatch.setenv("no_proxy", "")
    model = scripted("vllm", script)
    monkeypatch.setenv("http_proxy", script.url.split("/")[2])  # with no scheme
    run(model, one_call(model, Request(PROMPT)))
    assert script.headers[0]["x-team"] == "a:b"
    assert script.headers[0].getlist("authorization") == ["Basic c"]


@pytest.mark.parametrize("provider", ["vllm", "llamacpp"])
def test_a_providers_own_key_wins_over_openais(provider, script, monkeypatch):
    variable = f"{provider.upper()}_API_KEY"
    monkeypatch.delenv(variable, raising=False)
    for own_key in (None, "own", ""):
        if own_key is not None:
            monkeypatch.setenv(variable, own_key)
        model = scripted(provider, script)
        run(model, one_call(model, Request(PROMPT)))
    assert script.keys == [f"Bearer {KEY}", "Bearer own", "Bearer no-key"]


@pytest.mark.usefixtures("script")
@pytest.mark.parametrize(("host", "warned"), [("gpu.invalid", True), ("localhost", False)])
def test_lending_openais_key_to_another_machine_is_warned_of(host, warned, caplog, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    ModelSpec("vllm:m", f"http://{host}/v1").open()  # opening makes no call
    assert ("VLLM_API_KEY is not set" in caplog.text) == warned
    assert KEY not in caplog.text


def test_the_engine_agrees_with_transformers_alone_and_in_a_batch(small_model):
    import transformers

    model = ModelSpec(f"local:{small_model}", precision="float32").open()
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    network = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype="float32")
    chats = [[*CHAIN[:2], task.request.messages[-1]] for task in chains(3, 5, recheck=False)]

    def reference(chat):
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(f"{text}<think>\n", return_tensors="pt")
        whole = network.generate(**ids, max_new_tokens=14, do_sample=False)[0]
        return tokenizer.decode(whole[ids.input_ids.shape[1] :])

    async def work():
        requests = [Request(chat, max_tokens=14, temperature=0) for chat in chats]
        together = await asyncio.gather(*(one_call(model, each) for each in requests))
        return [*together, await one_call(model, requests[0])]

    expected = list(map(reference, chats))
    assert [reply.thinking for reply in run(model, work())] == [*expected, expected[0]]


def test_a_seed_fixes_what_the_engine_samples(local):
    async def work():
        requests = [Request(CHAIN, max_tokens=12, temperature=1.5, seed=s) for s in (1, 1, 2)]
        return [(await one_call(local, request)).thinking for request in requests]

    first, again, other = run(local, work())
    assert first == again != other
