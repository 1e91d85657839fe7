"""Each API's `usage` object. The others are first put in the terms of Chat Completions."""

from thinkclock.core.chat import Json, without_nulls
from thinkclock.core.reply import End, PromptCounts, whole_output

PROMPT_DETAILS = "prompt_tokens_details"


def end_of(usage: Json, finish: str) -> End:
    """The End for a chat's `usage` object, which is empty if the server sent none."""
    prompt_tokens = usage.get("prompt_tokens") or None  # a server that has yet to count says 0
    prompt_details = usage.get(PROMPT_DETAILS) or {}
    output_details = usage.get("completion_tokens_details") or {}
    thinking_tokens = output_details.get("reasoning_tokens", usage.get("reasoning_tokens"))
    output_tokens = whole_output(
        prompt_tokens, usage.get("completion_tokens"), thinking_tokens, usage.get("total_tokens")
    )
    return End(
        finish=finish,
        prompt_tokens=prompt_tokens,
        cached_tokens=prompt_details.get("cached_tokens"),
        cache_write_tokens=prompt_details.get("cache_write_tokens"),
        long_cache_write_tokens=prompt_details.get("long_cache_write_tokens"),
        thinking_tokens=thinking_tokens,
        output_tokens=output_tokens,
    )


def prompt_counts(usage: Json) -> PromptCounts | None:
    """What a chat's `usage` object says of the prompt, if anything."""
    end = end_of(usage, "")
    if end.prompt_tokens is None:
        return None
    return PromptCounts(
        end.prompt_tokens, end.cached_tokens, end.cache_write_tokens, end.long_cache_write_tokens
    )


def usage_of_response(usage: Json) -> Json:
    """The Responses API's counts as a chat's."""
    return {
        "prompt_tokens": usage.get("input_tokens"),
        "completion_tokens": usage.get("output_tokens"),
        PROMPT_DETAILS: usage.get("input_tokens_details"),
        "completion_tokens_details": usage.get("output_tokens_details"),
    }


def updated_counts(earlier: Json, later: Json | None) -> Json:
    """A Messages stream's counts, which come in two parts. Either may have 0 for "not known"."""
    given = without_nulls(later or {})
    return given | earlier | {name: count for name, count in given.items() if count}


def usage_of_message(counts: Json) -> Json:
    """The Messages API's counts as a chat's. Its `input_tokens` leave out those of the cache."""
    cached = counts.get("cache_read_input_tokens")
    written = counts.get("cache_creation_input_tokens")
    by_lifetime = counts.get("cache_creation") or {}
    details = counts.get("output_tokens_details") or {}
    return {
        "prompt_tokens": counts.get("input_tokens", 0) + (cached or 0) + (written or 0),
        "completion_tokens": counts.get("output_tokens"),
        PROMPT_DETAILS: {
            "cached_tokens": cached,
            "cache_write_tokens": written,
            "long_cache_write_tokens": by_lifetime.get("ephemeral_1h_input_tokens"),
        },
        "completion_tokens_details": {"reasoning_tokens": details.get("thinking_tokens")},
    }
