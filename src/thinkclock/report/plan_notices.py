"""The words of a plan's warnings and notes. `report.catalogue` says how a template is written."""

_RETRY = "Run the failed calls again, with `retry_errors=True` if thinkclock made them."

CHOICE = {
    "budget_has_no_effect": "{evidence}",
    "errors_could_change_choice": (
        "Errors could change the choice: {errors:,} of {trials:#trial} ended in an error. An "
        "error counts as a failure; without them, {best} could lose to {rivals:list}. " + _RETRY
    ),
    "errors_could_change_scenario": (
        "The best budget for scenario {scenarios:quoted} is in doubt, though not that for all "
        "tasks: {errors:,} of {trials:#trial} ended in an error, which counts as a failure. "
        + _RETRY
    ),
    "every_call_failed": "Nothing was measured, since every call failed ({error}). " + _RETRY,
    "best_model_by_deadline": (
        "The best model depends on the deadline: {models:list}. A policy holds only {model}. On "
        "held-out tasks, choosing the model too would get {pass_1:.1%} right and on time, against "
        "{one_model:.1%}: {points:+.1f} points (95% interval {low_points:+.1f} to "
        "{high_points:+.1f}).[ To do that, save a policy from each model's trials, and route "
        "requests by their {route_by}.]"
    ),
    "nothing_on_time": (
        "Nothing is on time at any budget; allow more time, serve faster or think less."
    ),
    "always_zero": "The curve is flat: {metric} is 0 at every budget.",
    "always_near_zero": "{metric} is at most {most:.1%} at every budget.",
    "flat": "The curve is flat: the data cannot tell any budget[ of {model}] from the best.",
    "flat_from_best": "The curve is flat from {best} up: more thinking changes nothing.",
    "all_tied": (
        "The data cannot tell any budget[ of {model}] from the best, though {metric} runs from "
        "{lowest:.1%} to {highest:.1%}; measure more tasks."
    ),
    "all_tied_by_lateness": (
        "The data cannot tell any budget[ of {model}] from the best, though some are right more "
        "often, and late more often; measure more tasks."
    ),
    "best_is_largest": (
        "{best} is at the edge, the largest budget tried; a larger one may be better."
    ),
    "best_is_smallest": (
        "{best} is at the edge, the smallest budget tried; a smaller one may be better."
    ),
    "bad_for_scenario": (
        "{best} is bad for scenario {scenario:quoted}: {pass_k:.1%}, against {own_pass_k:.1%} at "
        "{own_best}."
    ),
    "maybe_bad_for_scenario": (
        "{best} may be bad for scenario {scenario:quoted}: {pass_k:.1%}, against "
        "{own_pass_k:.1%} at {own_best}."
    ),
    "on_time_limit_uncertain": (
        "{best} meets the on-time limit only within sampling error: {on_time:.1%} are on time, "
        "and the 95% interval goes down to {low:.1%}. More tasks would tell."
    ),
    "cost_limit_uncertain": (
        "{best} meets the cost limit only within sampling error: it costs {cost:dollars}[, and "
        "the 95% interval goes up to {high:dollars}]. More tasks would tell."
    ),
    "scenario_misses_on_time": (
        "{best} meets the limits over all tasks, but in scenario {scenario:quoted} it is on time "
        "for {on_time:.1%} of replies."
    ),
    "scenario_over_cost": (
        "{best} meets the limits over all tasks, but in scenario {scenario:quoted} it costs "
        "{cost:dollars} a request."
    ),
    "scenario_cost_unknown": (
        "{best} meets the limits over all tasks, but in scenario {scenario:quoted} it has no "
        "known cost."
    ),
    "too_few_attempts": (
        "Left out of budget {budget}[ of {model}]: {tasks:#task} with fewer than {k} attempts."
    ),
    "model_replaced": (
        "{earlier} was measured on {was:quoted}, and {latest} later on {now:quoted}. The earlier "
        "is shown for comparison, and is not chosen."
    ),
    "dropped_early": (
        "Dropped early, so shown but not compared: {budgets:list}. For another deadline or clock, "
        "measure again without `until_clear`."
    ),
    "no_shared_tasks": (
        "No task was tried at every budget, so budgets are compared on different tasks."
    ),
    "some_tasks_not_shared": (
        "Budgets are compared on the {shared:#task} that they share, which leaves out "
        "{left_out:,}. Each row shows all the tasks that its budget has."
    ),
    "clocks_on_different_tasks": (
        "The clocks were played on different tasks, so their figures do not compare. Play the "
        "same worlds and seeds under each."
    ),
}

TIMES_AND_COSTS = {
    "unknown_times": (
        "The {needs} of {trials:#right trial} are unknown. They count as late under {clock}, so "
        "its rates are lower bounds."
    ),
    "first_token_omitted": (
        "These trials waited a median of {wait_s:time} for their first token, and the modelled "
        'times leave that out. To count it, add `first_token="{wait_s:g}s"`.'
    ),
    "benchmark_failures": (
        "At {load}, {failed:.0%} of the benchmark's requests failed or gave no output. Its times, "
        "and so its rates here, cover only the rest."
    ),
    "batch_delays_first_token": (
        "The same tasks waited {longer_s:time} longer for first tokens at concurrency "
        "{concurrency} than alone. Waits are kept as recorded, so these times are too long for a "
        "single stream, most of all where an answer was forced. Measure with `concurrency=1`, or "
        "state the speed with `latency` and `first_token`."
    ),
    "unlike_hosts": (
        "Recorded times are pooled from unlike hosts: {hosts:list}. Use `latency` or `speed` for "
        "the one that will serve."
    ),
    "unknown_costs": (
        "The cost of {unknown:,} of {trials:#trial} is unknown."
        "[ There is no price for {unpriced:list}.]"
        "[ {output_column:quoted} is missing.]"
        "[ {prompt_column:quoted} is missing; a price of 0 for input counts the output alone.]"
        "[ A budget's mean is that of the others, if it lacks at most {most_unknown:.0%}.]"
    ),
}

POLICIES = {
    "policy_from_no_success": (
        "Nothing passed, so there is no evidence for this policy. Do not serve it."
    ),
    "policy_from_suspect_grading": (
        "The policy[ in {file}] is fitted to {runs:list}, whose grading may be broken. Do not "
        "serve it before you have read some replies."
    ),
    "policy_departs_from_best": (
        "The policy[ in {file}] gives {budgets:list}, and not the recommended {best}. A policy "
        "chooses by pass^1, and keeps to any limits, for each scenario and time left."
    ),
    "probe_prefix_guessed": (
        "The table does not say how its probes were worded, so the policy starts answers with "
        '{prefix:quoted}. If they had other words, edit "brief_prefix".'
    ),
    "stop_rule_ignores_time": (
        "A stop rule is fitted to single attempts with no deadline, so `deadline`, `clock` and "
        "`k` do not change it. For success under a deadline and a load, add `capacity`."
    ),
    "probe_costs_omit_prompts": (
        'Some traces have no "prompt_tokens", so costs leave out their prompts and are too low: '
        "every probe reads the prompt again."
    ),
    "probes_without_answers": (
        'The probes have no column "answer", so a `stop_rule` that compares answers sees them '
        "all as equal."
    ),
    "unprobed_traces": (
        "{traces:#trace} of {run} lack probes, and have no say in the stop rule; measure with "
        "`probes=True` to add them."
    ),
}

NOTES = {
    # Clocks and deadlines
    "paused": "There is no deadline, so the clock is paused; add `deadline` for one.",
    "speed_unused": "The serving speed is not used, since no clock is the wall clock.",
    "wall_modelled": (
        "Wall time is modelled, not measured: {first_token_s:time} + {tokens} x latency."
    ),
    "walls_modelled": (
        "Wall time is modelled, not measured: time to first token + {tokens} x latency."
    ),
    "benchmark_replies": (
        "A load is named by the benchmark's own requests, whose replies had {tokens:,}[ to "
        "{longest:,}] tokens. Your requests a second are modelled: those that write as many tokens "
        "a second, and never more than the benchmark's. Their prompts are taken to be alike."
    ),
    "jitter": "Speed has lognormal jitter around its median, drawn once for each {drawn_per}.",
    "random_deadline": "The deadline is drawn once for each {drawn_per}.",
    "token_source": "Tokens are taken from {sources}.",
    # Batches
    "single_stream": "Recorded seconds are single-stream.",
    "batch_not_compared": (
        "Seconds are as recorded at concurrency {concurrency}, which may be slower than a single "
        "stream."
    ),
    "batch_as_fast": (
        "Seconds are as recorded at concurrency {concurrency}, which was about as fast as a "
        "single stream."
    ),
    "batch_corrected": (
        "The same tasks wrote {slowdown:.1f} times slower at concurrency {concurrency} than "
        "alone, so the writing there is modelled from the measured single-stream speed, "
        "{token_s:time} a token. Each trial keeps its own wait for a first token. "
        "`as_recorded=True` keeps the batch's times."
    ),
    # Costs
    "own_costs": 'The column "cost" is used in place of the price, in {trials:#trial}.',
    "priced_uncached": "Where cached tokens are not recorded, all input is priced as uncached.",
    # Episodes
    "as_played": "Each episode counts under the clock that it was played with.",
    "no_loss_causes": (
        "These episodes do not say why they were lost, by slowness or not, so no cause is given."
    ),
    "own_scores": (
        "A score is the world's own; an error gets 0, or the lowest score if that is less. The "
        "choice goes by passes."
    ),
    # Stop rules
    "replayed": (
        "From {traces:#trace} of {tasks:#task}, replayed with {probes:#probe} at the spacing that "
        "is served. A rule's tokens and share right are its own, on all of them. The figures for "
        "new tasks come from fitting a rule again without each of {folds} folds."
    ),
    "unprobed_tasks": "Left out, for want of any confidence: {tasks:#task}.",
    "own_replies_as_brief": (
        "Where a model ended by itself, its reply's verdict stands for that of a brief answer of "
        "{tokens} tokens."
    ),
    "caps_between_rows": "A cap between two rows is given the earlier one's answer.",
    "rereading_cached": "What a probe or a forced answer reads again is priced as cached input.",
    "rereading_uncached": (
        "What a probe or a forced answer reads again is priced in full, with no cache."
    ),
    # A required pass^k
    "required_met": (
        "Met: under {clock}, the best {metric} is {pass_k:.1%}, and {percent:g}% is required."
    ),
    "required_not_met": (
        "Not met: under {clock}, the best {metric} is {pass_k:.1%}, and {percent:g}% is required."
    ),
    "limits_not_met": "Not met: under {clock}, no budget meets the limits.",
    "replay_episodes": "Episodes cannot be rescored; play them at another speed to see.",
    "cost_limit_binds": "No deadline or serving speed would help, since the cost limit binds.",
    "unreachable": (
        "No deadline or serving speed would reach it[ at {max_cost:dollars} a request]: with all "
        "the time it needs, it is {pass_k:.1%}.[ Without `max_cost`, {dearer} would then reach "
        "{dearer_pass_k:.1%}.]"
    ),
    "reached_under_clock": "It is reached within {deadline}, or under {clock}.",
    "reached_if_faster": (
        "It is reached within {deadline}, or by serving {factor:g} times as fast"
        "[ ({latency_s:time} a token)]."
    ),
    "reached_if_both_faster": (
        "It is reached within {deadline}, or by serving {factor:g} times as fast "
        "({latency_s:time} a token, {first_token_s:time} to the first)."
    ),
}
