"""The public surface of the installed thinkclock, as lines of text.

Each line names one thing that a user's program may rely on. To pin a release, check it out and run

    python -m tests.release.surface > tests/release/surface-COMMIT.txt

Many lines come from using the thing, so a label or an input here may be added to but not changed.
"""

import dataclasses
import inspect
import json
import os
import re
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import typer

import thinkclock
from tests.release.servers import (
    ROUTES,
    TOOLS,
    body_for,
    hanging,
    probe_table,
    running_proxy,
    set_up,
    toml,
    unanswered,
)
from tests.scripted import Script, eventually, serving
from thinkclock.cli.app import app, main

TASKS = "id,scenario,prompt,answer\na,chat,need 10 say 1,1\nb,chat,need 30 say 2,2\n"
SPEED = {"completed": 1, "num_prompts": 1} | {
    f"{statistic}_{metric}_ms": 10
    for statistic in ("mean", "median", "p99")
    for metric in ("ttft", "tpot")
}
REQUEST_TASK = {
    "messages": [
        {"role": "user", "content": "need 1 say 3"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]},
    ],
    "tools": TOOLS["chat"],
}
PLAIN_POLICY = {"format": "thinkclock.policy", "version": 1, "steps": [{"from_s": 0, "budget": 8}]}
PROXY_KEY = "key-of-the-proxy"


def surface():
    """Every line, sorted. Files are written in a scratch folder."""
    script = Script()
    set_up(script)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), serving(script.app()) as url:
        lines = {*names(), *flags(), *variables(), *results(url), *exit_codes()}
        return sorted({*lines, *one_model_proxy(url), *configured_proxy(url, script)})


# Python and the command line


def names():
    for name in thinkclock.__all__:
        yield f"name {name}"
        value = getattr(thinkclock, name)
        if inspect.isclass(value):
            yield from members(name, value)
        else:
            yield from arguments(name, value)


def members(name, cls):
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            yield f"class {name} is a {base.__name__}"
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            yield f"attribute {name}.{field.name}"
    for member, value in inspect.getmembers(cls):
        # Users never build a result themselves, so its constructor is private.
        constructor = member == "__init__" and not name.endswith("Result")
        if member.startswith("_") and not constructor:
            continue
        yield f"attribute {name}.{member}"
        if inspect.isfunction(value):
            yield from arguments(f"{name}.{member}", value)


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        line = f"argument {name}({parameter.name})"
        yield line
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{line} at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{line} defaults to {parameter.default!r}"


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                line = f"flag thinkclock {name} {flag}"
                yield line
                if not parameter.required:
                    yield f"{line} defaults to {parameter.default}"


def variables():
    """The variables from which `serve` takes a flag."""
    command = typer.main.get_command(app).commands["serve"]
    context = command.context_class(command, **command.context_settings)
    for parameter in command.params:
        flag = parameter.opts[0]
        variable = "THINKCLOCK_" + flag.removeprefix("--").replace("-", "_").upper()
        with patch.dict(os.environ, {variable: "given"}):
            if parameter.resolve_envvar_value(context) == "given":
                yield f"variable {variable} sets thinkclock serve {flag}"


def exit_codes():
    commands = {
        "success": "show run",
        "an unmet requirement": "plan run --deadline 1s --latency 1s --require 0.9",
        "bad input": "plan absent.csv",
    }
    for name, command in commands.items():
        code = 0
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            try:
                main(command.split())
            except SystemExit as stop:
                code = stop.code or 0
        yield f"exit code {code} for {name}"


def results(url):
    """The attributes, JSON keys and columns of every kind of result."""
    Path("tasks.csv").write_text(TASKS)
    Path("speed.json").write_text(json.dumps(SPEED))
    returned = first_results(url) | run_results(url) | plan_results()
    for name, result in returned.items():
        yield from attributes(name, result)
        yield from keys(name, result.to_dict())
        yield from (f"column {name}.table.{column}" for column in result.table.columns)
        if hasattr(result, "best"):
            yield from (f"column {name}.best.{column}" for column in result.best.columns)
    yield from attributes("ModelError", thinkclock.ModelError("busy", 503))
    yield from attributes("DeadlineError", thinkclock.DeadlineError("late"))


def first_results(url):
    """One result of each function, under its name."""
    measuring = {"base_url": url, "tasks": "tasks.csv", "budgets": "20,40", "out": "run"}
    playing = {"base_url": url, "budgets": "4", "episodes": 1, "clock": "token", "out": "played"}
    returned = {
        "measure(dry_run)": thinkclock.measure("vllm:m", **measuring, dry_run=True),
        "measure": thinkclock.measure("vllm:m", **measuring),
        "show": thinkclock.show("run"),
        "grade": thinkclock.grade("run"),
        "play": thinkclock.play("auction", "vllm:m", **playing),
        "show(episodes)": thinkclock.show("played"),
        "plan": thinkclock.plan("run", deadline="5s", speed="speed.json", require=0.5),
        "simulate": thinkclock.simulate("saturating:192", deadline="5s", latency="20ms"),
        "reproduce": thinkclock.reproduce(),
        "demo": thinkclock.demo(),
    }
    returned["plan"].save_policy("policy.json")
    return returned


def run_results(url):
    """The results of runs whose options or tasks add keys."""

    def measure(out, model="vllm:m", tasks="tasks.csv", budgets="20,40", **options):
        where = {"base_url": url, "tasks": tasks, "out": out}
        return thinkclock.measure(model, **where, budgets=budgets, attempts=2, **options)

    # The scripted server gives the check no logprobs, which would rule the probes out.
    probed = {"probes": True, "check": False}
    Path("request.jsonl").write_text(json.dumps(REQUEST_TASK))
    return {
        "measure(price)": measure("unused", dry_run=True, price="1,4"),
        "measure(probes)": measure("probed", budgets="20,80", endings="brief,full", **probed),
        "show(probes)": thinkclock.show("probed"),
        "measure(agree)": measure("agreed", model="vllm:other", grader="agree"),
        "measure(until_clear)": measure("rounds", until_clear=True, clock="paused"),
        "measure(tools)": measure("tools", tasks="request.jsonl", budgets="4"),
        "show(tools)": thinkclock.show("tools"),
    }


def plan_results():
    """The results of plans whose options or inputs add keys."""
    plan = thinkclock.plan
    timed = {"deadline": "5s", "latency": "20ms"}
    loaded = {"capacity": 0.5, "per_stream": "1ms", **timed}
    rivals = [f"{model},{task},64,true,1,64" for model in ("small", "large") for task in "ab"]
    header = "model,task,budget,correct,seconds,output_tokens"
    Path("models.csv").write_text("\n".join([header, *rivals]))
    Path("probes.csv").write_text(probe_table())
    returned = {
        "plan(price)": plan("run", **timed, price="1,4", max_cost=1, on_time=0.5, steps=2),
        "plan(none qualifies)": plan("run", **timed, price="1,4", max_cost=1e-9),
        "plan(first-answer)": plan("run", **timed, deadline_for="first-answer"),
        "plan(capacity)": plan("run", **loaded),
        "plan(models)": plan("models.csv", deadline="5s", price={"small": "1,4", "large": "2,8"}),
        "plan(endings)": plan("probed", **timed),
        "plan(probes)": plan("probes.csv", mean_tokens=300, **loaded),
        "plan(episodes)": plan("played"),
    }
    for name in ("first-answer", "endings", "probes"):
        returned[f"plan({name})"].save_policy(f"{name}.json")
    return returned


def attributes(name, value):
    for attribute in dir(value):
        if not attribute.startswith("_") or attribute in ("__fspath__", "_repr_html_"):
            yield f"attribute {name}().{attribute}"


def keys(path, value):
    """The path of every key in a JSON document."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"key {path}.{key}"
            yield from keys(f"{path}.{key}", inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from keys(f"{path}[]", item)


# The proxy


def one_model_proxy(url):
    """Every route of a proxy that is set up by flags, with the policy that `plan` saved."""
    flags = ["--model", "vllm:m", "--base-url", url, "--policy", "policy.json"]
    with running_proxy(*flags) as client:
        client.headers["X-Deadline"] = "30s"
        chat = ROUTES["chat"]
        with_usage = {"stream": True, "stream_options": {"include_usage": True}}
        anthropic = {"anthropic-version": "2023-06-01"}
        replies = {
            "completion": client.post(chat, json=body_for("chat")),
            "refusal": client.post(chat, json={}),
            "models": client.get("/v1/models"),
            "health": client.get("/health"),
            "stream": client.post(chat, json=body_for("chat") | with_usage),
            "model": client.get("/v1/models/m"),
            "models(anthropic)": client.get("/v1/models", headers=anthropic),
            "model(anthropic)": client.get("/v1/models/m", headers=anthropic),
            "stored response": client.get("/v1/responses/resp_1"),
            "unknown route": client.get("/v1/nothing"),
            "web page": client.get("/v1/models", headers={"Origin": "https://example.com"}),
        }
        for api in ROUTES:
            replies |= answers(client, api)
        replies["metrics"] = client.get("/metrics")
    for name, reply in replies.items():
        yield from described(name, reply)
    for event in events(replies["stream"]):
        yield from keys("chunk", event)
    yield from metrics(replies["metrics"])


def answers(client, api):
    """An API's replies, whole and streamed, of text and of a tool call."""
    variants = {
        api: {},
        f"{api}(stream)": {"stream": True},
        f"{api}(tools)": {"tools": TOOLS[api]},
        f"{api}(tools, stream)": {"tools": TOOLS[api], "stream": True},
    }
    return {
        name: client.post(ROUTES[api], json=body_for(api) | fields, headers={"X-Scenario": "chat"})
        for name, fields in variants.items()
    }


def configured_proxy(url, script):
    """The errors, health and log of a proxy that is set up by a config and by variables."""
    Path("plain.json").write_text(json.dumps(PLAIN_POLICY))
    usual = {"model": "vllm:m", "base_url": url, "policy": "plain.json"}
    tables = {
        "m": usual | {"deadline": "30s", "api_key_env": "UPSTREAM_KEY", "fallback": False},
        "sure": usual | {"policy": "probes.json", "slots": 4},
        "timed": usual | {"policy": "policy.json"},
        "narrow": usual | {"max_in_flight": 1, "control": "budget", "budget_field": "limit"},
        # A hang changes what a governor admits, so each API's has a governor of its own.
        **{f"hung-{api}": usual for api in ROUTES},
    }
    Path("serve.toml").write_text(toml(tables))
    environment = {
        "THINKCLOCK_CONFIG": "serve.toml",
        "THINKCLOCK_API_KEY": PROXY_KEY,
        "THINKCLOCK_LOG": "requests.jsonl",
        "THINKCLOCK_LOG_BODIES": "1",
        "THINKCLOCK_MAX_BODY_MIB": "0.01",
        "UPSTREAM_KEY": "key-of-the-upstream",
    }
    with running_proxy(environment=environment) as client:
        client.headers["Authorization"] = f"Bearer {PROXY_KEY}"
        yield from request_terms(client)
        replies = {"sure": client.post(ROUTES["chat"], json=body_for("chat", model="sure"))}
        replies["health(config)"] = client.get("/health")
        for api in ROUTES:
            replies |= errors(client, api)
        replies |= overloads(client, script)
        replies["metrics(config)"] = client.get("/metrics")
    for name, reply in replies.items():
        yield from described(name, reply)
    yield from metrics(replies["metrics(config)"])
    yield from (f"config key {key}" for table in tables.values() for key in table)
    yield from precision_key(usual)
    yield from logged(Path("requests.jsonl"))


def precision_key(table):
    """Only an embedded model takes this key, so it is known by the refusal of a wrong type."""
    Path("precision.toml").write_text(toml({"m": table | {"precision": 8, "policy": "absent"}}))
    try:
        thinkclock.serve(config="precision.toml", port=0)
    except thinkclock.InputError as error:
        if "int8" in str(error):
            yield "config key precision"


def request_terms(client):
    """Sends each header and `thinkclock` key that a request may have. The log shows its effect."""
    terms = {"deadline": "41s", "scenario": "voice", "calls_left": 2}
    headers = {
        "X-Deadline": "41s",
        "X-Scenario": "voice",
        "X-Calls-Left": "2",
        "X-Request-Id": "by-headers",
        "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
    }
    chat = ROUTES["chat"]
    client.post(chat, json=body_for("chat"), headers=headers)
    bodies = {"by-body": {"thinkclock": terms}, "by-wrapper": {"extra_body": {"thinkclock": terms}}}
    for name, fields in bodies.items():
        client.post(chat, json=body_for("chat") | fields, headers={"X-Request-Id": name})
    other_key = {"Authorization": "", "X-Api-Key": PROXY_KEY}
    yield from described("x-api-key", client.get("/v1/models", headers=other_key))


def errors(client, api):
    """An API's reply to each kind of failure."""

    def post(prompt="need 1 say 1", model="m", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.post(ROUTES[api], json=body_for(api, prompt, model), headers=headers)

    return {
        f"{api}(bad body)": client.post(ROUTES[api], json={"model": "m"}),
        f"{api}(bad deadline)": post(x_deadline="soon"),
        f"{api}(wrong key)": post(authorization="Bearer wrong"),
        f"{api}(unknown model)": post(model="absent"),
        f"{api}(too large)": post("long " * 3000),
        f"{api}(too soon)": post(model="timed", x_deadline="0.01ms"),
        f"{api}(too long)": post("overflow"),
        f"{api}(upstream failure)": post("fail"),
        f"{api}(missed)": post("hang", f"hung-{api}", x_deadline="0.2s"),
    }


def overloads(client, script):
    """Each API's reply while one request runs and one waits, where no more may."""

    def present():
        health = client.get("/health").json()["models"]["narrow"]
        return health["running"] + health["waiting"]

    with hanging(client, script, "narrow"):
        with unanswered(client, body_for("chat", model="narrow")):
            eventually(lambda: present() == 2)
            replies = {
                f"{api}(full)": client.post(route, json=body_for(api, model="narrow"))
                for api, route in ROUTES.items()
            }
        eventually(lambda: present() == 1)
    eventually(lambda: present() == 0)
    return replies


def described(name, reply):
    """A reply's status, headers, keys and error code; for a stream, its events with their keys."""
    yield f"route {reply.request.method} {reply.url.path} gives {reply.status_code} ({name})"
    yield from (f"header {name} {header}" for header in reply.headers if header[:2] == "x-")
    if reply.headers["content-type"].startswith("application/json"):
        yield from keys(name, reply.json())
        error = reply.json().get("error") or {}
        yield from (f"error {name} {key} {error[key]}" for key in ("type", "code") if key in error)
    for event in events(reply):
        kind = event.get("type") or event["object"]
        yield f"event {name} {kind}"
        # The API that it belongs to is enough of a label, and keeps the list short.
        yield from keys(f"{name.partition('(')[0]}:{kind}", event)


def events(reply):
    return map(json.loads, re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE))


def metrics(reply):
    for metric in re.findall(r"^# TYPE (.*)", reply.text, re.MULTILINE):
        yield f"metric {metric}"
    for metric, labels in re.findall(r"^(\w+)\{(.*)\}", reply.text, re.MULTILINE):
        yield from (f"label {metric} {label}" for label in re.findall(r'(\w+)="[^"]*"', labels))


def logged(path):
    """The request log's keys and fixed words, and what it made of each request's terms."""
    for line in map(json.loads, path.read_text().splitlines()):
        yield from keys("log", line)
        for key in ("format", "api", "outcome", "error"):
            if line[key] is not None:
                yield f"log {key} {line[key]}"
        if line["id"].startswith("by-"):
            for key in ("deadline_s", "scenario", "calls_left", "trace_id"):
                if line[key] is not None:
                    yield f"log {key} {line[key]} when given {line['id']}"


if __name__ == "__main__":
    print("\n".join(surface()))
