import os
import subprocess
import sys

import pytest

import thinkclock
from thinkclock.planning.study import uniforms


@pytest.fixture(scope="module")
def study():
    return thinkclock.reproduce().to_dict()


def bests(records, table=None):
    chosen = [each for each in records if each.get("table") == table]
    return [(each["budget"], round(100 * each["pass_k"], 2)) for each in chosen]


def rows(study, latency_s, key):
    chosen = [r for r in study["rows"] if r["table"] == "latency" and r["latency_s"] == latency_s]
    return {row["budget"]: round(100 * row[key], 2) for row in chosen}


def test_first_deadlines():
    assert 2 + 10 * uniforms("deadline")[:3] == pytest.approx([9.88285, 4.60825, 6.27638], abs=1e-5)


def test_latency_table(study):
    assert bests(study["best"], "latency") == [(256, 15.23), (192, 6.4), (128, 1.92), (64, 0.47)]
    peaks = {0.01: 256, 0.02: 192, 0.04: 128, 0.08: 64}
    pass_1 = [rows(study, latency, "pass_1")[budget] for latency, budget in peaks.items()]
    assert pass_1 == [53.4, 40.0, 26.8, 16.75]


def test_clocks_table(study):
    assert bests(study["best"], "clocks") == [(192, 6.4), (512, 31.39), (2048, 76.43)]
    assert "11.9 times" in repr(thinkclock.reproduce())


def test_overshoot(study):
    expected = {128: 5.22, 192: 6.4, 256: 5.61, 384: 2.19, 512: 0.18, 768: 0}
    assert expected.items() <= rows(study, 0.02, "pass_k").items()


def test_deadlines_table(study):
    budgets, scores = zip(*bests(study["best"], "deadlines"), strict=True)
    assert budgets == (64, 128, 192, 384, 256, 192, 192)
    assert scores == (0.95, 3.9, 6.4, 20.43, 18.66, 12.5, 5.16)


def test_examples(study):
    average, loss = study["averaging"], study["relative_loss"]
    assert [round(average[key], 4) for key in ("mean_of_cubes", "cube_of_mean")] == [0.1966, 0.1189]
    shares = average["too_low_by"], loss["points"], loss["relative"], loss["chain_left"]
    assert [round(100 * share, 1) for share in shares] == [39.5, 8, 18.2, 13.4]


def test_what_holds(study):
    held = [claim["verdict"] == "Holds" for claim in study["holds"]]
    assert held == [True, False, True, False, False, False]
    assert bests(study["kept_deadlines"]) == [(512, 25.77), (256, 12.5), (192, 5.24), (96, 1.55)]


def test_variations_agree_with_closed_forms(study):
    cases = {each["case"]: each for each in study["variations"]}
    assert cases["the study's model"]["wall_budget"] == 198
    assert cases["exponential deadlines"]["wall_budget"] == 180
    assert cases["plateau at 40%"]["reversal"] == 0


def test_output_is_the_same_under_any_hash_seed(tmp_path):
    def run(seed):
        command = [sys.executable, "-m", "thinkclock", "reproduce", "--out", tmp_path / seed]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
        return printed, {path.name: path.read_bytes() for path in (tmp_path / seed).iterdir()}

    printed, files = run("1")
    assert files["latency.png"].startswith(b"\x89PNG")
    assert (printed, files) == run("2")
