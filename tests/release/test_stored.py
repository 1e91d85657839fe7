"""What a release stored opens, whole, and can be carried on with.

Each `tests/data/release-COMMIT` was written by that release, against the scripted server.
`printed.json` there holds what the release gave for its files.
"""

import csv
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import thinkclock
from tests.release.releases import (
    LOG_COMMANDS,
    MEASURE_LOG,
    POLICY_COMMANDS,
    PROBES_COMMAND,
    RUNS,
    folder_of,
    printed_by,
    shown,
    tasks_of,
)
from tests.release.servers import TOOLS, served_figures

MEASURED = [run for run in RUNS if run.command.startswith("measure")]
PLAYED = [run for run in RUNS if run not in MEASURED]


def stored_run(commit, name):
    return next(run for run in RUNS if (run.commit, run.name) == (commit, name))


def named(*names):
    return [run for run in RUNS if run.name in names]


def for_each(runs):
    return pytest.mark.parametrize("run", runs, ids=str)


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Copies a release's files into the folder in which the test runs."""
    monkeypatch.chdir(tmp_path)
    # Loading a user's grader puts the folder on the path, which no later test should inherit.
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda commit: shutil.copytree(folder_of(commit), tmp_path, dirs_exist_ok=True)


@pytest.fixture
def again(cli, script, copy_of, run):
    """Runs the command that made `run`, on a copy of it. Later flags win."""
    copy_of(run.commit)
    return lambda flags="": cli("", *shlex.split(f"{run.command_against(script)} --json {flags}"))


def holds(today, released):
    """Whether today's JSON has all of the release's. It may have more keys."""
    if isinstance(released, dict):
        return all(key in today and holds(today[key], released[key]) for key in released)
    if isinstance(released, list):
        return len(today) == len(released) and all(map(holds, today, released))
    if isinstance(released, float):
        return today == pytest.approx(released)
    return today == released


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


def keeps_its_trials(run):
    """Whether the copy of a run still starts with all that the release showed of it."""
    released = run.printed["show"]
    return holds(shown(run.name)[: len(released)], released)


# Runs


@for_each(RUNS)
def test_show_and_plan_give_what_the_release_gave_and_write_nothing(run):
    before = contents(run.path)
    assert holds(shown(run.path), run.printed["show"])
    assert holds(thinkclock.plan(run.path).to_dict(), run.printed["plan"])
    assert contents(run.path) == before


@for_each(RUNS)
def test_a_finished_run_resumes_without_a_call(again, script, run):
    assert again().code == 0
    assert script.requests == []
    assert holds(shown(run.name), run.printed["show"])


@for_each(named("effort", "requests", "own") + PLAYED)
def test_a_run_gains_attempts(again, run):
    log = Path(run.name, "log.jsonl")
    before = log.read_bytes()
    assert again("--attempts 2").code == 0
    assert keeps_its_trials(run)
    assert log.read_bytes().startswith(before)
    assert len(shown(run.name)) == 2 * len(run.printed["show"])


@for_each(named("requests", "own"))
def test_new_attempts_are_asked_and_graded_as_the_old_ones_were(again, run):
    def by_task(attempt):
        trials = [trial for trial in shown(run.name) if trial["attempt"] == attempt]
        return {each["task"]: (each["answer"], each["outcome"]) for each in trials}

    again("--attempts 2")
    assert by_task(attempt=1) == by_task(attempt=0)


@for_each(named("effort"))
def test_a_run_gains_tasks(again, write, run):
    write(Path("tasks.csv").read_text() + "d,need 5 say 4,4,chat,5s\n", "tasks.csv")
    assert [row["trials"] for row in again().json["rows"]] == [4, 4]
    assert keeps_its_trials(run)


@for_each(PLAYED)
def test_episodes_are_extended(again, run):
    assert {row["trials"] for row in again("--episodes 2").json["rows"]} == {2}
    assert keeps_its_trials(run)


@for_each(named("effort"))
def test_a_run_is_graded_again_and_its_text_is_untouched(copy_of, run):
    def texts(trials):
        return [(trial["thinking"], trial["answer"]) for trial in trials]

    copy_of(run.commit)
    thinkclock.grade("effort", "operator:ne")
    before = run.printed["show"]
    assert [each["correct"] for each in shown("effort")] == [not each["correct"] for each in before]
    assert texts(shown("effort")) == texts(before)


@for_each([stored_run("37c08ce", "cut")])
def test_an_interrupted_run_goes_on_from_its_stored_trace(again, script):
    log = Path("cut/log.jsonl")
    check, trace, trial, *_ = log.read_text().splitlines(keepends=True)
    log.write_text(check + trace + trial[:40])
    rows = again().json["rows"]
    assert [(row["trials"], row["errors"]) for row in rows] == [(6, 0)] * 3
    thoughts = [each for each in script.requests if "continue_final_message" not in each]
    assert len(thoughts) == 5  # of six attempts


@for_each(named("cut"))
def test_a_run_is_extended_with_a_budget_cut_from_its_stored_traces(again, script, run):
    rows = again("--budgets 26 --no-check").json["rows"]
    assert {row["accuracy"] for row in rows if row["budget"] == 26} == {2 / 3}
    assert keeps_its_trials(run)
    added = shown("cut")[len(run.printed["show"]) :]
    assert len(added) == len(script.requests) == 6
    assert all("continue_final_message" in each for each in script.requests)
    first_26 = "".join(f"t{n} " for n in range(1, 27))
    assert {trial["thinking"] for trial in added} == {first_26}


@for_each([stored_run("37c08ce", "cut")])
def test_a_runs_errors_are_run_again(again, script):
    rows = again("--retry-errors").json["rows"]
    assert [row["errors"] for row in rows] == [0, 0, 0]
    assert len(script.requests) == 2


@for_each([stored_run("37c08ce", "effort")])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_around_the_migration_loses_nothing(again, script, run, moment):
    """The process dies just before, or just after, the rename that is the whole migration."""
    program = f"""
import os, pathlib, sys
from thinkclock.cli.app import main
rename = pathlib.Path.replace
def die(draft, target):
    if {moment == "after"}:
        rename(draft, target)
    os.kill(os.getpid(), 9)
pathlib.Path.replace = die
main(sys.argv[1:])
"""
    log = Path("effort/log.jsonl").read_bytes()
    words = shlex.split(f"{run.command_against(script)} --attempts 2")
    assert subprocess.run([sys.executable, "-c", program, *words]).returncode == -9
    version = json.loads(Path("effort/config.json").read_text())["version"]
    assert version == {"before": 1, "after": 2}[moment]
    assert holds(shown("effort"), run.printed["show"])

    assert [row["trials"] for row in again("--attempts 2").json["rows"]] == [6, 6]
    assert keeps_its_trials(run)
    assert Path("effort/log.jsonl").read_bytes().startswith(log)


def test_stored_probes_give_the_stop_rule_that_the_release_fitted(cli, copy_of):
    copy_of("4be39af")
    assert holds(cli(f"{PROBES_COMMAND} --json").json, printed_by("4be39af")["probes"])


# Runs of 37c08ce, whose reader of tasks ignored all but five columns

IGNORED_CELLS = [
    {"system": "Be brief."},
    {"system_prompt": "Be brief."},
    {"messages": [{"role": "user", "content": "Something else."}]},
    {"body": {"messages": [{"role": "user", "content": "Something else."}]}},
    {"tools": TOOLS["chat"]},
    {"tools": "a calculator"},
    {"tool_choice": "none"},
    {"response_format": {"type": "json_object"}},
    {"choices": ["1", "2"]},
    {"options": ["1", "2"]},
    {"grader": "Alice"},
]


def edit_tasks(run, old, new):
    file = Path(run.tasks)
    file.write_text(file.read_text().replace(old, new))


@for_each(named("columns", "columns-desk"))
def test_the_columns_that_a_run_was_made_without_are_named(again):
    [warning] = [each for each in again().json["warnings"] if "earlier release" in each]
    assert 'without "system", "grader", "choices".' in warning


@for_each(named("columns"))
@pytest.mark.parametrize("cells", IGNORED_CELLS, ids=lambda cells: next(iter(cells)))
def test_a_run_resumes_whichever_column_was_ignored(again, script, write, cells):
    with Path("columns.csv").open() as file:
        rows = list(csv.DictReader(file))
    tasks = [{name: row[name] for name in ("id", "prompt", "answer")} | cells for row in rows]
    write("\n".join(map(json.dumps, tasks)), "other.jsonl")
    assert f'without "{next(iter(cells))}"' in " ".join(
        again("--tasks other.jsonl").json["warnings"]
    )
    assert script.requests == []


@for_each(named("columns"))
def test_a_migrated_run_is_extended_without_those_columns(again, script, run):
    assert again("--attempts 2").code == 0
    assert json.loads(Path("columns/config.json").read_text())["version"] == 2
    with Path("columns.csv").open("a") as file:
        file.write("c,need 5 say 3,3,Be bold.,,\n")
    assert again("--attempts 2").json["rows"][0]["trials"] == 6
    assert keeps_its_trials(run)
    first_messages = {each["messages"][0]["content"] for each in script.requests}
    assert first_messages == {"need 10 say 1", "need 25 say 2", "need 5 say 3"}

    script.requests.clear()
    assert again("--attempts 2").code == 0
    assert script.requests == []


@for_each(named("columns", "columns-desk"))
def test_a_task_that_really_changed_is_refused_by_name(again, run):
    edit_tasks(run, "need 25", "need 26")
    refused = again()
    assert (refused.code, 'its task "b" has changed' in refused.words) == (2, True)


@for_each(named("columns"))
def test_a_column_that_is_asked_for_is_not_left_out(again):
    refused = again("--column system=system")
    assert (refused.code, "different task set" in refused.words) == (2, True)


@for_each(named("columns"))
def test_the_columns_may_still_be_left_out_by_hand(again):
    outcome = again("--column system= --column grader= --column choices=")
    assert (outcome.code, "earlier release" in outcome.words) == (0, False)


@for_each(named("columns"))
def test_a_run_with_no_results_starts_afresh_with_every_column(again):
    Path("columns/log.jsonl").write_text("")
    assert again().code == 0
    assert shown("columns")[0]["messages"][0] == {"role": "system", "content": "Be brief."}


@for_each([stored_run("4be39af", "effort")])
def test_a_later_run_whose_file_gained_a_system_column_is_refused(again, write):
    header, *rows = Path("tasks.csv").read_text().splitlines()
    write("\n".join([f"{header},system", *(f"{row},Be brief." for row in rows)]), "tasks.csv")
    refused = again()
    assert (refused.code, "different task set" in refused.words) == (2, True)


# Policies


@pytest.mark.parametrize(
    ("commit", "command", "policy"),
    [
        ("37c08ce", "plan cut --clock token:10", "policy.json"),
        *(("4be39af", words, f"policies/{name}.json") for name, words in POLICY_COMMANDS.items()),
    ],
)
def test_plan_saves_the_policy_that_the_release_saved(cli, copy_of, commit, command, policy):
    copy_of(commit)
    assert cli(f"{command} --save today.json").code == 0
    today, released = (json.loads(Path(name).read_text()) for name in ("today.json", policy))
    assert holds(today, released)


def test_policies_are_served_as_their_releases_served_them(script):
    policies = {path.stem: path for path in folder_of("4be39af").glob("policies/*.json")}
    policies["first"] = folder_of("37c08ce") / "policy.json"
    today = served_figures(script, policies)
    assert holds(today, printed_by("4be39af")["served"])
    assert holds(today["first"]["chat"], {"budget": 40, "answer": "So 7"})


# The request log


@pytest.mark.parametrize("use", LOG_COMMANDS)
def test_plan_reads_a_request_log_as_the_release_did(cli, copy_of, use):
    copy_of("4be39af")
    released = printed_by("4be39af")["log"][use]
    assert holds(cli(f"{LOG_COMMANDS[use]} --json").json, released)


def test_measure_takes_the_tasks_that_the_release_took_from_a_request_log(cli, copy_of, script):
    copy_of("4be39af")
    assert cli(f"{MEASURE_LOG} --base-url {script.url}").code == 0
    assert tasks_of("sampled") == printed_by("4be39af")["log"]["tasks"]
