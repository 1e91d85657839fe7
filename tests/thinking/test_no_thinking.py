"""A model that leaves its thinking empty is never measured or served without a word."""

import pytest

import thinkclock


@pytest.mark.parametrize("control", ["cut", "budget"])
def test_the_check_says_so_and_what_to_try(script, measure, control):
    script.length = 0
    warnings = measure(f"--control {control} --attempts 1 --json").json["warnings"]
    assert warnings[0].startswith("The model does not think here")
    assert "system text" in warnings[0]


def test_it_is_said_before_the_run(script, tasks, tmp_path, capsys):
    script.length = 0
    told_by_call = []
    script.fail = lambda _: told_by_call.append(capsys.readouterr().err)
    flags = {"base_url": script.url, "budgets": [20], "out": tmp_path / "run", "progress": True}
    thinkclock.measure("vllm:m", tasks=tasks, attempts=1, **flags)
    assert any("does not think here" in told for told in told_by_call[:-3])


def test_the_run_says_so_if_only_the_checks_task_was_thought_about(script, measure):
    def think_on_the_first_task(body):
        script.length = 100 if "need 10 " in body["messages"][0]["content"] else 0

    script.fail = think_on_the_first_task
    [warning] = measure("--attempts 1 --json").json["warnings"]
    assert warning.startswith("The model did not think in 3 of 4 attempts")


def test_hidden_thinking_is_not_taken_for_none(script, measure):
    script.length = 10
    script.thinking_field = "hidden"
    assert "does not think" not in measure("--attempts 1").words


@pytest.mark.parametrize(("length", "warnings"), [(0, 1), (10, 0)])
def test_a_governor_says_so_once(script, policy, caplog, length, warnings):
    script.length = length
    with thinkclock.Governor("vllm:m", policy({0: 20}), base_url=script.url) as governor:
        for _ in range(12):
            governor.ask("need 1 say 2", None)
    assert caplog.text.count("The model did not think in 6 of the last 6 requests") == warnings


def test_a_policy_from_the_embedded_engine_is_served_with_a_warning(script, policy, caplog):
    thinkclock.Governor("vllm:m", policy({0: 20}, model="local:m"), base_url=script.url).close()
    assert "measured on the embedded engine" in caplog.text
