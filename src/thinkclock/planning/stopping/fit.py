"""From probes to a stop rule: its frontier, and its gain over fixed budgets on held-out tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from thinkclock.core.budgets import BOXED_PREFIX, LINE_PREFIX, MAX_BUDGET, Budget, Ending
from thinkclock.core.errors import InputError, counted, quoted
from thinkclock.core.policy import FittedRule, Policy, Step
from thinkclock.core.prices import Price
from thinkclock.core.probes import PROBE_TOKENS
from thinkclock.core.reply import Floats
from thinkclock.core.trials import TASK, Probes
from thinkclock.planning.estimators import interval, t_interval
from thinkclock.planning.policies import FOLDS
from thinkclock.planning.stopping.replay import Mask, Replay, Rules, Scores, Spending, best_within

_SHARES_SHOWN = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
"""The frontier is shown at these shares of the tokens that thinking to the end takes."""


@dataclass(frozen=True)
class HeldOut:
    """The best rule within a limit, on each task while that task's fold had no say in it.

    Attributes:
        success: Each task's share of right answers.
        tokens: Each task's mean tokens.
        dollars: Each task's mean cost.
        fixed_success: Each task's share under fixed budgets that spend as many tokens in all.
    """

    success: Floats
    tokens: Floats
    dollars: Floats
    fixed_success: Floats

    @property
    def gains(self) -> Floats:
        """What each task gains over the fixed budgets."""
        return self.success - self.fixed_success

    def record(self) -> dict[str, float]:
        """Its means and their 95% intervals, as JSON gives them."""
        low, high = interval(self.success)
        gain_low, gain_high = gain_interval(self.gains)
        return {
            "mean_tokens": float(self.tokens.mean()),
            "success": float(self.success.mean()),
            "low": low,
            "high": high,
            "fixed_success": float(self.fixed_success.mean()),
            "gain": float(self.gains.mean()),
            "gain_low": gain_low,
            "gain_high": gain_high,
        }


def gain_interval(gains: Floats) -> tuple[float, float]:
    """A 95% interval for the mean of the tasks' gains, within what a rate can gain or lose."""
    low, high = t_interval(gains) or (-1.0, 1.0)
    return max(low, -1.0), min(high, 1.0)


class CrossValidation:
    """Chooses rules without one fold of the tasks, and scores them on that fold.

    Args:
        rules: Every rule's scores, on two tasks or more.
        seed: Deals the tasks into folds.
    """

    def __init__(self, rules: Rules, seed: int) -> None:
        self._rules = rules
        fold_of = np.random.default_rng(seed).permutation(rules.task_count) % FOLDS
        self._folds = [fold_of == fold for fold in np.unique(fold_of)]
        self._means_without = [rules.by_task.mean_of(~fold) for fold in self._folds]

    def held_out(self, spending: Spending, among: Mask) -> HeldOut:
        """How the best of some rules within a limit does on new tasks."""
        rules = self._rules
        chosen = np.empty(rules.task_count, dtype=np.intp)
        for fold, means in zip(self._folds, self._means_without, strict=True):
            best = best_within(means, spending, among)
            chosen[fold] = means.tokens.argmin() if best is None else best
        tasks = np.arange(rules.task_count)
        scores = Scores(*(each[tasks, chosen] for each in rules.by_task))
        return HeldOut(*scores, self._fixed_success(float(scores.tokens.mean())))

    def _fixed_success(self, mean_tokens: float) -> Floats:
        """Each task's success under the best that fixed budgets do with so many tokens.

        That is the best cap within them, or a mix of the two caps on either side. It is chosen
        with all the tasks in view, which favours it.
        """
        rules = self._rules
        tokens = rules.means.tokens[rules.plain]
        by_task = rules.by_task.success[:, rules.plain]
        within = best_within(rules.means, Spending(tokens=mean_tokens), rules.plain) or 0
        above = int(tokens.searchsorted(mean_tokens, side="right"))
        if above in (0, len(tokens)):
            return by_task[:, within]
        share = (mean_tokens - tokens[above - 1]) / (tokens[above] - tokens[above - 1])
        mixed = (1 - share) * by_task[:, above - 1] + share * by_task[:, above]
        return max(mixed, by_task[:, within], key=lambda each: float(each.mean()))


@dataclass(frozen=True)
class Point:
    """The best rule within a limit, and what to expect of it.

    Attributes:
        rule: The rule, fitted to all the tasks.
        held_out: How rules that were fitted likewise did on other tasks.
    """

    rule: FittedRule
    held_out: HeldOut


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """All that probes say of when to stop.

    Attributes:
        probes: What it was fitted to.
        replay: Their traces.
        spending: The limit that was asked for.
        is_priced: Whether tokens have a price.
        points: The frontier with probes, at several numbers of tokens.
        fixed: Each cap alone.
        gain: The mean gain of those points over fixed budgets, and its 95% interval.
        chosen: The best rule within the limit; the cheapest, if none is within it.
        qualifies: Whether any is within it.
        frontier: The rules for a policy, cheapest first and up to the chosen one.
        notes: How the figures were reached.
        warnings: What to know before relying on them.
    """

    probes: Probes
    replay: Replay
    spending: Spending
    is_priced: bool
    points: tuple[Point, ...]
    fixed: tuple[FittedRule, ...]
    gain: tuple[float, float, float]
    chosen: Point
    qualifies: bool
    frontier: tuple[FittedRule, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def pays(self) -> bool:
        """Whether stopping when sure beats fixed budgets by more than chance."""
        _, low, _ = self.gain
        return low > 0

    def policy(self) -> Policy:
        """A policy with one step, which the frontier and the deadline cut short."""
        budget = Budget(self.chosen.rule.cap, ending=Ending.BRIEF)
        plain = Policy(
            steps=(Step(0.0, budget, 0.0, 0.0, answer_tokens=_long_answer_tokens(self.probes)),),
            model=self.probes.model,
            **{
                "control": "cut",
                "brief_prefix": _brief_prefix(self.probes),
                **self.probes.settings,
            },
        )
        return self.added_to(plain)

    def added_to(self, policy: Policy) -> Policy:
        """A policy with this frontier; or as it is, if stopping early does not pay."""
        if not self.pays:
            return policy
        # On an idle server the steps hold as they were planned, so the last cap is none lower.
        *cheaper, last = self.frontier
        largest = policy.budgets[-1].tokens
        last = replace(last, cap=max(last.cap, MAX_BUDGET if largest is None else largest))
        if not self.probes.settings and not policy.has_endings:
            policy = replace(policy, brief_prefix=_brief_prefix(self.probes))
        return replace(policy, frontier=(*cheaper, last))

    def wording_warnings(self, policy: Policy) -> Iterator[str]:
        """A warning if a policy's brief answers may not be worded as the table's probes were."""
        if policy.has_brief_prefix and not self.probes.settings:
            yield (
                "The table does not say how its probes were worded, so the policy starts answers "
                f'with {quoted(policy.brief_prefix)}. If they had other words, edit "brief_prefix".'
            )


def fit_stopping(probes: Probes, spending: Spending, price: Price | None, seed: int) -> Stopping:
    """Choose a cap and a threshold together. `seed` deals the tasks into folds."""
    if not probes.can_be_scored:
        raise InputError("A stop rule is scored on other tasks; give probes of two or more.")
    frame = probes.comparable
    replay = Replay(frame)
    rules = Rules(replay, price)
    validation = CrossValidation(rules, seed)
    every_rule = np.ones_like(rules.plain)

    point_by_rule: dict[int, Point] = {}
    for tokens in _tokens_to_show(rules):
        best = best_within(rules.means, Spending(tokens), every_rule)
        if best is not None and best not in point_by_rule:
            held_out = validation.held_out(Spending(tokens), every_rule)
            point_by_rule[best] = Point(rules.fitted(best), held_out)
    points = list(point_by_rule.values())
    gains = np.mean([point.held_out.gains for point in points], axis=0)
    low, high = gain_interval(gains)
    if not replay.probe_count:
        low = min(low, 0.0)

    among = every_rule if low > 0 else rules.plain
    best = best_within(rules.means, spending, among)
    # A cap with no probes is always the cheapest, in dollars as in tokens.
    chosen = 0 if best is None else best
    return Stopping(
        probes=probes,
        replay=replay,
        spending=spending,
        is_priced=price is not None,
        points=tuple(points),
        fixed=tuple(rules.fitted(rule) for rule in range(len(replay.caps))),
        gain=(float(gains.mean()), low, high),
        chosen=Point(rules.fitted(chosen), validation.held_out(spending, among)),
        qualifies=best is not None,
        frontier=rules.frontier(chosen, among),
        notes=(*_notes(probes, frame, replay, price), *probes.notes),
        warnings=(*probes.warnings, *_warnings(replay, price)),
    )


def _tokens_to_show(rules: Rules) -> list[float]:
    """Round numbers of tokens, from few to nearly all. The last has room for some rule."""
    fixed_tokens = rules.means.tokens[rules.plain]
    rounded = {float(f"{share * fixed_tokens[-1]:.2g}") for share in _SHARES_SHOWN}
    return sorted(each for each in rounded if each >= fixed_tokens[0]) or [fixed_tokens[-1]]


def _long_answer_tokens(probes: Probes) -> int:
    forced = probes.frame.filter(~pl.col("finished"))["answer_tokens"]
    return max(1, int(forced.quantile(0.95, "higher") or PROBE_TOKENS))


def _brief_prefix(probes: Probes) -> str:
    """A table does not say how its probes were worded. Numbers are commonly put in a box."""
    answers = probes.frame["answer"].drop_nulls()
    mostly_numbers = 2 * answers.str.contains(r"\d").sum() > len(answers)
    return BOXED_PREFIX if mostly_numbers else LINE_PREFIX


def _notes(
    probes: Probes, used: pl.DataFrame, replay: Replay, price: Price | None
) -> Iterator[str]:
    tasks = used.select(TASK).n_unique()
    yield (
        f"From {counted(len(replay.task_of), 'trace')} of {counted(tasks, 'task')}, replayed with "
        f"{counted(replay.probe_count, 'probe')} at the spacing that is served. Each rule is "
        f"scored on tasks that it was not fitted on, in {min(FOLDS, tasks)} folds."
    )
    left_out = probes.task_count - tasks
    if left_out:
        yield f"Left out, for want of any confidence: {counted(left_out, 'task')}."
    if replay.has_own_replies:
        yield (
            "Where a model ended by itself, its reply's verdict stands for that of a brief answer "
            f"of {replay.brief_tokens} tokens."
        )
    if not replay.has_cuts:
        yield "A cap between two rows is given the earlier one's answer."
    if price is not None:
        rate = "as cached input" if price.cached < price.input else "in full, with no cache"
        yield f"What a probe or a forced answer reads again is priced {rate}."


def _warnings(replay: Replay, price: Price | None) -> Iterator[str]:
    if price is not None and price.input > 0 and np.isnan(replay.prompt_tokens).any():
        yield (
            'Some traces have no "prompt_tokens", so costs leave out their prompts and are too '
            "low: every probe reads the prompt again."
        )
