"""The statistics of self-tuning, against enumeration and against traffic whose truth is known."""

import random
from statistics import median

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from thinkclock.core.chat import Form
from thinkclock.formats.state import SegmentState
from thinkclock.govern.audit import Audit, WhatIf
from thinkclock.govern.tuner import THRESHOLDS, Tuner, upper_bound


def new_tuner(max_changed=0.05):
    return Tuner(SegmentState(scenario=None, form=Form.PROSE), max_changed, 0.05, "m")


def audit_of(changes):
    """An audit that every threshold stops, each looser one sooner."""
    what_ifs = [WhatIf(True, each, 300 + 50 * rank, 10) for rank, each in enumerate(changes)]
    return Audit(what_ifs=dict(zip(THRESHOLDS, what_ifs, strict=True)), tokens=1000, probes=2)


def serve(tuner, shares, requests, chance):
    """Yields the threshold at each request, on traffic of which each changes a known share."""
    for _ in range(requests):
        yield tuner.threshold
        if ticket := tuner.draw(chance):
            luck = chance.random()
            tuner.close(ticket, audit_of([luck < share for share in shares]))


@pytest.mark.parametrize("share", [0.02, 0.05, 0.2])
def test_the_chance_that_the_bound_is_ever_too_low_is_under_5_percent(share):
    """By enumeration of every path of 600 audits, with a look after each."""
    not_yet_wrong = np.array([1.0])
    for audits in range(1, 601):
        not_yet_wrong = np.convolve(not_yet_wrong, [1 - share, share])
        changed = 0
        while upper_bound(changed, audits) < share:
            not_yet_wrong[changed] = 0
            changed += 1
    assert 0.01 < 1 - not_yet_wrong.sum() < 0.05


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_the_bound_is_wider_than_that_of_a_single_look_and_rises_with_the_changes(audits, share):
    changed = int(share * (audits - 1))
    clopper_pearson = beta.ppf(0.95, changed + 1, audits - changed)
    assert clopper_pearson <= upper_bound(changed, audits) <= upper_bound(changed + 1, audits) <= 1


def test_over_200_runs_a_threshold_that_only_just_breaks_the_promise_is_seldom_used():
    shares = [0.0, 0.01, *[0.051] * 9]
    broken = 0
    for seed in range(200):
        used = set(serve(new_tuner(), shares, 400, random.Random(seed)))
        assert used != {None}
        broken += bool(used & set(THRESHOLDS[2:]))
    assert broken <= 10


def test_it_settles_on_the_loosest_threshold_that_is_clearly_safe_and_then_audits_little():
    shares = [0.0] * 4 + [0.01] + [0.2] * 6
    tuner = new_tuner()
    thresholds = list(serve(tuner, shares, 1000, random.Random(0)))
    assert set(thresholds[:80]) == {None}
    assert thresholds[-1] == 0.99
    audits = tuner.status().audits
    list(serve(tuner, shares, 4000, random.Random(1)))
    assert 150 < tuner.status().audits - audits < 260


def test_traffic_that_turns_bad_is_noticed_however_long_it_was_good():
    waits = []
    for seed in range(10):
        chance, tuner = random.Random(seed), new_tuner()
        list(serve(tuner, [0.005] * 11, 10_000, chance))
        assert tuner.threshold is not None
        waits.append(list(serve(tuner, [0.4] * 11, 1000, chance)).index(None))
    assert median(waits) < 200


def test_audits_that_end_first_do_not_count_before_those_that_began_first():
    tuner, chance = new_tuner(max_changed=0.2), random.Random(0)
    tickets = [tuner.draw(chance) for _ in range(32)]
    hard, easy = tickets[::4], [each for each in tickets if each not in tickets[::4]]
    for ticket in easy:
        tuner.close(ticket, audit_of([False] * 11))
    assert (tuner.threshold, tuner.status().audits) == (None, 0)
    for ticket in hard:
        tuner.close(ticket, audit_of([True] * 11))
    assert (tuner.threshold, tuner.status().audits, tuner.status().changed) == (None, 32, 0.25)


def test_audits_that_never_end_are_bounded_in_number():
    tuner, chance = new_tuner(), random.Random(0)
    assert sum(tuner.draw(chance) is not None for _ in range(5000)) == 32


def test_one_audit_that_never_ends_neither_blinds_it_nor_holds_the_others_up_for_ever():
    tuner, chance = new_tuner(), random.Random(0)
    tuner.draw(chance)
    assert list(serve(tuner, [0] * 11, 1100, chance))[-1] is not None
    assert tuner.status().changed > 0
    while tuner.draw(chance) is None:
        pass
    assert None in serve(tuner, [0.9] * 11, 300, chance)


def test_traffic_on_the_very_edge_of_the_promise_is_not_audited_for_ever():
    tuner = new_tuner()
    list(serve(tuner, [0.06] * 11, 600, random.Random(0)))
    assert (tuner.status().unprobed, tuner.status().learning) == ("no_gain", False)
