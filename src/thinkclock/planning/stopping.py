"""From probes to a stop rule: its frontier, and its gain over fixed budgets on held-out tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from thinkclock.core.budgets import BOXED_PREFIX, LINE_PREFIX, MAX_BUDGET, Budget, Ending
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Note, Notice
from thinkclock.core.policy import FittedRule, Policy, Step
from thinkclock.core.prices import Price
from thinkclock.core.probes import PROBE_TOKENS, StopRule
from thinkclock.core.reply import Floats
from thinkclock.core.trials import TASK, UNKNOWN_ANSWER, Probes
from thinkclock.planning.estimators import gain_interval, interval
from thinkclock.planning.policies import FOLDS
from thinkclock.planning.replay import (
    Mask,
    MeanLimit,
    ProbedTraces,
    Rules,
    Scores,
    best_within,
    task_scores,
)

_SHARES_SHOWN = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
"""The frontier is shown at these shares of the tokens that thinking to the end takes."""


@dataclass(frozen=True)
class HeldOut:
    """A rule's scores on tasks that it was not fitted on.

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
        """For each task, the rule's success minus that of the fixed budgets."""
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


class _CrossValidation:
    """K-fold cross-validation over tasks: picks a rule on the other folds, scores it on one.

    Args:
        rules: Every rule's scores, on two tasks or more.
        seed: Seeds the split into folds.

    Attributes:
        rules: As given.
    """

    def __init__(self, rules: Rules, seed: int) -> None:
        self.rules = rules
        fold_of = np.random.default_rng(seed).permutation(rules.task_count) % FOLDS
        self._folds = [fold_of == fold for fold in np.unique(fold_of)]
        self._means_without = [rules.by_task.mean_of(~fold) for fold in self._folds]

    def point(self, rule: int, limit: MeanLimit, among: Mask) -> "Point":
        """One rule, which was chosen among some within a limit, with all its scores."""
        replayed = Scores(*(each[:, rule] for each in self.rules.by_task))
        return Point(self.rules.fitted(rule), replayed, self.held_out(limit, among))

    def held_out(self, limit: MeanLimit, among: Mask) -> HeldOut:
        """How the best of some rules within a limit does on new tasks."""
        rules = self.rules
        chosen = np.empty(rules.task_count, dtype=np.intp)
        for fold, means in zip(self._folds, self._means_without, strict=True):
            best = best_within(means, limit, among)
            chosen[fold] = means.tokens.argmin() if best is None else best
        tasks = np.arange(rules.task_count)
        scores = Scores(*(each[tasks, chosen] for each in rules.by_task))
        return HeldOut(*scores, self.fixed_success(float(scores.tokens.mean())))

    def fixed_success(self, mean_tokens: float) -> Floats:
        """The baseline: each task's success under the best fixed budget within `mean_tokens`.

        That is the best single cap, or a mix of the two caps on either side of `mean_tokens`. It is
        chosen in-sample, on all tasks, which favours the baseline.
        """
        rules = self.rules
        tokens = rules.means.tokens[rules.plain]
        by_task = rules.by_task.success[:, rules.plain]
        within = best_within(rules.means, MeanLimit(tokens=mean_tokens), rules.plain) or 0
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
        replayed: Each task's scores under that very rule.
        held_out: The cross-validated scores of fitting a rule within the same limit. Each fold
            may choose another rule, so these are not the rule's own.
    """

    rule: FittedRule
    replayed: Scores
    held_out: HeldOut


@dataclass(frozen=True)
class OwnRule:
    """A user's stop rule, replayed with no cap.

    Attributes:
        name: What the user calls it.
        scores: How it did.
        fitted: How the best cap and threshold within as many tokens did, on held-out tasks.
    """

    name: str
    scores: HeldOut
    fitted: HeldOut


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """A stop rule that was fitted to probes, with the evidence for it.

    Attributes:
        probes: What it was fitted to.
        traces: Their traces.
        validation: Every rule's scores, and the folds.
        allowed: For each of those rules, whether it may be chosen: it is within the limit, and
            makes no probes unless they pay.
        limit: The limit that was asked for.
        is_priced: Whether tokens have a price.
        points: The frontier with probes, at several numbers of tokens.
        fixed: Each cap alone.
        gain: The mean gain of those points over fixed budgets, and its 95% interval.
        chosen: The rule to recommend: the best within the limit, or the cheapest if none is.
        qualifies: Whether any rule is within the limit.
        frontier: The rules for a policy, cheapest first and up to the best within the limit.
        own_rules: The user's own stop rules, replayed for comparison.
        notes: How the figures were reached.
        warnings: What to know before relying on them.
    """

    probes: Probes
    traces: ProbedTraces
    validation: _CrossValidation
    allowed: Mask
    limit: MeanLimit
    is_priced: bool
    points: tuple[Point, ...]
    fixed: tuple[FittedRule, ...]
    gain: tuple[float, float, float]
    chosen: Point
    qualifies: bool
    frontier: tuple[FittedRule, ...]
    own_rules: tuple[OwnRule, ...]
    notes: tuple[Note, ...]
    warnings: tuple[Notice, ...]

    @property
    def pays(self) -> bool:
        """Whether stopping early beats fixed budgets: the gain's 95% interval is above 0."""
        _, low, _ = self.gain
        return low > 0

    def allows(self, rule: FittedRule) -> bool:
        """Whether a rule may be chosen."""
        return bool(self.allowed[self.validation.rules.number_of(rule)])

    def recommending(self, rule: FittedRule) -> "Stopping":
        """A copy whose choice is another rule, such as the one that carries the most requests."""
        rules = self.validation.rules
        number = rules.number_of(rule)
        limit = MeanLimit(tokens=float(rules.means.tokens[number]))
        chosen = self.validation.point(number, limit, self.allowed)
        # A frontier that holds the rule stays whole, for when the server is less busy.
        frontier = self.frontier if rule in self.frontier else rules.frontier(number, self.allowed)
        return replace(self, chosen=chosen, frontier=frontier)

    def record(self) -> dict[str, Any]:
        """The fitted rule and its evidence, as JSON."""
        gain, low, high = self.gain
        return {
            "pays": self.pays,
            "gain": gain,
            "gain_low": low,
            "gain_high": high,
            "chosen": self.point_record(self.chosen),
            "frontier": [self.point_record(point) for point in self.points],
            "fixed": [
                {"budget": rule.cap, "success": rule.success, "mean_tokens": rule.mean_tokens}
                for rule in self.fixed
            ],
            "own_rules": self.own_rule_records(),
        }

    def point_record(self, point: Point) -> dict[str, Any]:
        """A fitted rule, its own figures, and the scores to expect on new tasks, as JSON."""
        success, tokens, dollars = (float(each.mean()) for each in point.replayed)
        rule = {
            "budget": point.rule.cap,
            "threshold": point.rule.threshold,
            "qualifies": self.allows(point.rule),
            "replayed_success": success,
            "replayed_mean_tokens": tokens,
            "replayed_mean_cost": dollars if self.is_priced else None,
        }
        return rule | self._scores_record(point.held_out)

    def own_rule_records(self) -> list[dict[str, Any]]:
        """The user's rules and their scores, as JSON."""
        return [
            {
                "rule": own.name,
                **self._scores_record(own.scores),
                "fitted_success": float(own.fitted.success.mean()),
                "fitted_mean_tokens": float(own.fitted.tokens.mean()),
            }
            for own in self.own_rules
        ]

    def _scores_record(self, scores: HeldOut) -> dict[str, Any]:
        mean_cost = float(scores.dollars.mean()) if self.is_priced else None
        return {**scores.record(), "mean_cost": mean_cost}

    def policy(self) -> Policy:
        """A policy with one step, which the frontier and the deadline cut short."""
        # The chosen rule may be the one for a busy server. The step has to allow an idle one's.
        longest = self.frontier[-1] if self.pays else self.chosen.rule
        budget = Budget(longest.cap, ending=Ending.BRIEF)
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
        """A copy of `policy` with these stop rules; unchanged if their gain is not significant."""
        if not self.pays:
            return policy
        # On an idle server the steps hold as they were planned, so the last cap must not cut them.
        *cheaper, last = self.frontier
        largest = policy.budgets[-1].tokens
        last = replace(last, cap=max(last.cap, MAX_BUDGET if largest is None else largest))
        if not self.probes.settings and not policy.has_endings:
            policy = replace(policy, brief_prefix=_brief_prefix(self.probes))
        forms = self.probes.settings.get("probed_forms", policy.probed_forms)
        return replace(policy, frontier=(*cheaper, last), probed_forms=forms)

    def prefix_warnings(self, policy: Policy) -> Iterator[Notice]:
        """A warning if a policy's brief answers may not be worded as the table's probes were."""
        if policy.has_brief_prefix and not self.probes.settings:
            yield Notice("probe_prefix_guessed", prefix=policy.brief_prefix)


def fit_stopping(
    probes: Probes,
    limit: MeanLimit,
    price: Price | None,
    seed: int,
    own_rules: Mapping[str, StopRule],
) -> Stopping:
    """Choose a cap and a threshold together, and replay the user's own rules beside them.

    `seed` seeds the split of the tasks into folds.
    """
    if not probes.can_be_scored:
        raise InputError("A stop rule is scored on other tasks; give probes of two or more.")
    frame = probes.comparable
    traces = ProbedTraces(frame)
    rules = Rules(traces, price)
    validation = _CrossValidation(rules, seed)
    every_rule = np.ones_like(rules.plain)

    point_by_rule: dict[int, Point] = {}
    for tokens in _tokens_to_show(rules):
        best = best_within(rules.means, MeanLimit(tokens), every_rule)
        if best is not None and best not in point_by_rule:
            point_by_rule[best] = validation.point(best, MeanLimit(tokens), every_rule)
    points = list(point_by_rule.values())
    gains = np.mean([point.held_out.gains for point in points], axis=0)
    low, high = gain_interval(gains)
    if not traces.probe_count:
        low = min(low, 0.0)

    def replayed(name: str, rule: StopRule) -> OwnRule:
        by_cap = task_scores(traces, traces.outcomes_of(rule), price)
        # The last cap is the longest trace's length, and so cuts nothing.
        success, tokens, dollars = (each[:, -1] for each in by_cap)
        mean_tokens = float(tokens.mean())
        scores = HeldOut(success, tokens, dollars, validation.fixed_success(mean_tokens))
        return OwnRule(name, scores, validation.held_out(MeanLimit(mean_tokens), every_rule))

    warnings = [*probes.warnings, *_cost_warnings(traces, price)]
    if own_rules and (frame["answer"] == UNKNOWN_ANSWER).all(ignore_nulls=False):
        warnings.append(Notice("probes_without_answers"))

    among = every_rule if low > 0 else rules.plain
    best = best_within(rules.means, limit, among)
    # A cap with no probes is always the cheapest, in dollars as in tokens.
    chosen = 0 if best is None else best
    return Stopping(
        probes=probes,
        traces=traces,
        validation=validation,
        allowed=among & limit.is_met_by(rules.means),
        limit=limit,
        is_priced=price is not None,
        points=tuple(points),
        fixed=tuple(rules.fitted(rule) for rule in range(len(traces.caps))),
        gain=(float(gains.mean()), low, high),
        chosen=validation.point(chosen, limit, among),
        qualifies=best is not None,
        frontier=rules.frontier(chosen, among),
        own_rules=tuple(replayed(name, rule) for name, rule in own_rules.items()),
        notes=(*_notes(probes, frame, traces, price), *probes.notes),
        warnings=tuple(warnings),
    )


def _tokens_to_show(rules: Rules) -> list[float]:
    """The limits on mean tokens at which the frontier is shown.

    They are shares of the uncapped mean, to two digits. Those that no rule fits are dropped.
    """
    fixed_tokens = rules.means.tokens[rules.plain]
    rounded = {float(f"{share * fixed_tokens[-1]:.2g}") for share in _SHARES_SHOWN}
    return sorted(each for each in rounded if each >= fixed_tokens[0]) or [fixed_tokens[-1]]


def _long_answer_tokens(probes: Probes) -> int:
    """The p95 length of the forced answers, in tokens; PROBE_TOKENS if there are none."""
    forced = probes.frame.filter(~pl.col("finished"))["answer_tokens"]
    return max(1, int(forced.quantile(0.95, "higher") or PROBE_TOKENS))


def _brief_prefix(probes: Probes) -> str:
    """Guess the probes' answer prefix, which a table omits: boxed if most answers have digits."""
    answers = probes.frame["answer"].drop_nulls()
    mostly_numbers = 2 * answers.str.contains(r"\d").sum() > len(answers)
    return BOXED_PREFIX if mostly_numbers else LINE_PREFIX


def _notes(
    probes: Probes, used: pl.DataFrame, traces: ProbedTraces, price: Price | None
) -> Iterator[Notice]:
    """Notes on what was replayed, what was left out, and what the replay assumed."""
    tasks = used.select(TASK).n_unique()
    yield Notice(
        "replayed",
        traces=len(traces.task_of),
        tasks=tasks,
        probes=traces.probe_count,
        folds=min(FOLDS, tasks),
    )
    left_out = probes.task_count - tasks
    if left_out:
        yield Notice("unprobed_tasks", tasks=left_out)
    if traces.has_own_replies:
        yield Notice("own_replies_as_brief", tokens=traces.brief_tokens)
    if not traces.has_cuts:
        yield Notice("caps_between_rows")
    if price is not None:
        has_cache = price.cached < price.input
        yield Notice("rereading_cached") if has_cache else Notice("rereading_uncached")


def _cost_warnings(traces: ProbedTraces, price: Price | None) -> Iterator[Notice]:
    """Warn if input has a price but some prompt lengths are unknown, so costs are too low."""
    if price is not None and price.input > 0 and np.isnan(traces.prompt_tokens).any():
        yield Notice("probe_costs_omit_prompts")
