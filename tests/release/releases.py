"""The releases whose files are kept in `tests/data`, and the commands that made their runs."""

import json
from dataclasses import dataclass
from pathlib import Path

import thinkclock
from tests.release.servers import set_up

DATA = Path(__file__).parents[1] / "data"


@dataclass(frozen=True)
class StoredRun:
    """A run that a release wrote against the scripted server.

    Attributes:
        commit: The release.
        name: Its folder, within the release's.
        command: What made it, without the server, the tasks and the folder.
        tasks: Its file of tasks, if it has one.
        thinking_tokens: How long the scripted model thought when nothing stopped it.
    """

    commit: str
    name: str
    command: str
    tasks: str | None = "tasks.csv"
    thinking_tokens: int = 100

    def __str__(self):
        return f"{self.commit}-{self.name}"

    @property
    def path(self):
        return folder_of(self.commit) / self.name

    @property
    def printed(self):
        """What the release's `show` and `plan` gave for it."""
        return printed_by(self.commit)[self.name]

    def command_against(self, script):
        """Makes a scripted server behave as it did, and gives the whole command line for it."""
        set_up(script)
        script.length = self.thinking_tokens
        tasks = f"--tasks {self.tasks}" if self.tasks else ""
        return f"{self.command} {tasks} --base-url {script.url} --out {self.name}"


def folder_of(commit):
    return DATA / f"release-{commit}"


def printed_by(commit):
    return json.loads((folder_of(commit) / "printed.json").read_text())


def shown(run):
    return thinkclock.show(run, limit=999).to_dict()["rows"]


def tasks_of(run):
    """The scenario and messages of each task that a run has trials of, by its id."""
    return {trial["task"]: [trial["scenario"], trial["messages"]] for trial in shown(run)}


MEASURE = "measure --model vllm:m"
EFFORT = "measure --model openai:m --budgets low,medium --attempts 1"
ROUNDS = f"{MEASURE} --budgets 12,28 --attempts 1 --until-clear --clock token:10"
DESK = "play desk --model vllm:m --option tickets=2 --episodes 1 --clock token:10,wall"

RUNS = [
    StoredRun(
        "37c08ce",
        "cut",
        f"{MEASURE} --budgets 0,12,40 --attempts 2 --answer-prefix 'So '",
        thinking_tokens=30,
    ),
    StoredRun("37c08ce", "effort", EFFORT),
    StoredRun("37c08ce", "rounds", ROUNDS),
    StoredRun("37c08ce", "desk", f"{DESK} --policy policy.json"),
    # Their file has columns that this release ignored, and later ones read.
    StoredRun("37c08ce", "columns", f"{MEASURE} --budgets 12 --attempts 1", "columns.csv"),
    StoredRun("37c08ce", "columns-desk", f"{DESK} --budgets 12", "columns.csv"),
    StoredRun(
        "4be39af",
        "cut",
        # The scripted server gives the check no logprobs, which would rule the probes out.
        f"{MEASURE} --budgets 12,66 --attempts 1 --endings brief,full --probes --no-check",
        thinking_tokens=70,
    ),
    StoredRun("4be39af", "effort", EFFORT),
    StoredRun("4be39af", "rounds", ROUNDS),
    StoredRun("4be39af", "requests", f"{MEASURE} --budgets 8 --attempts 1", "requests.jsonl"),
    StoredRun("4be39af", "own", f"{MEASURE} --budgets 28 --attempts 1 --grader marking:is_right"),
    StoredRun("4be39af", "desk", f"{DESK} --policy policies/endings.json"),
    StoredRun(
        "4be39af",
        "auction",
        "play auction --model vllm:m --budgets 4 --episodes 1 --clock token:2 --history 1",
        tasks=None,
    ),
]

POLICY_COMMANDS = {
    "plain": "plan effort --clock token:10 --deadline 5s",
    "endings": "plan cut --clock token:10 --deadline 1s..9s",
    "frontier": "plan probes.csv --mean-tokens 300",
    "scenarios": "plan trials.csv --clock token:10 --deadline 1s..9s",
}
"""What saved each of `policies/` in 4be39af."""

LOG_COMMANDS = {
    "deadline": "plan effort --clock token:10 --deadline served.jsonl",
    "speed": "plan effort --deadline 5s --speed served.jsonl",
}
"""The ways in which `plan` reads the request log of 4be39af."""
PROBES_COMMAND = "plan cut --mean-tokens 70"
"""Fits a stop rule to the probes that 4be39af stored."""
MEASURE_LOG = f"{MEASURE} --tasks served.jsonl --budgets 0,8 --attempts 2 --out sampled"
