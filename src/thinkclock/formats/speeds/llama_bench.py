"""Serving speed from llama-bench, which times reading a prompt and generating in separate tests."""

from collections.abc import Sequence

from thinkclock.core.clocks import Speed, Spread
from thinkclock.formats.speeds.figures import Figures, spread_of, varying_settings

_SETTINGS = (
    *("model_filename", "n_threads", "n_gpu_layers", "n_batch", "n_ubatch", "type_k", "type_v"),
    *("flash_attn", "no_kv_offload", "no_op_offload", "no_host", "n_cpu_moe", "embeddings"),
    *("devices", "main_gpu", "split_mode", "tensor_split", "tensor_buft_overrides"),
    *("use_mmap", "use_direct_io", "load_mode", "lazy_mode", "fit_target", "fit_min_ctx"),
    *("cpu_mask", "cpu_strict", "poll"),
)
"""All that one run can vary. A prompt's test goes with the generation that shares every one."""
_NO_SAMPLING = "It does not time sampling, so a server is somewhat slower."


def speeds(tests: Sequence[Figures]) -> list[Speed]:
    """The speed of each test of generation alone.

    The time to read a prompt, at the same load, stands for the wait for the first token.
    """
    prompt_tests = {_load(test, tests): test for test in tests if not test["n_gen"]}
    generation_tests = [test for test in tests if test["n_gen"] and not test["n_prompt"]]
    found = []
    for test in generation_tests:
        load = _load(test, tests)
        if load in prompt_tests:
            tokens = prompt_tests[load]["n_prompt"]
            first_token = _time_for(tokens, prompt_tests[load])
            caveat = f"The time to first token is llama-bench's time to read {tokens:,} tokens."
        else:
            first_token = Spread(0.0, 0.0, None)
            caveat = "llama-bench timed no prompt, so the time to first token is left out."
        found.append(
            Speed(load, first_token, _time_for(1, test), caveat=f"{caveat} {_NO_SAMPLING}")
        )
    return found


def _load(test: Figures, tests: Sequence[Figures]) -> str:
    """A test's load in words: what sets it apart, and its depth of context."""
    depth = f"depth {test.get('n_depth', 0)}"
    return " ".join([*varying_settings(test, tests, _SETTINGS), depth])


def _time_for(tokens: int, test: Figures) -> Spread:
    """How long this many tokens took, from a test's rates in tokens a second."""
    mean_rate = test["avg_ts"]
    rates = test.get("samples_ts")
    if not rates:
        rates = [mean_rate]
    if not all(isinstance(rate, int | float) and rate > 0 for rate in (mean_rate, *rates)):
        raise ValueError("a rate of tokens is not a number above 0")
    spread = spread_of([tokens / rate for rate in rates])
    # The mean follows the rate that llama-bench prints, so that the two can be compared.
    return spread._replace(mean_s=tokens / mean_rate)
