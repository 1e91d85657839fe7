"""The real agent and voice frameworks, through a real proxy, over the scripted server.

Each has an environment of its own, and a driver that is run there with the proxy's address and an
API. A driver says "one" and then "two" in one conversation, "tools" with two tools on offer,
"stream" as a stream, and "cut" with a deadline. It prints what its framework gave it.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.proxy.clients import root_of
from tests.proxy.conftest import proxy  # noqa: F401
from tests.scripted import TOOL_CALL
from thinkclock.core.chat import Message

DRIVERS = Path(__file__).parent / "drivers"
ENVIRONMENTS = Path(__file__).parents[2] / ".venv" / "clients"
EVERY_API = ("chat", "responses", "messages")
APIS = {
    "openai_agents": ("chat", "responses"),
    "pydantic_ai": EVERY_API,
    "langchain": EVERY_API,
    "vercel": EVERY_API,
    "livekit": EVERY_API,
    "pipecat": EVERY_API,
}
HIDES_THINKING = {
    *(("livekit", api) for api in EVERY_API),
    *((client, "chat") for client in ("langchain", "vercel", "pipecat")),
}
"""These have no place for thinking, or read none on that API, whatever the server."""
FORGETS_THINKING = {
    *(each for each in HIDES_THINKING if each != ("livekit", "responses")),  # the store has it
    ("openai_agents", "chat"),
    ("pipecat", "responses"),
}
"""These do not send it back with a tool's result."""

THOUGHT = "".join(f"t{n} " for n in range(1, 9))
CALL_WITHOUT_ARGUMENTS = {
    "index": 1,
    "id": "call_2",
    "function": {"name": "now", "arguments": None},
}
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


def drive(client, api, url):
    environment = ENVIRONMENTS / client
    if not (environment / ".installed").exists():
        pytest.skip(f"{client} is not installed; `make test-clients` installs it")
    command = [environment / "bin" / "python", DRIVERS / f"with_{client}.py"]
    if client == "vercel":
        # Node looks for packages beside a file, but for this in the working directory.
        program = (DRIVERS / "with_vercel.mjs").read_text()
        command = ["node", "--input-type=module", "--eval", program]
    variables = {
        "PATH": os.environ["PATH"],
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": f"{url}/v1" if client == "vercel" else url,
        "ANTHROPIC_API_KEY": "unused",
    }
    done = subprocess.run(
        [*command, api],
        cwd=environment,
        env=variables | NO_TELEMETRY,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def texts(body):
    return [(each["role"], Message.parse(each).text) for each in body["messages"]]


@pytest.mark.parametrize(("client", "api"), [(c, api) for c in APIS for api in APIS[c]])
def test_turns_tools_a_stream_and_a_cut(proxy, script, monkeypatch, client, api):  # noqa: F811
    def chat(body, usual=script.chat):
        """Tools are called until their results have come."""
        has_results = any(each["role"] == "tool" for each in body["messages"])
        return usual({name: body[name] for name in body if name != "tools" or not has_results})

    expected_calls = {"call_2": ("now", {}, "noon")}
    deltas = [CALL_WITHOUT_ARGUMENTS]
    if (client, api) != ("pipecat", "messages"):  # it runs only a turn's last call
        expected_calls["call_1"] = ("add", {"a": 1, "b": 2}, "3")
        deltas = [*TOOL_CALL, *deltas]
    monkeypatch.setattr("tests.scripted.TOOL_CALL", deltas)
    script.chat = chat
    script.length = 8
    script.answer = lambda prompt, thought: f"{prompt} after {thought}"
    # Only a request that has the drivers' deadline of 60 s is cut, however fast this machine is.
    seen = drive(client, api, root_of(proxy({0: 3, 10**8: 1000}, fields={"on_time": 0.9})))

    assert seen["turns"] == ["one after 8", "two after 8"]
    second_turn = next(body for body in script.requests if ("user", "two") in texts(body))
    assert texts(second_turn) == [("user", "one"), ("assistant", "one after 8"), ("user", "two")]

    assert seen["tools"] == "tools after 8"
    [with_results] = [body for body in script.requests if "tool" in dict(texts(body))]
    messages = with_results["messages"]
    calls = [call for each in messages for call in Message.parse(each).tool_calls]
    results = {each.get("tool_call_id"): each.get("content") for each in messages}
    assert len(calls) == len(expected_calls)
    for call in calls:
        result = results[call.id].strip('"')
        assert (call.name, json.loads(call.arguments), result) == expected_calls[call.id]
    thought = "" if (client, api) in FORGETS_THINKING else THOUGHT
    assert messages[1].get("reasoning_content", "").strip() == thought.strip()
    assert not any("t1" in text for _, text in texts(with_results))

    thinking = "" if (client, api) in HIDES_THINKING else THOUGHT
    assert seen["stream"] == {"thinking": thinking, "text": "stream after 8"}
    assert seen["cut"] == "cut after 3"
    assert seen["prompt_tokens"] > 0
