"""What each trial cost, in dollars. An unknown count gives an unknown cost, never 0."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from thinkclock.core.errors import InputError, counted
from thinkclock.core.notices import Notice
from thinkclock.core.prices import Price, Prices
from thinkclock.core.reply import Floats
from thinkclock.core.trials import BLOCK_ROWS, MISSING_COUNT, Trials
from thinkclock.planning.estimators import t_interval
from thinkclock.planning.sweep import Indices, Sweep

MOST_UNKNOWN_SHARE = 0.1
"""With more costs unknown, a budget gets no mean, since the missing ones are often the highest."""
_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


def priced(trials: Trials, prices: Prices) -> Trials:
    """The trials with a `cost` wherever a price gives one, and remarks on what it leaves out.

    A trial's own cost is what was billed, so it is kept.
    """
    if not prices:
        return _with_unknown_costs_noted(trials) if trials.has("cost") else trials
    frame = trials.frame
    _check_cached_within_prompt(frame)
    price_by_model = prices.of_models(frame["model"].unique().sort().to_list())
    blocks = [_costs(block, price_by_model) for block in frame.iter_slices(BLOCK_ROWS)]
    cost = pl.concat(blocks, rechunk=True)
    with_costs = replace(
        trials,
        frame=frame.with_columns(cost),
        notes=(*trials.notes, *_notes(trials, price_by_model)),
    )
    unpriced = [model for model, price in price_by_model.items() if price is None]
    return _with_unknown_costs_noted(with_costs, **_causes(with_costs.frame, unpriced))


def _costs(frame: pl.DataFrame, price_by_model: dict[str | None, Price | None]) -> pl.Series:
    """Each trial's own cost, or else the one at its model's price."""
    dollars = np.full(frame.height, np.nan)
    for model, price in price_by_model.items():
        if price is not None:
            is_of_model = frame["model"].eq_missing(model)
            dollars[is_of_model.to_numpy()] = _dollars(frame.lazy().filter(is_of_model), price)
    return frame["cost"].fill_null(pl.Series(dollars, nan_to_null=True))


def _dollars(trials: pl.LazyFrame, price: Price) -> Floats:
    """What each of some trials cost at a price; NaN where a count that matters is unknown."""
    prompt_tokens = pl.col("prompt_tokens")
    output_tokens = pl.when(MISSING_COUNT).then(None).otherwise("output_tokens")
    # Free tokens cost nothing, however many they were.
    if price.input == 0:
        prompt_tokens = prompt_tokens.fill_null(0)
    if price.output == 0:
        output_tokens = output_tokens.fill_null(0)
    counts = trials.select(
        prompt_tokens=prompt_tokens,
        cached_tokens=pl.col("cached_tokens").fill_null(0),
        output_tokens=output_tokens,
    ).collect()
    return price.dollars(*(counts[name].to_numpy() for name in _COUNTS))


def _check_cached_within_prompt(frame: pl.DataFrame) -> None:
    """Refuse trials with more cached tokens than prompt tokens.

    Some providers report the two separately, and such trials would be underpriced.
    """
    apart = int((frame["cached_tokens"] > frame["prompt_tokens"]).sum())
    if apart:
        raise InputError(
            f'"cached_tokens" is more than "prompt_tokens" in {counted(apart, "trial")}; make '
            '"prompt_tokens" all the tokens that were read, the cached ones included.'
        )


def _notes(trials: Trials, price_by_model: dict[str | None, Price | None]) -> Iterator[Notice]:
    """Notes on how the costs were computed."""
    own = trials.frame["cost"].count()
    if own:
        yield Notice("own_costs", trials=own)
    prices = [price for price in price_by_model.values() if price is not None]
    has_cache_price = any(price.cached < price.input for price in prices)
    if has_cache_price and trials.frame["cached_tokens"].has_nulls():
        yield Notice("priced_uncached")


def _causes(frame: pl.DataFrame, unpriced: list[str | None]) -> dict[str, object]:
    """Why some trials that ran have no cost at the stated prices, as the figures of a warning."""
    lacking = frame.filter(pl.col("cost").is_null(), pl.col("error").is_null())
    models = [model for model in unpriced if lacking["model"].eq_missing(model).any()]
    causes: dict[str, object] = {"unpriced": [model or "unnamed" for model in models]}
    for model in models:
        lacking = lacking.filter(pl.col("model").ne_missing(model))
    lacks_output = pl.col("output_tokens").is_null() | MISSING_COUNT.fill_null(False)
    if not lacking.filter(lacks_output).is_empty():
        causes["output_column"] = "output_tokens"
    if not lacking.filter(~lacks_output).is_empty():
        causes["prompt_column"] = "prompt_tokens"
    return causes


def _with_unknown_costs_noted(trials: Trials, **causes: object) -> Trials:
    """The trials with a warning, if some that ran have no cost."""
    ran = trials.frame.select("cost", "error").filter(pl.col("error").is_null())
    unknown = ran["cost"].null_count()
    if not unknown:
        return trials
    warning = Notice("unknown_costs", unknown=unknown, trials=ran.height, **causes)
    if trials.has("cost"):
        warning = warning.with_figures(most_unknown=MOST_UNKNOWN_SHARE)
    return replace(trials, warnings=(*trials.warnings, warning))


class MeanCost(NamedTuple):
    """The mean dollars of a request, with its 95% interval. What is not known is None."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


def mean_cost(sweep: Sweep, tasks: Indices, column: int) -> MeanCost:
    """The mean over some tasks of each one's mean cost under an arm."""
    trials = sweep.trials_in(tasks, column)
    ran = trials[~sweep.errored[trials]]
    if np.isnan(sweep.dollars[ran]).sum() > MOST_UNKNOWN_SHARE * len(ran):
        return MeanCost()
    costs = sweep.task_means(sweep.dollars[trials], tasks, column)
    known = costs[~np.isnan(costs)]
    if not len(known):
        return MeanCost()
    bounds = t_interval(known)
    if bounds is None:
        return MeanCost(float(known.mean()))
    low, high = bounds
    return MeanCost(float(known.mean()), max(0.0, low), high)
