"""A program that compares expressions with math-verify: a pair a line in, a verdict a line out.

It is run as a file and imports nothing of thinkclock's. `maths_process` says why it is apart.
"""

import json
import logging
import sys
from functools import lru_cache
from typing import Any

_OWN_LIMIT_S = 10
"""A fallback timeout, for when the parent process, which has a shorter one, has been killed."""
_TOLERANCE = 1e-4


def main() -> None:
    """Answer until the input closes."""
    from math_verify import LatexExtractionConfig, parse, verify

    @lru_cache(maxsize=4096)  # a gold is compared with many replies
    def parsed(latex: str) -> Any:
        # In a box, so that math-verify takes all of it and does no searching of its own.
        return parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=_OWN_LIMIT_S)

    logging.disable()
    print("ready", flush=True)
    for line in sys.stdin:
        gold, stated = json.loads(line)
        same = verify(parsed(gold), parsed(stated), timeout_seconds=_OWN_LIMIT_S)
        if same and "%" not in gold + stated:  # 25% may stand for 25 or for 0.25
            same = _agree_in_size(parsed(gold)[0], parsed(stated)[0])
        print(json.dumps(bool(same)), flush=True)


def _agree_in_size(gold: Any, stated: Any) -> bool:
    """Whether two expressions' values agree in their leading digits, wherever both have values.

    math-verify rounds to six decimals, so to it any two tiny numbers are equal.
    """
    try:
        first, second = _sizes_in(gold), _sizes_in(stated)
    except (TypeError, ValueError, AttributeError):
        return True  # there is no number to go by, so its own verdict stands
    if len(first) != len(second):
        return True
    pairs = zip(first, second, strict=True)
    return all(abs(one - other) <= _TOLERANCE * max(one, other) for one, other in pairs)


def _sizes_in(expression: Any) -> list[Any]:
    """The absolute value of an expression, or of each of its items, with its variables set."""
    import sympy

    if isinstance(expression, sympy.Equality) and expression.lhs.is_Symbol:
        return _sizes_in(expression.rhs)
    if isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        return sorted(size for item in expression for size in _sizes_in(item))
    if isinstance(expression, sympy.Interval):
        return [size for end in expression.args[:2] if end.is_finite for size in _sizes_in(end)]
    size = abs(expression.subs(dict.fromkeys(expression.free_symbols, 0.73)).evalf(30))
    if not size.is_Float and not size.is_zero:
        raise ValueError("it is infinite, or no number")
    return [size]


if __name__ == "__main__":
    main()
