"""Prices: what a provider charges for tokens. None is built in, since it would go stale."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.reply import Floats

Count = TypeVar("Count", float, Floats)
OnePrice: TypeAlias = str | Sequence[float]
PriceOption: TypeAlias = OnePrice | Sequence[str] | Mapping[str, OnePrice] | None

_TOKENS_PRICED = 1_000_000
_MOST_DOLLARS = 1_000_000
_NAME_SEPARATORS = ":/_"
"""A model may be named by what follows one of these, as `o3` names `openai:o3`."""


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens of each kind.

    Attributes:
        input: For tokens that are read.
        output: For tokens that are written, thinking included.
        cached: For tokens that are read from the server's cache.
    """

    input: float
    output: float
    cached: float

    @classmethod
    def parse(cls, text: str) -> "Price":
        """Read IN,OUT or IN,OUT,CACHED. With no third figure, a cache saves nothing.

        >>> Price.parse("$1.25, $10")
        Price(input=1.25, output=10.0, cached=1.25)
        """
        figures = [_parse_dollars(part) for part in text.split(",")]
        if len(figures) not in (2, 3) or any(math.isnan(figure) for figure in figures):
            raise InputError(
                f"`price`: {quoted(text)} is not a price; give dollars a million tokens, of 0 or "
                'more, for input and output, as in `price="1.25,10"`. A third figure is for '
                "cached input."
            )
        if len(figures) == 2:
            figures.append(figures[0])
        price = cls(*figures)
        if price.cached > price.input:
            raise InputError(
                f"`price`: in {quoted(text)}, cached input costs more than other input; give "
                'input, output and cached input in that order, as in `price="1.25,10,0.125"`.'
            )
        return price

    def dollars(self, prompt_tokens: Count, cached_tokens: Count, output_tokens: Count) -> Count:
        """The cost of a reply, or of each of many. The cached tokens are among the prompt's."""
        reading = (prompt_tokens - cached_tokens) * self.input + cached_tokens * self.cached
        writing = output_tokens * self.output
        return (reading + writing) / _TOKENS_PRICED


def cache_write_premium(tokens: float, long_lived: float) -> float:
    """What writing to Claude's cache costs beyond reading, in tokens of input.

    A write is billed at 1.25 times the input, or at twice if it is kept for an hour.

    >>> cache_write_premium(1000, 0), cache_write_premium(1000, 1000)
    (250.0, 1000.0)
    """
    return 0.25 * tokens + 0.75 * long_lived


@dataclass(frozen=True)
class Prices:
    """The prices that a user has stated.

    Attributes:
        default: That of any model without its own.
        by_model: Those of single models, by the name that the user gave.
    """

    default: Price | None = None
    by_model: Mapping[str, Price] = field(default_factory=dict)

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "Prices":
        """Read prices that are each written as IN,OUT or MODEL=IN,OUT."""
        by_name: dict[str, Price] = {}
        for text in texts:
            name, _, figures = text.rpartition("=")
            name = name.strip()
            if name in by_name:
                whose = quoted(name) if name else "all models"
                raise InputError(f"`price` is given twice for {whose}; keep one.")
            by_name[name] = Price.parse(figures)
        default = by_name.pop("", None)
        return cls(default, by_name)

    def __bool__(self) -> bool:
        return self.default is not None or bool(self.by_model)

    def of_models(self, models: Collection[str | None]) -> dict[str | None, Price | None]:
        """Each model's price, if it has one. Refuses a price for a model that is not there."""
        prices: dict[str | None, Price | None] = dict.fromkeys(models, self.default)
        known = [model for model in models if model is not None]
        for name, price in self.by_model.items():
            prices[_model_named(name, known)] = price
        return prices


def prices_of(option: PriceOption) -> Prices:
    """The prices that a `price` argument states. A mapping gives each model its own.

    >>> prices_of((1, 4)) == prices_of("1,4")
    True
    """
    if isinstance(option, Mapping):
        return Prices.parse(f"{model}={_price_text(one)}" for model, one in option.items())
    if option is None:
        return Prices()
    items = option if isinstance(option, list | tuple) else [option]
    if all(isinstance(item, str) for item in items):
        return Prices.parse(map(str, items))
    return Prices.parse([_price_text(option)])


def _price_text(price: object) -> str:
    """A price as the command line writes it. In Python, it may be a tuple of numbers."""
    return ",".join(map(str, price)) if isinstance(price, list | tuple) else str(price)


def format_dollars(dollars: float) -> str:
    """Dollars to the cent, or to three significant digits if that is finer.

    >>> format_dollars(1234.5), format_dollars(0.0000123456), format_dollars(0.005)
    ('$1,234.50', '$0.0000123', '$0.005')
    """
    if not 0 < dollars < 1:
        return f"${dollars:,.2f}"
    decimals = 2 - math.floor(math.log10(dollars))
    digits = f"{dollars:.{decimals}f}".rstrip("0")
    return f"${digits.ljust(len('0.00'), '0')}"


def _parse_dollars(text: str) -> float:
    """An amount of 0 or more, with or without a leading "$". NaN for any other text."""
    try:
        dollars = float(text.strip().removeprefix("$"))
    except ValueError:
        return math.nan
    if not 0 <= dollars <= _MOST_DOLLARS:
        return math.nan
    return dollars


def _model_named(name: str, models: list[str]) -> str:
    """The one model that has this name, or that ends in it."""
    if name in models:
        return name
    endings = tuple(separator + name for separator in _NAME_SEPARATORS)
    matching = [model for model in models if model.endswith(endings)]
    if len(matching) == 1:
        return matching[0]
    remedy = (
        'the trials name no model, so give them a column "model"; or, for one price, give only '
        'the figures, as in `price="1.25,10"`'
    )
    if models:
        remedy = f"use one of {listed(models)}"
    raise InputError(
        f"`price`: no single model is named {quoted(name)}; {remedy}." + suggestion(name, models)
    )
