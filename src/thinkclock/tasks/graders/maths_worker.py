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
        print(json.dumps(bool(same)), flush=True)


if __name__ == "__main__":
    main()
