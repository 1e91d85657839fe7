"""Comparing models: their names, ties between them, and what a policy says it is for."""

import json

import pytest

HEADER = "task,attempt,budget,correct,seconds,prompt_tokens,output_tokens\n"


@pytest.fixture
def model(write):
    def model(name, seconds, tasks="ab"):
        rows = (f"{task},0,low,1,{seconds},10,10\n" for task in tasks)
        return write(HEADER + "".join(rows), f"{name}.csv")

    return model


@pytest.mark.parametrize(
    ("seconds", "prices", "chosen"),
    [
        (1, "--price a=1,1 --price b=9,9", "b"),
        (2, "--price a=9,9 --price b=1,1", "b"),
        (3, "", "a"),
    ],
)
def test_a_tie_goes_to_the_quicker_and_then_the_cheaper(cli, model, seconds, prices, chosen):
    outcome = cli(f"plan --deadline 5s --json {prices}", model("a", 2), model("b", seconds))
    assert outcome.json["best"][0]["model"] == chosen


def test_files_of_other_tasks_are_one_sweep_and_a_few_repeats_are_refused(cli, model):
    first = model("first", 1, "abc")
    [row] = cli("plan --json", first, model("second", 1, "def")).json["rows"]
    assert (row["model"], row["tasks"]) == (None, 6)
    assert "is a duplicate of" in cli("plan", first, model("third", 1, "cde")).err
    assert "is a duplicate of" in cli("plan", first, first).err


def test_files_without_attempts_are_pooled_with_a_warning(cli, write):
    files = [write("task,budget,correct\na,0,1\n", name) for name in ("x.csv", "y.csv")]
    document = cli("plan --json", *files).json
    assert document["k"] == 2
    assert "further attempts" in document["warnings"][0]


def test_a_price_for_a_model_that_is_not_there_lists_those_that_are(cli, model):
    outcome = cli("plan --price qwen=1,2", model("qwen3", 1), model("llama", 2))
    assert outcome.code == 2
    assert 'use one of llama, qwen3. Did you mean "qwen3"?' in outcome.words


def test_three_public_models_are_compared_as_typed(cli, public):
    files = sorted(public.glob("effort_nonobench_*.csv"))
    outcome = cli("plan --deadline 60s --price 0,1 --chart c.svg --report r.html", *files)
    # The source's own table has three options at 9 of 30, of which this takes 35 s on average.
    assert outcome.words.startswith("Use gpt-oss-120b at low: 30.0% are right and on time")
    assert max(map(len, outcome.out.splitlines())) <= 80
    with open("c.svg") as chart:
        assert "beaten on every count" in chart.read()


def test_a_policy_names_its_model_and_the_load_of_its_benchmark(cli, model, write):
    figures = {f"{kind}_{time}_ms": 10 for kind in ("mean", "median") for time in ("ttft", "tpot")}
    speed = write(json.dumps(figures | {"completed": 9, "request_rate": 4}), "speed.json")
    files = [model("a", 2), model("b", 1)]
    outcome = cli(
        "plan --deadline 5s --price a=2,2 --price b=1,1 --save p.json --speed", speed, *files
    )
    assert "Policy for b (load: 4/s)" in outcome.out
    policy = json.loads(speed.with_name("p.json").read_text())
    assert (policy["model"], policy["load"]) == ("b", "4/s")
