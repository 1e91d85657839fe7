import re

import pytest

import thinkclock


def test_the_advice_reaches_the_requirement_and_a_little_less_does_not(cli, smollm2):
    def code(deadline, latency):
        return cli("plan --require 0.6 --deadline", deadline, "--latency", latency, smollm2).code

    failing = cli("plan --require 0.6 --deadline 2s --latency 30ms", smollm2)
    seconds, ms = re.search(
        r"within ([\d.]+) s, or .*\(([\d.]+) ms a token", failing.words
    ).groups()
    assert failing.code == 1
    assert code(f"{seconds}s", "30ms") == code("2s", f"{ms}ms") == 0
    assert code(f"{float(seconds) * 0.99}s", "30ms") == code("2s", f"{float(ms) * 1.01}ms") == 1


def test_it_says_when_nothing_would(cli, smollm2):
    outcome = cli("plan --require 0.9 --deadline 5s", smollm2)
    assert outcome.code == 1
    assert "No deadline or serving speed would reach it" in outcome.words


def test_a_curve_needs_the_deadline_that_its_formula_gives():
    flags = {"deadline": "1s", "latency": "10ms", "k": 1, "require": 0.75}
    [needed] = thinkclock.simulate("saturating:192", **flags).to_dict()["requirements"]
    assert needed["factor"] == pytest.approx(3 * 192 * 0.01, abs=0.011)
