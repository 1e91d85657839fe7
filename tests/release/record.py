"""Writes a release's sample files, and what it prints for them, into `tests/data`.

Put the inputs (tasks, trials and grader) in the release's folder, and its commands in
`releases.py`. Then, with that release installed, run

    python -B -m tests.release.record COMMIT
"""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

from tests.release.releases import (
    LOG_COMMANDS,
    MEASURE_LOG,
    POLICY_COMMANDS,
    PROBES_COMMAND,
    RUNS,
    folder_of,
    tasks_of,
)
from tests.release.servers import (
    ROUTES,
    TOOLS,
    body_for,
    hanging,
    probe_table,
    running_proxy,
    served_figures,
    set_up,
)
from tests.scripted import Script, eventually, serving
from thinkclock.cli.app import main


def record(commit):
    script = Script(token_s=0.002)
    runs = [run for run in RUNS if run.commit == commit]
    with chdir(folder_of(commit)), serving(script.app()) as script.url:
        Path("probes.csv").write_text(probe_table() + "\n")
        # A policy is fitted to a measurement, and an episode may follow that policy.
        for run in runs:
            if run.command.startswith("measure"):
                make(run, script)
        Path("policies").mkdir()
        for name, command in POLICY_COMMANDS.items():
            thinkclock(f"{command} --save policies/{name}.json")
        for run in runs:
            if run.command.startswith("play"):
                make(run, script)

        printed = {run.name: shown_and_planned(run.name) for run in runs}
        printed["probes"] = figures(PROBES_COMMAND)
        script.length = 100
        write_request_log(script)
        printed["log"] = {name: figures(command) for name, command in LOG_COMMANDS.items()}
        with serving(Script().app()) as url:  # one that neither hangs nor fails
            thinkclock(f"{MEASURE_LOG} --base-url {url}")
        printed["log"]["tasks"] = tasks_of("sampled")
        shutil.rmtree("sampled")
        policies = {name: Path(f"policies/{name}.json") for name in POLICY_COMMANDS}
        printed["served"] = served_figures(script, policies)
        Path("printed.json").write_text(json.dumps(printed) + "\n")


def thinkclock(command):
    """Runs a command, and gives its JSON."""
    with redirect_stdout(StringIO()) as printed, suppress(SystemExit):
        main([*shlex.split(command), "--json"])
    return json.loads(printed.getvalue())


def figures(command):
    """What a plan prints, without its sentences, which a later release may reword."""
    plan = thinkclock(command)
    return {key: value for key, value in plan.items() if key not in ("notes", "warnings")}


def make(run, script):
    """Makes a run, and takes the name of the machine out of it."""
    thinkclock(run.command_against(script))
    Path(run.name, "lock").unlink(missing_ok=True)
    log = Path(run.name, "log.jsonl")
    log.write_text(re.sub(r'"host":"[^"]*"', '"host":"example"', log.read_text()))


def shown_and_planned(run):
    return {
        "show": thinkclock(f"show {run} --limit 999")["rows"],
        "plan": figures(f"plan {run}"),
    }


def write_request_log(script):
    """Serves requests of every API, and with most outcomes, into `served.jsonl`."""
    set_up(script)
    flags = ["--model", "vllm:m", "--base-url", script.url, "--policy", "policies/scenarios.json"]
    with running_proxy(*flags, "--log", "served.jsonl", "--log-bodies") as client:

        def post(api, prompt, deadline, **fields):
            terms = {"thinkclock": {"deadline": deadline, "scenario": "chat"}}
            client.post(ROUTES[api], json=body_for(api, prompt) | terms | fields)

        def running():
            return client.get("/health").json()["running"]

        for number, api in enumerate(ROUTES):
            post(api, f"need 10 say {number}", "4s")
            post(api, f"need 20 say {number}", "6s", stream=True, tools=TOOLS[api])
        post("chat", "need 1 say 1", "soon")
        post("responses", "need 1 say 1", "0.01ms")
        post("messages", "fail", "8s")
        post("chat", "hang", "2s")
        with hanging(client, script):
            pass
        eventually(lambda: not running())


if __name__ == "__main__":
    os.environ["OPENAI_API_KEY"] = "unused"
    record(sys.argv[1])
