import numpy as np
import pytest
from scipy import stats

from thinkclock import InputError
from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Known, Observed, parse_deadline
from thinkclock.core.reply import Usage, UsageColumns
from thinkclock.core.time import ModelledWall, parse_clock, parse_duration


def test_each_clock_charges_its_own_way():
    usage = Usage(output_tokens=200, seconds=9.0)
    charges = [parse_clock(name).charge(usage) for name in ("paused", "wall", "token")]
    assert charges == [0, 9, 3.125]
    assert ModelledWall(0.02, 0.5).charge(usage) == 4.5


def test_equal_to_the_deadline_is_on_time_despite_rounding():
    charge = ModelledWall(0.02).charge_all(UsageColumns.of_tokens(np.array([35.0, 36.0])))
    assert charge[0] > 0.7
    assert Known(0.7).survival(charge).tolist() == [1, 0]
    assert Observed([0.7]).survival(charge).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("2s..12s", stats.uniform(2, 10)),
        ("exponential:5s", stats.expon(scale=5)),
        ("lognormal:5s,0.6", stats.lognorm(0.6, scale=5)),
    ],
)
def test_distributions_agree_with_scipy(text, oracle):
    deadline, seconds, shares = parse_deadline(text), np.linspace(0, 20, 41), np.array([0.1, 0.7])
    assert deadline.survival(seconds) == pytest.approx(oracle.sf(seconds))
    assert deadline.quantile(shares) == pytest.approx(oracle.ppf(shares))
    assert deadline.scaled(2).survival(2 * seconds) == pytest.approx(oracle.sf(seconds))


def test_durations_carry_a_unit():
    assert [parse_duration(text, "x") for text in ("20ms", "2.5 S", "1m")] == [0.02, 2.5, 60]
    for text in ("20", "-1s", "nans", "infs", "0s", "1e999s", ""):
        with pytest.raises(InputError):
            parse_duration(text, "x")


def test_budgets_sort_by_how_much_they_think():
    budgets = Budget.parse_list("unlimited,high,1024,low,64,none", "here")
    assert [budget.value for budget in budgets] == [*("none", 64, 1024, "low", "high", "unlimited")]


@pytest.mark.parametrize("text", ["-1", "1.5", "1,000", "1.000", "nan", "2k", ""])
def test_an_unclear_budget_is_refused(text):
    with pytest.raises(InputError, match="not a budget"):
        Budget.parse(text, "x")
