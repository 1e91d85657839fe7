"""Replays stop rules on a table of probes, charging tokens as the governor would spend them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from thinkclock.core.policy import FittedRule
from thinkclock.core.prices import Price
from thinkclock.core.probes import (
    LEAST_SPACING,
    PROBE_TOKENS,
    Probe,
    StopRule,
    next_probe_from,
    says_stop,
)
from thinkclock.core.reply import Floats
from thinkclock.core.trials import TASK, TRACE
from thinkclock.planning.estimators import first_best

Integers: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

_CAP_RATIO = 1.1
"""Each cap that is tried is this many times the one before."""
_COMMON_SHARE = 0.5
"""A token position is on the measurement grid if this share of traces reaching it have a row."""

THRESHOLDS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999)


class Outcomes(NamedTuple):
    """What a stop rule gives, as matrices of traces by caps.

    Attributes:
        correct: 1 where the answer is right, and 0 elsewhere.
        tokens: All that is written: thinking, probes and answer.
        calls: How many calls are made, each of which reads the prompt.
        reread_tokens: The thinking that those calls read again.
    """

    correct: Floats
    tokens: Floats
    calls: Floats
    reread_tokens: Floats


class _Rows:
    """Rows of a probe table, indexed for binary search by thinking tokens within each trace."""

    def __init__(self, frame: pl.DataFrame, traces: int, span: int) -> None:
        self.trace: Integers = frame["trace"].to_numpy()
        self.tokens: Integers = frame["thinking_tokens"].to_numpy()
        self.correct = frame["correct"].to_numpy()
        self.answer_tokens = frame["answer_tokens"].to_numpy()
        # One sorted key lays all the traces end to end, each `span` long.
        self._keys = self.trace * span + self.tokens
        self._origins = np.arange(traces)[:, None] * span
        self.starts: Integers = self._keys.searchsorted(self._origins)

    def ends(self, tokens: Integers) -> Integers:
        """For each trace, the index after its last row within `tokens`; its start, if none is."""
        return self._keys.searchsorted(self._origins + tokens, side="right")

    def sums(self, values: Integers, ends: Integers) -> Integers:
        """The sum of some values over each trace's rows, up to those indices."""
        running = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(running[ends] - running[self.starts])


class ProbedTraces:
    """The traces of a probe table, arranged so that any stop rule can be replayed on them.

    The replay assumes brief answers. Where a row holds the model's own long reply, its verdict is
    used as the brief answer's, and it is charged the median length of a brief answer.

    Args:
        frame: The table, sorted as `Probes` has it.

    Attributes:
        task_of: For each trace, the number of its task.
        prompt_tokens: For each trace, the length of its request; NaN if that is not known.
        caps: The caps that are worth trying, in rising order.
        brief_tokens: The usual length of a brief answer.
        has_own_replies: Whether any row holds a reply that is longer than a brief one.
        has_cuts: Whether a cap's answer comes from rows that were cut there, and not from probes.
    """

    def __init__(self, frame: pl.DataFrame) -> None:
        frame = frame.with_columns(
            trace=pl.struct(TRACE).rle_id().cast(pl.Int64),
            task_number=pl.struct(TASK).rle_id().cast(pl.Int64),
        )
        traces = frame.group_by("trace", maintain_order=True).agg(
            pl.col("task_number").first(), pl.col("thinking_tokens", "prompt_tokens").max()
        )
        self.task_of: Integers = traces["task_number"].to_numpy()
        self.prompt_tokens: Floats = traces["prompt_tokens"].cast(pl.Float64).to_numpy()
        self._lengths: Integers = traces["thinking_tokens"].to_numpy()[:, None]
        span = int(self._lengths.max()) + 1

        forced_tokens = frame.filter(~pl.col("finished"))["answer_tokens"].to_numpy()
        self.brief_tokens = int(np.median(forced_tokens)) if len(forced_tokens) else PROBE_TOKENS
        is_own_reply = pl.col("finished") & (pl.col("answer_tokens") > PROBE_TOKENS)
        self.has_own_replies = not frame.filter(is_own_reply).is_empty()
        frame = frame.with_columns(
            answer_tokens=pl.when(is_own_reply).then(self.brief_tokens).otherwise("answer_tokens")
        )

        is_last = pl.col("trace").is_last_distinct()
        probes = _as_served(frame.filter(pl.col("confidence").is_not_null(), ~is_last))
        self._probes = _Rows(probes, traces.height, span)
        self._probe_answers = probes["answer"].fill_null("")
        self._confidence = (probes["confidence"] * probes["answer"].is_not_null()).to_numpy()

        # A cut is an answer forced at a cap, which may be prompted or sampled differently from a
        # probe. Given enough cuts, score caps on those alone, so that this difference cannot pass
        # for a gain of the stop rule.
        cuts = frame.filter(pl.col("confidence").is_null() | is_last)
        self.has_cuts = cuts.height - traces.height >= max(1, probes.height)
        self._answers = _Rows(cuts if self.has_cuts else frame, traces.height, span)
        self.caps = _caps(self._answers.tokens, self._lengths.ravel())
        self._at_caps = self._stopped_at_caps()

    @property
    def probe_count(self) -> int:
        """How many probes a governor would make if it never stopped early."""
        return len(self._confidence)

    def outcomes(self, threshold: float | None) -> Outcomes:
        """The outcomes under each cap, stopping at the first probe above `threshold`, if any."""
        if threshold is None:
            return self._at_caps
        return self._stopped_at_probes(self._first_sure(threshold))

    def outcomes_of(self, rule: StopRule) -> Outcomes:
        """The outcomes under each cap, stopping at the first probe at which `rule` says to."""
        first = np.full(len(self.task_of), self.probe_count)
        seen: defaultdict[int, list[Probe]] = defaultdict(list)
        rows = zip(
            self._probes.trace.tolist(),
            self._probes.tokens.tolist(),
            self._probe_answers,
            self._confidence.tolist(),
            strict=True,
        )
        for index, (trace, tokens, answer, confidence) in enumerate(rows):
            if first[trace] < index:
                continue  # it has stopped
            seen[trace].append(Probe(tokens, answer, confidence))
            if says_stop(rule, tuple(seen[trace])):
                first[trace] = index
        return self._stopped_at_probes(first)

    def _stopped_at_probes(self, first: Integers) -> Outcomes:
        """The outcomes under each cap, given the index of the probe that stops each trace."""
        capped = self._at_caps
        probes = self._probes
        sure = first[:, None]
        # A trace with no sure probe reads the appended sentinel, which no cap reaches.
        sure_at = np.append(probes.tokens, np.iinfo(np.int64).max)[sure]
        stops = sure_at <= self.caps
        thinking = np.minimum(np.minimum(sure_at, self._lengths), self.caps)
        made = probes.ends(thinking)

        # The probe that stops a trace is its answer. Thinking goes on in parallel while that probe
        # is decoded, so charge its length again as extra thinking.
        when_sure = thinking + np.append(probes.answer_tokens, 0)[sure]
        return Outcomes(
            correct=np.where(stops, np.append(probes.correct, False)[sure], capped.correct),
            tokens=np.where(stops, when_sure, capped.tokens)
            + probes.sums(probes.answer_tokens, made),
            calls=np.where(stops, 1, capped.calls) + (made - probes.starts).astype(np.float64),
            reread_tokens=np.where(stops, 0, capped.reread_tokens)
            + probes.sums(probes.tokens, made),
        )

    def _stopped_at_caps(self) -> Outcomes:
        """The outcomes under each cap alone, with no probes.

        A cap's answer is that of the last row within it. With no such row, it counts as wrong.
        """
        answers = self._answers
        thinking = np.minimum(self._lengths, self.caps)
        ends = answers.ends(thinking)
        has_row = ends > answers.starts
        answer_tokens = np.where(has_row, answers.answer_tokens[ends - 1], self.brief_tokens)
        return Outcomes(
            correct=(has_row & answers.correct[ends - 1]).astype(np.float64),
            tokens=(thinking + answer_tokens).astype(np.float64),
            calls=np.where(thinking > 0, 2.0, 1.0),
            reread_tokens=thinking.astype(np.float64),
        )

    def _first_sure(self, threshold: float) -> Integers:
        """For each trace, the index of its first probe above a threshold; past the end, if none."""
        first = np.full(len(self.task_of), self.probe_count)
        above = np.flatnonzero(self._confidence > threshold)
        np.minimum.at(first, self._probes.trace[above], above)
        return first


def _as_served(probes: pl.DataFrame) -> pl.DataFrame:
    """The probes of a table that a governor would make, given how it spaces them."""
    is_made = []
    current_trace = -1
    due_tokens = 0
    for trace, tokens in probes.select("trace", "thinking_tokens").iter_rows():
        if trace != current_trace:
            current_trace = trace
            due_tokens = next_probe_from(0)
        is_made.append(tokens >= due_tokens)
        if tokens >= due_tokens:
            due_tokens = next_probe_from(tokens)
    return probes.filter(pl.Series(is_made, dtype=pl.Boolean))


def _caps(places: Integers, lengths: Integers) -> Integers:
    """The caps to try: a geometric series up to the longest trace.

    If the traces were measured on a common grid of token positions, the caps snap to that grid.

    Args:
        places: The thinking tokens of every row.
        lengths: The thinking tokens of every trace.
    """
    longest = int(lengths.max())
    distinct, rows = np.unique(places, return_counts=True)
    still_thinking = len(lengths) - np.sort(lengths).searchsorted(distinct)
    common = distinct[rows >= _COMMON_SHARE * still_thinking]

    # Far out, a place is common only because few traces get there.
    has_grid = ((common > 0) & (common < np.median(lengths))).any()

    caps = {longest}
    if 0 in common:
        caps.add(0)
    cap = float(np.min(common[common > 0], initial=LEAST_SPACING))
    while cap < longest * _CAP_RATIO:
        measured = common[common <= cap]
        if not has_grid:
            caps.add(min(round(cap), longest))
        elif len(measured):
            caps.add(int(measured[-1]))
        cap *= _CAP_RATIO
    return np.array(sorted(caps))


@dataclass(frozen=True)
class MeanLimit:
    """The most that a request may spend, on average.

    Attributes:
        tokens: The tokens that it writes.
        dollars: What all its calls cost.
    """

    tokens: float = math.inf
    dollars: float = math.inf

    def is_met_by(self, means: "Scores") -> Mask:
        """For each rule, whether its means are within the limit."""
        return np.asarray((means.tokens <= self.tokens) & (means.dollars <= self.dollars))


class Scores(NamedTuple):
    """Success, tokens and dollars. The last axis of each runs over the rules."""

    success: Floats
    tokens: Floats
    dollars: Floats

    def mean_of(self, tasks: Mask) -> "Scores":
        """Each rule's means over some of the tasks, from a matrix of tasks by rules."""
        weights = tasks / tasks.sum()
        return Scores(*(weights @ each for each in self))


class Rules:
    """The candidate stop rules: every pair of cap and threshold, with the plain caps first.

    Args:
        traces: The traces.
        price: What tokens cost. With None, they are free.

    Attributes:
        by_task: Each task's mean over its attempts, as tasks by rules.
        means: Each rule's mean over the tasks.
        plain: For each rule, whether it is a cap alone.
    """

    def __init__(self, traces: ProbedTraces, price: Price | None) -> None:
        thresholds = [None, *THRESHOLDS] if traces.probe_count else [None]
        self._pairs = [(int(cap), each) for each in thresholds for cap in traces.caps]
        self.plain = np.array([threshold is None for _, threshold in self._pairs])
        blocks = [task_scores(traces, traces.outcomes(each), price) for each in thresholds]
        self.by_task = Scores(*map(np.hstack, zip(*blocks, strict=True)))
        self.task_count = len(self.by_task.success)
        self.means = self.by_task.mean_of(np.ones(self.task_count, dtype=bool))

    def fitted(self, rule: int) -> FittedRule:
        """A rule, with its means over all the tasks."""
        cap, threshold = self._pairs[rule]
        success = round(float(self.means.success[rule]), 4)
        return FittedRule(cap, threshold, success, round(float(self.means.tokens[rule]), 1))

    def number_of(self, rule: FittedRule) -> int:
        """A rule's place among the candidates."""
        return self._pairs.index((rule.cap, rule.threshold))

    def frontier(self, last: int, among: Mask) -> tuple[FittedRule, ...]:
        """The rules that are the best at some price for a token, up to a given one.

        They are the upper convex hull of success against tokens.
        """
        success, tokens, _ = self.means
        # Whole tokens apart, so that they are still in order once they are rounded.
        cheaper = np.flatnonzero(among & (tokens < tokens[last] - 1) & (success < success[last]))
        hull = [last]
        while len(cheaper):
            top = hull[-1]
            slopes = (success[top] - success[cheaper]) / (tokens[top] - tokens[cheaper])
            hull.append(int(cheaper[slopes.argmin()]))
            cheaper = cheaper[tokens[cheaper] < tokens[hull[-1]] - 1]
        return tuple(self.fitted(rule) for rule in reversed(hull))


def task_scores(traces: ProbedTraces, outcomes: Outcomes, price: Price | None) -> Scores:
    """Each task's means over its traces, as tasks by caps. With no price, tokens are free."""
    dollars = np.zeros_like(outcomes.tokens)
    if price is not None:
        prompt_tokens = np.nan_to_num(traces.prompt_tokens)[:, None]
        read = outcomes.calls * prompt_tokens + outcomes.reread_tokens
        # Only the first call's prompt misses the prefix cache.
        dollars = price.dollars(read, read - prompt_tokens, outcomes.tokens)
    by_trace = (outcomes.correct, outcomes.tokens, dollars)
    return Scores(*(_means_by_task(each, traces.task_of) for each in by_trace))


def best_within(means: Scores, limit: MeanLimit, among: Mask) -> int | None:
    """The rule with the most success within a limit; of equals, that with the fewest tokens."""
    within = np.flatnonzero(among & limit.is_met_by(means))
    if not len(within):
        return None
    cheapest_first = within[means.tokens[within].argsort(kind="stable")]
    return int(cheapest_first[first_best(means.success[cheapest_first])])


def _means_by_task(by_trace: Floats, task_of: Integers) -> Floats:
    """The mean over each task's traces, which must be in adjacent rows."""
    _, starts, attempts = np.unique(task_of, return_index=True, return_counts=True)
    return np.asarray(np.add.reduceat(by_trace, starts) / attempts[:, None])
