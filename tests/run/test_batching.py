"""Times from a batch, against the same measurement made one call at a time. Time is virtual."""

import pytest

import thinkclock
from tests.scripted import spend_cpu


@pytest.fixture
def measured(virtual, write, tmp_path):
    """Twelve tasks, measured at some concurrency."""
    rows = "".join(f"need 10 say {task},{task}\n" for task in range(12))
    tasks = write("prompt,answer\n" + rows, "tasks.csv")

    def measured(concurrency, **flags):
        flags = {"budgets": [40], "control": "budget", "check": False} | flags
        out = tmp_path / str(concurrency)
        return thinkclock.measure("vllm:m", tasks=tasks, concurrency=concurrency, out=out, **flags)

    return measured


def summary(run, **flags):
    """The mean seconds and the late share of a run's one budget, and the notes."""
    planned = thinkclock.plan(run, deadline="2.5s", **flags).to_dict()
    [row] = planned["rows"]
    return row["mean_seconds"], row["late"], str(planned["notes"])


def slow_prompts(prompt):
    """One task starts at once, and eleven after 3 s."""
    return 0.1 if prompt.endswith("say 0") else 3


@pytest.mark.parametrize("attempts", [1, 3])
def test_tasks_that_are_slow_to_start_are_not_blamed_on_the_batch(virtual, measured, attempts):
    virtual.first_s, virtual.token_s = slow_prompts, 0.01
    seconds, late, notes = summary(measured(12, attempts=attempts))
    assert (seconds, late) == pytest.approx(summary(measured(1, attempts=attempts))[:2])
    assert late == pytest.approx(11 / 12)
    assert "as recorded" in notes


@pytest.mark.parametrize("control", ["budget", "cut"])
def test_a_batch_that_slows_its_trials_is_not_taken_for_latency(virtual, measured, control):
    virtual.first_s = lambda prompt: 0.1 if prompt.endswith("say 0") else 0.3
    virtual.token_s = lambda _: 0.02 * virtual.open
    true_s, _, _ = summary(measured(1, control=control))
    batch = measured(6, control=control)
    modelled_s, _, notes = summary(batch)
    assert summary(batch, as_recorded=True)[0] > 3 * true_s
    assert modelled_s == pytest.approx(true_s, rel=0.1)
    assert "modelled from the measured single-stream speed" in notes
    assert batch.table["seconds"].mean() > 3 * true_s


@pytest.mark.parametrize("waits_grow", [False, True])
def test_waits_that_a_batch_lengthened_are_warned_of(virtual, measured, waits_grow):
    virtual.token_s = 0.01
    virtual.first_s = lambda _: 0.2 * (virtual.open if waits_grow else 1)
    warnings = thinkclock.plan(measured(6, control="cut"), deadline="9s").warnings
    assert ("longer for first tokens" in str(warnings)) == waits_grow


def test_without_the_same_tasks_alone_there_is_no_evidence_and_no_correction(virtual, measured):
    virtual.token_s = lambda _: 0.02 * virtual.open
    batch = measured(6, attempts=1)
    seconds, _, notes = summary(batch)
    assert seconds == pytest.approx(batch.table["seconds"].mean())
    assert "may be slower than a single stream" in notes


def test_hidden_thinking_keeps_its_time(script, tasks, tmp_path):
    script.thinking_field, script.first_s, script.token_s = "hidden", 0.05, 0.003
    flags = {"base_url": script.url, "tasks": tasks, "budgets": ["high"], "concurrency": 6}
    run = thinkclock.measure("openai:m", out=tmp_path / "run", **flags)
    assert summary(run)[0] >= run.table["first_token_seconds"].mean()


def test_a_process_that_falls_behind_names_itself_and_not_the_batch(virtual, measured):
    def token_s(_):
        spend_cpu(0.03)  # each of twelve streams takes this from all the others
        return 0.05

    virtual.token_s = token_s
    assert not measured(1).notices
    run = measured(12)
    assert [notice["code"] for notice in run.notices] == ["measured_short_of_cpu"]
    notes = summary(run)[2]
    assert ("measuring process fell behind" in notes, "times slower" in notes) == (True, False)
