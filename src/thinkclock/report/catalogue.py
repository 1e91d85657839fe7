"""The wording of every notice, by its code. Codes are public, and the wording may change.

A template is a format string over the notice's figures, with these additions:

    {tasks:#task}   a count with its noun: "1 task", "1,200 tasks"
    {names:list}    a list, cut short if it is long
    {name:quoted}   a user's value, or a list of them, in quotes
    {names:all}     a list in quotes, never cut short
    {names:is}      "is" or "are", to agree with a list
    {wait_s:time}   seconds as a duration, such as "300 ms"
    {rate:percent}  a share, with no more digits than it has: "95%", "99.9%"
    {cost:dollars}  an amount of money
    [ and {x}]      left out if any figure in it is None or an empty list

Settings go in backticks, as Python spells them. The command line prints them as its flags.
"""

import re
import string
from collections.abc import Mapping
from typing import Any

from thinkclock.core.errors import counted, listed, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.prices import format_dollars
from thinkclock.core.time import format_duration
from thinkclock.report import plan_notices

_OPTIONAL_PART = re.compile(r"\[([^][]*)\]")
_FIGURE = re.compile(r"\{(\w+)")

_IN_TRIALS = "{file}: in {trials:#trial}, "
_COLUMNS_UNUSED = "{file}: {columns:quoted} {columns:is} not used; "
_SAMPLED_ALIKE = "every task is sampled alike, by `temperature`, `seed` and `answer_tokens`."
_CANNOT_FORCE = "Forcing an answer is unsupported on this server: {cause}. "
_PROMISE_BROKEN = (
    "The on-time promise is broken: {share:.1%} of the last {requests:#request} were on time, and "
    "{on_time:.1%} were promised. "
)
_CAPS_ALONE = (
    ", so thinking cannot stop when the model is sure. For now the policy's caps hold alone, and "
    "spend more than was planned."
)
_SEGMENT = "{model}, {form}[ in {scenario:quoted}]: "
_LEARNS_AGAIN = "Requests think on while it learns again."
_UNPROBED = "The next {requests:,} requests make none."
_NO_THINKING_REMEDY = (
    "Some models think only under their chat template's own system text, so try without yours, or "
    "with one that asks for thinking in its tags; and see that the server has thinking switched "
    "on. A server does not open the thinking for the model, as the embedded engine does."
)

_TABLES = {
    "column_misspelt": "{file}: the column {column:quoted} is ignored. Did you mean {like:quoted}?",
    "column_unreadable": "{error} Until then, that column is not used.",
    "ending_column_unused": '{file}: "ending" holds no brief or full, and is not used.',
    "label_respelt": "{file}: the {column} {label:quoted} is read as {usual:quoted}.",
    "files_pooled": (
        "Several files try the same tasks at the same budgets, and are taken as further attempts "
        'of one model. If they are different models, add a column "model".'
    ),
    "all_errors": "Every trial ended in an error under these budgets: {budgets:list}.",
    "overshoot": (
        "Overshoot: {trials:#trial} thought for longer than the budget. Plans use what was spent."
    ),
    "first_answer_after_end": (
        'In {trials:#trial}, "first_answer_seconds" is past "seconds", so the answer would begin '
        "after it ends; check the units."
    ),
    "zero_tokens": (
        "{trials:#trial} took over {seconds} s and recorded 0 tokens, which is likely a missing "
        "count. It is used as recorded."
    ),
    "feedback_for_unknown_ids": (
        "Left out: {count:#line} of feedback, for ids that no request in these logs has: "
        "{ids:quoted}. Give the logs of every replica, and the rotated ones."
    ),
    "feedback_ungraded": (
        "Left out: the right answers to {count:#request}, whose replies could not be graded. That "
        "needs a log with bodies, from `log_bodies=True`."
    ),
    "requests_repeated": (
        "{count:#request} came more than once, with the same id and time, and each was counted. "
        "Leave out any log that is a copy of another, or of a part of it."
    ),
    "scenario_loses": (
        "In the scenario {scenario:quoted}, {governed:.0%} of governed requests were {what}, and "
        "{control:.0%} of the control's."
    ),
    "several_upstreams": (
        "The server of {model:quoted} has given more than one {key}: {values:quoted}. Compare "
        "the days, and see that the policy is not stale."
    ),
    "tokens_uncounted": (
        "{count:,} of {requests:,} {arm} requests have no count of their {kind} tokens. A caller "
        "gave up before its reply, or streamed without asking for usage. Those may be the long "
        "ones, so no saving is given that rests on them."
    ),
    "impossible_figure": "In {trials:#trial}, {figure}. They are used as they are; check them.",
    "broken_log_lines": "{file}: left out {count:#broken line} ({lines:list}).",
}

_HARNESSES = {
    "evaluation_unfinished": "{file}: the evaluation did not finish, so samples may be missing.",
    "documents_unscored": "{file}: left out for want of that score: {documents:#document}.",
    "no_score": _IN_TRIALS + "there is no score, which counts as an error.",
    "samples_missing": "{file} holds {found:,} of the {of:,} samples that it says were run.",
    "tokens_recounted": (
        _IN_TRIALS + "the log's counts leave out the thinking or the cached input, which has "
        "been added. Any cost that it worked out from them is not used; give `price`."
    ),
    "untimed_reply": _IN_TRIALS + "a reply is said to have taken 0 s, so its time is unknown.",
    "partial_credit": _IN_TRIALS + "partial credit counts as a failure.",
    "ranked_by_likelihood": (
        _IN_TRIALS + "given answers were ranked by likelihood, so the model did no thinking."
    ),
    "several_replies": (
        _IN_TRIALS + "the model replied several times, so the score may be a vote's and not one "
        "reply's."
    ),
    "whole_conversation_timed": (
        _IN_TRIALS + "the agent's turns are not timed, so seconds cover the whole conversation, "
        "with the tools and any simulated user."
    ),
    "whole_sample_timed": (
        _IN_TRIALS + "the model's calls are not in the log, so seconds are working time, with "
        "any tools and scoring, and tokens include any that the same model spent as a grader."
    ),
    "whole_solver_timed": (
        _IN_TRIALS + "no model was called through Inspect, so seconds are those of the whole "
        "solver."
    ),
    "stopped_by_limit": (
        _IN_TRIALS + "Inspect's {limit} limit stopped the model, and what it had by then was "
        "scored."
    ),
    "sample_retried": (
        _IN_TRIALS + "Inspect started again after an error, and only the last try counts."
    ),
    "model_fallback": (
        _IN_TRIALS + "the provider fell back on another model, whose work counts as this one's."
    ),
    "model_never_called": (
        _IN_TRIALS + "{model} was never called, so the figures are those of {called:list}."
    ),
    "other_model_helped": (
        _IN_TRIALS + "another model or role helped to solve, and its time, tokens and cost are "
        "left out."
    ),
    "cached_replies": (
        _IN_TRIALS + "replies came from Inspect's cache, so their figures are those of an "
        "earlier call, and attempts may be copies of one another."
    ),
    "batch_api": (
        _IN_TRIALS + "calls went through a batch API, so seconds include the wait for the batch."
    ),
    "budget_overridden": (
        _IN_TRIALS + "the solver set another thinking budget than the log's {budget}."
    ),
    "scored_midway": (
        _IN_TRIALS + "the solver asked for scores as it went, and this version of Inspect does "
        "not mark their calls, so any grading by the same model counts as its own work."
    ),
}

_TASKS = {
    "prompt_column_unused": (
        _COLUMNS_UNUSED + "if the model needs that, put it in the prompt, or map it with `columns`."
    ),
    "gold_column_unused": (
        _COLUMNS_UNUSED + "if that is the gold answer, add `columns` answer=NAME."
    ),
    "rubric_column_unused": _COLUMNS_UNUSED + "a judge takes one `rubric` for all tasks.",
    "settings_column_unused": _COLUMNS_UNUSED + _SAMPLED_ALIKE,
    "request_settings_unused": "A request's own settings are not used; " + _SAMPLED_ALIKE,
    "gold_index_or_text": (
        "Each gold is read as an index, though it is also the text of a choice; if that is what "
        "it means, write it as a letter."
    ),
    "gold_never_zero": "No gold is 0. If the file counts from 1, write its golds as letters.",
    "choices_missing": "{place} has no choices, though other rows do.",
    "requests_unusable": "{file}: passed over {requests:#request}, such as that at {first}.",
    "read_as_version1": (
        "{file} is read as it was when an earlier release began this run: as plain text[, and "
        "without {left_out:all}]. To use all that it holds, start a run in a new folder."
    ),
}

_GRADERS = {
    "gold_in_prose": (
        "The gold of {tasks:#task} is a sentence or more that marks no answer (first: {first}). "
        "Other words for the same thing will be graded wrong; for such replies, use "
        '`grader="judge:PROVIDER:NAME"`.'
    ),
    "task_graders_kept": 'Tasks with a "grader" of their own keep it. Graded by {graders}.',
    "ambiguous_replies": (
        "Counted as wrong: {trials:#trial} whose answers are ambiguous, such as {example:quoted}. "
        "Ask for one answer, with no separator of thousands."
    ),
    "regraded_by_new_rules": (
        "The run's earlier trials were graded again, since the graders have changed: old and new "
        "verdicts could not be compared."
    ),
    "regraded_by_new_grader": (
        "Graded {trials:#earlier trial} again, since the grader has changed: its code, a value "
        "that it uses, or a task's row."
    ),
    "episode_grader_changed": (
        "The grader has changed since this run began, and its earlier episodes keep their "
        "verdicts. To compare like with like, play again in a new folder."
    ),
}

_CHECK = {
    "no_usage": (
        "The server reports no token usage, so output tokens stay unknown. Recorded seconds can "
        "still be planned on."
    ),
    "no_probes": "No probes are made, since {cause}. Budgets remain as caps.",
    "no_thinking": (
        "The model does not think here: in the check it answered at once, so every budget may "
        "measure the same reply. " + _NO_THINKING_REMEDY
    ),
    "forcing_unsupported": (
        _CANNOT_FORCE + "Its own budget is used, at one call for each trial, with no answer "
        "prefix. The governor can then set a budget, but not end the thinking as a deadline nears."
    ),
    "forcing_unverified": (
        "This server neither shows its prompts nor counts them, so there is no evidence that a "
        "thought which is cut reaches the model when its answer is forced."
    ),
    "prefill_changed": (
        "The earlier trials were forced with the thought as {earlier}, which does not work here; "
        "new ones have it as {now}. Measure afresh to compare them."
    ),
    "chunks_miscounted": (
        "The server sends about {tokens_a_chunk:.1f} tokens a chunk, and does not count them as "
        "they come. A cut counts chunks, so each budget is that many times larger than it says; "
        '`control="budget"` avoids that.'
    ),
    "budgets_unverified": "The server neither streams nor counts thinking: budgets are unverified.",
    "overshoot_in_check": "Overshoot: {tokens} thinking tokens at a budget of {budget}.",
}

_RUNS = {
    "measured_short_of_cpu": (
        "thinkclock itself was short of CPU in {trials:#trial}, so their times are too long, and "
        "not by the server's fault. Lower `concurrency`, or spread the run with "
        '`executor="ray"`.'
    ),
    "nothing_measured": (
        "No trial was made: {run} already held them all[, the latest from {date}]. To measure the "
        "model as it is now, give a new `out`."
    ),
    "calls_failed": (
        "[{trials:#trial}][{episodes:#episode}] ended in an error ({error}); `retry_errors=True` "
        "runs them again."
    ),
    "context_exceeded": (
        "[{trials:#trial}][{episodes:#episode}] ended in an error ({error}); a new run needs "
        "shorter prompts, or less in `budgets`, `answer_tokens` or `max_thinking`."
    ),
    "grader_failed": (
        "{trials:#trial} ended in an error ({error}); thinkclock grade runs them again."
    ),
    "answers_capped": (
        "{answers:#answer} reached the cap on output; see `answer_tokens` and `max_thinking`."
    ),
    "mostly_no_thinking": (
        "The model did not think in {empty:,} of {attempts:#attempt}, so budgets make no "
        "difference to those. " + _NO_THINKING_REMEDY
    ),
    "efforts_alike": (
        "The labels {labels:list} all thought for about {tokens:,.0f} tokens, so this model may "
        "not tell them apart; try budgets in tokens."
    ),
    "ungraded": (
        "{trials:#trial} not yet graded[ ({cause})], and left out; to finish, run: thinkclock "
        "grade {run}"
    ),
    "no_reference": (
        "{trials:#trial} not yet graded[ ({cause})], and left out; measure with more `attempts`, "
        "or afresh with more `answer_tokens`."
    ),
    "grading_suspect": (
        "The grading may be broken: [even at the best budget, {pass_rate:.0%} of replies pass]"
        "[no answer was found in {unanswered:,} of {replies:,} replies]. Read them with: "
        "thinkclock show {run}. The grader, the gold, the prompt or `answer_tokens` may be at "
        "fault; replies in prose need a judge."
    ),
    "no_action_parsed": (
        "No reply named an action, so these results say nothing about time. Read some with "
        "thinkclock show; the answers may be cut off, or may need a prefix or clearer rules."
    ),
    "no_verdict": (
        "No episode of {worlds:list} got a verdict: each ran to its horizon. Check that the world "
        "sets passed, or that the page sets data-outcome on its body."
    ),
    "stored_warning": "{text}",
}

_LOGGED = {
    # Providers
    "seed_refused": 'The server refuses "seed", so its replies cannot be repeated.',
    "setting_refused": (
        "{model} refuses {setting:quoted}, so from now on it is sent the nearest that it takes."
    ),
    "sampling_left_out": (
        "{model} takes no {field:quoted} while it thinks, so that is left out of such calls."
    ),
    "key_lent": (
        "{lent} is being sent to {host}, because {variable} is not set. Set that to the server's "
        "own key, or to nothing if it needs none."
    ),
    # The policy
    "policy_key_unused": "{file}: the key {key:quoted} is not used.[ Did you mean {like:quoted}?]",
    "policy_of_other_model": "The policy was fitted to {fitted_to!r}, not {model!r}.",
    "thresholds_of_other_model": (
        "The policy's thresholds are not used, since they were learnt of another model. If it is "
        'the same under another name, edit the policy\'s "model".'
    ),
    "policy_of_embedded_model": (
        "The policy was measured on the embedded engine, which opens the thinking for the model. "
        "A server does not, and there the model may leave its thinking empty; measure on this "
        "server to be sure."
    ),
    "policy_not_reloaded": "{model} keeps its policy, since the file cannot be used: {error}",
    "handover_thinks_again": (
        "This model thinks again when it is handed its notes, so an answer after a handover takes "
        "longer than it might."
    ),
    "serving_by_handover": (
        _CANNOT_FORCE + "Thinking that runs out of time is handed over as notes instead."
    ),
    "control_changed": "The control changes from {earlier} to {now}.",
    # Forcing
    "serving_without_forcing": (
        _CANNOT_FORCE + "Its own budget is used, which a deadline cannot cut short."
    ),
    "brief_endings_unservable": (
        _CANNOT_FORCE + "This policy cannot be served; mend the server, or plan without brief "
        "endings."
    ),
    "control_unservable": (
        _CANNOT_FORCE + "This policy cannot be served; mend the server, or choose another control."
    ),
    "forcing_check_refused": "Forcing is not verified: the server refuses the check ({error}).",
    "switch_unsupported": (
        "The policy's budget of 0 was measured with the model's own switch, which does not work "
        "on this server. An empty thought stands in, and may answer otherwise."
    ),
    # Live traffic
    "serving_without_thinking": (
        "The model did not think in {empty} of the last {requests} requests, so the policy's "
        "budgets make no difference to those. " + _NO_THINKING_REMEDY
    ),
    "speed_drifted": (
        "Live speed has drifted: calls take {slowdown:.2g} times as long as the policy's trials. "
        "Budgets follow the live speed; measure and plan again to refit the policy."
    ),
    "promise_broken_by_answers": (
        _PROMISE_BROKEN + "The answers alone take too long; ask for shorter ones, plan with brief "
        "endings, or allow more time."
    ),
    "promise_broken_by_server": (
        _PROMISE_BROKEN + "The model's server is too slow; add capacity, or allow more time."
    ),
    "promise_broken_by_queue": (
        _PROMISE_BROKEN + "Requests wait too long for a slot, or find the queue full; add "
        "capacity, or raise `slots` or `max_in_flight`."
    ),
    "promise_broken_by_cpu": (
        _PROMISE_BROKEN + "This process is short of CPU, although it has cut the thinking back; "
        "give it a core of its own, or add replicas."
    ),
    "probes_failing": "Probes fail ({error})" + _CAPS_ALONE,
    "probes_without_logprobs": "The server gives no logprobs" + _CAPS_ALONE,
    "upstream_changed": (
        "{model}: the server now has {now:quoted}, in place of {earlier:quoted}. Any policy is "
        "stale; measure again, and score it with plan and `policy`."
    ),
    "too_many_cuts": (
        "{model}: {share:.0%} of the latest requests spent their whole budgets, where the policy "
        "expects {expected:.0%}. The model or the traffic has changed; measure and plan again."
    ),
    # Self-tuning
    "threshold_contradicted": (
        _SEGMENT + "the audits contradict the threshold of {threshold:g}, since too many answers "
        "have lately changed. " + _LEARNS_AGAIN
    ),
    "model_changed": (
        "{model}: the server's model has changed, from {earlier:quoted} to {now:quoted}. "
        + _LEARNS_AGAIN
    ),
    "setup_changed": (
        "{model}: the audits so far were of another model or policy. " + _LEARNS_AGAIN
    ),
    "unprobed_for_no_gain": (
        _SEGMENT + "probes do not pay, since no threshold both keeps the promise and saves tokens; "
        "the strictest changed {changed:,} of {audits:#audit}. That is usual in open prose. "
        + _UNPROBED
    ),
    "unprobed_for_no_logprobs": (
        _SEGMENT + "probes do not pay, since the server gives no logprobs for them"
        "[ (it answers HTTP {status})]. " + _UNPROBED
    ),
    "unprobed_for_no_prefix_cache": (
        _SEGMENT + "probes do not pay, since each reads the prompt and the thinking anew; turn on "
        "the server's prefix cache. " + _UNPROBED
    ),
    "unprobed_for_no_forcing": (
        "{model}: no answer is forced on this server, so there are no probes, and `max_changed` "
        "stops nothing early."
    ),
    "unprobed_for_too_many_scenarios": (
        "{model}: requests name too many scenarios, or too long a one, for each to be tuned. Those "
        "think on, unprobed; use a few short names."
    ),
    "state_set_aside": (
        "{file} cannot be read as a state ({cause}). It has been moved to {aside}, and learning "
        "starts afresh."
    ),
    "state_unusable": "`state`: {file} cannot be used ({error}), so a restart will learn afresh.",
    "state_not_saved": "`state` is not being saved. {error}",
    # The proxy
    "upstream_failure": "{model}: upstream failure {failures}: {cause}",
    "config_not_reloaded": "The changed config is refused, and the earlier one stays. {error}",
    "config_needs_restart": (
        '{file} has changed in more than "shadow" and "share". The rest needs a restart.'
    ),
    "shadow_without_log": "`shadow` has nowhere to write what it finds; add `log`.",
    "no_opentelemetry": (
        "The environment names an OpenTelemetry collector, but no spans are sent; for that, "
        "install thinkclock with the extra otel."
    ),
    "few_open_files": (
        "This process may open {limit:,} files, and a full queue needs about {needed:,}; raise "
        "its limit with ulimit -n, or lower `max_in_flight`."
    ),
    "out_of_files": (
        "Requests fail because this process has too many open files; raise its limit with "
        "ulimit -n, or lower `max_in_flight`."
    ),
    "log_failing": "The request log is losing lines: {file}: {error}.",
    "log_recovered": "The request log is written again; {lost_lines} lines are lost.",
    "stalled_clients_kept": (
        "With uvicorn {version}, a client that stops reading its reply cannot be dropped, and may "
        "delay a shutdown; install another version of uvicorn."
    ),
    "proxy_fault": "A request met a fault of the proxy's: {error} at\n{traceback}",
}

WARNINGS = {
    "The choice of budget": plan_notices.CHOICE,
    "Times and costs": plan_notices.TIMES_AND_COSTS,
    "Policies and stop rules": plan_notices.POLICIES,
    "Tables and request logs": _TABLES,
    "Other tools' logs": _HARNESSES,
    "Tasks": _TASKS,
    "Graders": _GRADERS,
    "The check before a run": _CHECK,
    "Runs": _RUNS,
    "Logged by the governor, the proxy and the providers": _LOGGED,
}
"""The warnings, under the headings that the reference gives them."""

NOTES = {
    # Live traffic
    "arms_compared": (
        "The arms are compared within each model and share, and the intervals allow for one user's "
        "requests being alike. Both arms share a server, so what governing saves also speeds up "
        "the control. Feedback is taken to be as likely on a wrong answer as on a right one, in "
        "both arms; a request that got no answer has none."
    ),
    "traffic_counted": (
        "Tokens are those of every call, with second calls, probes and rehearsals. A request "
        "whose caller left before its deadline is not counted as on time or late. One with no "
        "deadline is on time if it was answered. Days are in UTC."
    ),
    "cpu_corrected": (
        "At concurrency {concurrency} the measuring process fell behind, so the writing there is "
        "modelled from the measured single-stream speed, {token_s:time} a token."
    ),
    # Serving
    "welcome": (
        "It promises {on_time:percent} of requests on time[, and at most {max_changed:percent} of "
        "answers changed by stopping early]. Try it:\n\n{command}\n"
    ),
    "welcome_to_shadow": (
        "It is in shadow mode: it changes no reply, and logs what governing would have done. Try "
        "it:\n\n{command}\n"
    ),
    "threshold_learnt": (
        _SEGMENT
        + "thinking now stops at a confidence above {threshold:g}. That changed {changed:,} "
        "of {audits:#audit}, and so changes at most {bound:.1%} of answers."
    ),
    **plan_notices.NOTES,
}
"""Notes say how figures were reached. JSON gives only their sentences, so the codes are private."""

TEMPLATES = NOTES | {code: text for group in WARNINGS.values() for code, text in group.items()}


def worded(notice: Notice) -> str:
    """A notice's sentence, with its settings as Python spells them."""
    figures = notice.figures
    if notice.code not in TEMPLATES:  # a later release stored it in a run
        return f"{notice.code}: {figures}"
    template = _without_unknown_parts(TEMPLATES[notice.code], figures)
    text = _Formatter().format(template, **figures)
    if "clocks" in figures:
        return f"{listed(figures['clocks'])}: {text}"
    return text


def _without_unknown_parts(template: str, figures: Mapping[str, Any]) -> str:
    """A template less each [optional part] that lacks a figure, and less the brackets."""

    def kept(part: re.Match[str]) -> str:
        is_known = all(figures.get(name) not in (None, []) for name in _FIGURE.findall(part[1]))
        return part[1] if is_known else ""

    return _OPTIONAL_PART.sub(kept, template)


class _Formatter(string.Formatter):
    """Adds the format specs that this module's docstring lists."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("#"):
            return counted(value, format_spec.removeprefix("#"))
        match format_spec:
            case "list":
                return listed(value)
            case "quoted":
                return listed(map(quoted, value)) if isinstance(value, list) else quoted(value)
            case "all":
                return ", ".join(map(quoted, value))
            case "is":
                return "is" if len(value) == 1 else "are"
            case "time":
                return format_duration(value)
            case "percent":
                return f"{value * 100:g}%"
            case "dollars":
                return format_dollars(value)
        return format(value, format_spec)
