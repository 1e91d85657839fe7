"""The upstream server, the proxy and the requests with which a release is pinned and checked."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx

from tests.scripted import eventually

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}],
    "responses": [{"type": "function", "name": "add", "parameters": {"type": "object"}}],
    "messages": [{"name": "add", "input_schema": {"type": "object"}}],
}


def set_up(script):
    """Gives a script steps to probe, and the prompts "hang", "fail" and "overflow"."""
    script.rewrite = _with_steps_and_logprobs
    script.first_s = lambda prompt: 60 if prompt == "hang" else 0
    script.fail = _failure


def _with_steps_and_logprobs(chunk):
    """Ends a step after 64 tokens, and makes the model sure of any answer but the wrong one."""
    for choice in chunk["choices"]:
        delta = choice["delta"]
        if delta.get("reasoning_content") == "t64 ":
            delta["reasoning_content"] += "\n\n"
        if delta.get("content"):
            logprob = -2.0 if delta["content"] == "-1" else -0.01
            choice["logprobs"] = {"content": [{"token": delta["content"], "logprob": logprob}]}
    return chunk


def _failure(body):
    prompt = body["messages"][0]["content"]
    if prompt == "overflow":
        return 400, {"message": "This model's maximum context length is 8 tokens."}
    return (501, {"message": "It broke."}) if prompt == "fail" else None


def probe_table():
    """A CSV on which stopping when sure pays: its tasks are solved at very different lengths."""
    rows = ["task,thinking_tokens,correct,confidence,finished,answer_tokens"]
    for task, needed in enumerate([64, 64, 128, 448] * 5):
        for tokens in range(64, 513, 64):
            is_solved = tokens >= needed
            rows.append(
                f"{task},{tokens},{is_solved},{0.99 if is_solved else 0.2},{tokens == 512},2"
            )
    return "\n".join(rows)


def body_for(api, prompt="need 10 say 1", model="m"):
    """The least request of an API."""
    if api == "responses":
        return {"model": model, "input": prompt}
    body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    return body | {"max_tokens": 999} if api == "messages" else body


@contextmanager
def running_proxy(*flags, environment=None):
    """Runs `thinkclock serve` on a free port, and gives a client of it."""
    command = [sys.executable, "-m", "thinkclock", "serve", *map(str, flags), "--port", "0"]
    variables = os.environ | {"THINKCLOCK_DRAIN": "0s"} | (environment or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            with httpx.Client(base_url=_announced_address(server), timeout=60) as client:
                yield client
            # Unlike a kill, this lets it write the rest of its log.
            server.terminate()
            server.wait(60)
        finally:
            server.kill()


def _announced_address(server):
    printed = []
    for line in server.stderr:
        if line.startswith("Serving"):
            return line.split()[-1].removesuffix("/v1")
        printed.append(line)
    raise AssertionError(f"The proxy did not start: {''.join(printed)}")


@contextmanager
def unanswered(client, body):
    """Sends a chat request to the client's proxy, and hangs up when the block ends."""
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request("POST", ROUTES["chat"], json.dumps(body), dict(client.headers))
        yield


@contextmanager
def hanging(client, script, model="m"):
    """Holds a request that has reached the upstream and hangs there, until the block ends."""
    received = len(script.requests)
    with unanswered(client, body_for("chat", "hang", model)):
        eventually(lambda: len(script.requests) > received)
        yield


def toml(tables):
    """A config of `serve`, from the settings of each model."""
    lines = []
    for name, table in tables.items():
        lines.append(f"[models.{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    return "\n".join(lines)


def served_figures(script, policies):
    """Serves some policies, and gives what each does in each scenario when time is ample."""
    set_up(script)
    # A probe races the thinking. So past the first probe's place, the thinking is slow and long.
    script.length = 400
    script.token_s = lambda counts: 0.02 if counts["thinking"] > 66 else 0
    tables = {
        name: {"model": "vllm:m", "base_url": script.url, "policy": str(path.resolve())}
        for name, path in policies.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "serve.toml")
        config.write_text(toml(tables))
        with running_proxy("--config", config, "--deadline", "600s") as client:
            return {
                name: {
                    scenario: _figures(client, name, scenario) for scenario in ("chat", "search")
                }
                for name in policies
            }


def _figures(client, model, scenario):
    body = body_for("chat", "need 20 say 7", model)
    reply = client.post(ROUTES["chat"], json=body, headers={"X-Scenario": scenario}).json()
    names = ("budget", "ending", "scenario_known", "stopped_by")
    figures = {name: reply["thinkclock"][name] for name in names}
    return figures | {"answer": reply["choices"][0]["message"]["content"]}
