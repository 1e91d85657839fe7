"""The results of tau-bench and tau2-bench, as trials. What they call a trial is an attempt.

A simulation's duration takes in the simulated user and the tools. So the figures come from the
agent's own messages.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from thinkclock.core.notices import Notice
from thinkclock.core.reply import whole_output
from thinkclock.formats.harnesses.results import Results, Spending, added_up, part

_ADDED_BY_USERS = ("budget", "model", "seconds")
"""Columns of ours that tau-bench does not write, but that are kept if a record has them."""

_ROUNDING_S = 1
_NOT_THE_AGENTS_DOING = ("infrastructure_error", "user_error", "unexpected_error")
"""The reasons for a simulation to end that say nothing of how the agent would have done."""


def read_tau(conversations: Sequence[Any], path: Path) -> Results:
    """A trial for each conversation in tau-bench's list."""
    results = Results(path)
    for conversation in conversations:
        added = {name: conversation[name] for name in _ADDED_BY_USERS if name in conversation}
        results.add(
            conversation["reward"],
            part(conversation, "info").get("error"),
            task=conversation["task_id"],
            attempt=conversation["trial"],
            **added,
        )
    return results


def read_tau2(document: Mapping[str, Any], path: Path) -> Results:
    """A trial for each simulation in tau2-bench's document. What it calls a trial is an attempt."""
    agent = document["info"]["agent_info"]
    domain = part(document["info"], "environment_info").get("domain_name")
    results = Results(path, domain)
    budget = _budget(part(agent, "llm_args"))
    for simulation in document["simulations"]:
        error = _error(simulation)
        seconds = _agent_seconds(simulation)
        if seconds and seconds > (simulation.get("duration") or math.inf) + _ROUNDING_S:
            seconds = None  # a part cannot outlast the whole; the clock was put forward, say
        if seconds is not None:
            results.note(
                "Seconds are those of the agent's turns in a whole tau2-bench conversation, "
                "without the simulated user and the tools."
            )
        elif not error and simulation.get("duration") is not None:
            seconds = simulation["duration"]
            results.warn_of_trial(Notice("whole_conversation_timed"))
        results.add(
            part(simulation, "reward_info").get("reward"),
            error,
            task=simulation["task_id"],
            attempt=simulation.get("trial"),
            seconds=seconds,
            model=agent.get("llm"),
            budget=budget,
            **asdict(_agent_spending(simulation)),
        )
    return results


def _error(simulation: Mapping[str, Any]) -> str | None:
    """Why a simulation has no result, if it has none."""
    reason: str | None = simulation.get("termination_reason")
    if reason not in _NOT_THE_AGENTS_DOING:
        return None
    cause = part(simulation, "info").get("error")
    return f"{reason}: {cause}" if cause else reason


def _messages(simulation: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A simulation's messages. One that was spoken, and not typed, has none."""
    return simulation["messages"] if simulation.get("messages") else []


def _is_agents_turn(message: Mapping[str, Any]) -> bool:
    """Whether the agent's model generated a message, unlike the canned greeting or history."""
    if message.get("role") != "assistant":
        return False
    return any(message.get(key) for key in ("usage", "raw_data", "generation_time_seconds"))


def _agent_seconds(simulation: Mapping[str, Any]) -> float | None:
    """The time of all the agent's turns, if each of them can be timed."""
    turns_s = []
    earlier = [simulation.get("start_time")]
    for message in _messages(simulation):
        if _is_agents_turn(message):
            turn_s = message.get("generation_time_seconds")
            if turn_s is None:
                turn_s = _seconds_since(earlier, message.get("timestamp"))
            if turn_s is None:
                return None
            turns_s.append(turn_s)
        # The messages of a task's history are dated before the start.
        earlier = [simulation.get("start_time"), message.get("timestamp")]
    return sum(turns_s) if turns_s else None


def _seconds_since(earlier: list[Any], timestamp: Any) -> float | None:
    """The time from the latest of some timestamps to another, or None if one is no date.

    Older versions do not time a turn, but they stamp each message as it arrives.
    """
    try:
        began = max(datetime.fromisoformat(each) for each in earlier)
        seconds = (datetime.fromisoformat(timestamp) - began).total_seconds()
    except (TypeError, ValueError):
        return None
    return seconds if seconds >= 0 else None  # Local time can go backwards, as when DST ends.


def _agent_spending(simulation: Mapping[str, Any]) -> Spending:
    """The tokens of all the agent's turns, and their cost."""
    turns = filter(_is_agents_turn, _messages(simulation))
    tokens = added_up([_tokens(turn) for turn in turns])
    if not simulation.get("agent_cost"):
        return tokens
    return replace(tokens, cost=simulation["agent_cost"])


def _tokens(turn: Mapping[str, Any]) -> Spending:
    """The tokens of one turn. Only the server's raw reply tells thinking and cached ones apart."""
    usage = {**part(part(turn, "raw_data"), "usage"), **part(turn, "usage")}
    prompt_tokens = usage.get("prompt_tokens")
    thinking_tokens = part(usage, "completion_tokens_details").get("reasoning_tokens")
    output_tokens = whole_output(
        prompt_tokens, usage.get("completion_tokens"), thinking_tokens, usage.get("total_tokens")
    )
    return Spending(
        prompt_tokens=prompt_tokens,
        cached_tokens=part(usage, "prompt_tokens_details").get("cached_tokens"),
        thinking_tokens=thinking_tokens,
        output_tokens=output_tokens,
        is_recounted=output_tokens != usage.get("completion_tokens"),
    )


def _budget(model_arguments: Mapping[str, Any]) -> Any:
    """The agent's cap on thinking tokens, or else its reasoning effort, or None."""
    effort = model_arguments.get("reasoning_effort")
    return part(model_arguments, "thinking").get("budget_tokens", effort)
