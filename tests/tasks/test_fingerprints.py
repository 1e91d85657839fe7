"""A grader's fingerprint changes with whatever may change its verdicts, and with nothing else."""

import os
import subprocess
import sys
from collections import ChainMap, deque
from types import ModuleType

import pandas as pd
import polars as pl
import pytest

from thinkclock.tasks.graders.own import fingerprint_of

SOURCE = """
import functools, re, threading

WORDS = {"yes", "right", "true", "so"}
PATTERN = re.compile("a+")
LOCK = threading.Lock()

@functools.cache
def cleaned(text):
    return cleaned(text[1:]) if text[0] in {" ", ".", "-"} else text.lower()

class Base:
    limit = 10

    @staticmethod
    def is_short(text):
        return len(text) < Base.limit

class Checker(Base):
    __slots__ = ("slack",)

    def __init__(self, slack):
        self.slack = slack

    def __call__(self, answer):
        return self.is_short(answer[self.slack:])

def make(checker):
    def check(answer, expected, strict=False, *, mode):
        with LOCK:
            known = [cleaned(word) in WORDS for word in answer.split()]
        return checker(answer) and PATTERN.match(answer) and all(known) and helpers.passes(answer)
    return check

grader = functools.partial(make(Checker(slack=1)), mode="kind")
"""
HELPERS = "def passes(answer): return answer != 'no'"


def fingerprint(source=SOURCE, helpers=HELPERS):
    names = {"__name__": "users_module", "helpers": ModuleType("users_helpers")}
    exec(helpers, vars(names["helpers"]))
    exec(source, names)
    return fingerprint_of(names["grader"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("all(known)", "any(known)"),
        ('"so"', '"no"'),
        ("a+", "b+"),
        ("text.lower()", "text.upper()"),
        ("limit = 10", "limit = 11"),
        ("len(text) <", "len(text) <="),
        ("slack=1", "slack=2"),
        ("strict=False", "strict=True"),
        ('"kind"', '"harsh"'),
        ("!= 'no'", "== 'no'"),
    ],
)
def test_an_edit_to_anything_that_it_uses_changes_it(old, new):
    assert fingerprint(SOURCE.replace(old, new), HELPERS.replace(old, new)) != fingerprint()


@pytest.mark.parametrize(
    "holder",
    [deque, pd.Series, pl.Series, pd.DataFrame, pl.DataFrame, lambda golds: ChainMap({0: golds})],
)
def test_so_does_one_to_the_golds_that_it_holds(holder):
    def holding(*golds):
        held = holder(list(golds))
        return fingerprint_of(lambda answer, expected: answer in held)

    assert holding("a", "b") == holding("a", "b") != holding("a", "c")


def test_comments_and_unused_code_do_not():
    assert fingerprint(f"# A comment.\n\ndef unused(): pass\n{SOURCE}") == fingerprint()


def test_it_is_the_same_in_a_process_that_orders_its_sets_differently():
    code = "from tests.tasks.test_fingerprints import fingerprint; print(fingerprint())"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=os.path.join(os.path.dirname(__file__), "..", ".."),
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert printed.strip() == fingerprint()
