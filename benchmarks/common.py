"""Timing and reporting that the benchmarks share."""

import time

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"


def timed(work, repeats=1):
    """The shortest of several runs, in seconds, and what the last one returned."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def figure(name, value, *, at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"  (target >= {at_least:.3g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        verdict = f"  (target <= {at_most:.3g}: {'met' if value <= at_most else 'MISSED'})"
    print(f"{name}: {value:.4g}{verdict}", flush=True)
