"""Stored trials and episodes, as text to read."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence

from thinkclock.core.chat import Json, Message, Part, Request, calls_text
from thinkclock.core.episodes import cause_phrase
from thinkclock.core.errors import counted
from thinkclock.core.records import EpisodeRecord, TrialRecord
from thinkclock.core.tasks import AGREE, Task
from thinkclock.core.time import format_duration
from thinkclock.formats.runs.views import EpisodeView, TrialView, outcome_of
from thinkclock.report.terminal import WIDTH
from thinkclock.tasks.graders.built_in import accepted_answers

_LABEL_WIDTH = 10
_BY_AGREEMENT = {"right": "agrees", "wrong": "differs"}
_LONGEST_EXCERPT = 280

_ENCODED_DATA = re.compile(r"[A-Za-z0-9+/_=-]{200,}")


def view_texts(views: Sequence[TrialView | EpisodeView]) -> Iterator[str]:
    """The text of each trial or episode: a heading, then its labelled fields."""
    shown_request = None
    for view in views:
        if isinstance(view, EpisodeView):
            yield "\n".join(_episode_lines(view))
        else:
            yield "\n".join(_trial_lines(view, shown_request))
            shown_request = None if view.task is None else view.task.request


def beside_gold(view: TrialView) -> str:
    """Just enough of a trial to see why it was graded as it was."""
    trial = view.trial
    lines = [_heading(trial)]
    lines += _labelled("answer", _ending(trial.answer) or None)
    lines += _labelled("calls", _trial_calls(trial))
    lines += _verdict_lines(trial)
    if view.task is not None:
        lines += _labelled("expected", _ending(_gold_text(view.task, trial)))
    return "\n".join(lines)


def _trial_lines(view: TrialView, shown_request: Request | None) -> Iterator[str]:
    """A trial in full. `shown_request` is the previous trial's, whose context is not repeated."""
    trial = view.trial
    yield _heading(trial)
    if trial.seconds is not None:
        yield _facts(trial, trial.seconds)
    if view.task is not None:
        yield from _request_lines(view.task.request, shown_request)
    yield from _labelled("thinking", trial.thinking)
    yield from _labelled("answer", trial.answer)
    yield from _labelled("calls", _trial_calls(trial))
    yield from _verdict_lines(trial)
    if view.task is not None:
        yield from _labelled("expected", _gold_text(view.task, trial))
    yield from _labelled("error", trial.error)


def _request_lines(request: Request, shown: Request | None) -> Iterator[str]:
    """A conversation. What leads up to its last message is not repeated from the trial above."""
    *earlier, last = request.chat
    if earlier and shown is not None and earlier == list(shown.chat[:-1]):
        yield from _labelled("earlier", f"{counted(len(earlier), 'message')}, as above")
    else:
        for message in earlier:
            yield from _labelled(message.role, message_text(message))
    yield from _labelled("prompt" if last.role == "user" else last.role, message_text(last))
    for label, text in answer_terms(request):
        yield from _labelled(label, text)


def _verdict_lines(trial: TrialRecord) -> Iterator[str]:
    """What the grader took from a reply, and what it had to say."""
    verdict = trial.verdict
    if verdict is None:
        return
    if not verdict.found:
        yield from _labelled("extracted", verdict.extracted or "(no answer was found)")
    elif not trial.tool_calls:  # calls are graded as they stand
        yield from _labelled("extracted", verdict.extracted)
    if verdict.by == AGREE:
        yield from _labelled("graded", verdict.reason)
    elif verdict.reason is not None:
        yield from _labelled("graded", f"model-labelled, by {verdict.by}: {verdict.reason}")
    yield from _labelled("ungraded", verdict.ungraded)
    yield from _labelled("error", verdict.grader_error)


def _trial_calls(trial: TrialRecord) -> str:
    return calls_text([call.as_call() for call in trial.tool_calls])


def _gold_text(task: Task, trial: TrialRecord) -> str:
    """The gold to display: the accepted answers if the grader extracted one, else all of it."""
    was_extracted = trial.verdict is not None and trial.verdict.extracted is not None
    if was_extracted and task.answer is not None and not task.tool_calls:
        return " or ".join(accepted_answers(task))
    return "\n".join(filter(None, [task.answer, calls_text(task.tool_calls)]))


def _ending(text: str) -> str:
    """The end of a text, where its answer tends to be, on one line."""
    words = " ".join(text.split())
    return words if len(words) <= _LONGEST_EXCERPT else f"...{words[-_LONGEST_EXCERPT:]}"


def _episode_lines(view: EpisodeView) -> Iterator[str]:
    episode = view.episode
    yield _heading(episode)
    if episode.correct is False:
        yield from _labelled("cause", cause_phrase(episode))
    if episode.world_seed is not None:
        yield from _labelled("seed", str(episode.world_seed))
    if episode.score is not None:
        yield from _labelled("score", f"{episode.score:g}")
    for turn in episode.turns:
        times = f"{turn.at_s:.2f} s to {turn.landed_s:.2f} s"
        result = f"{turn.result}, too late" if turn.late else turn.result
        yield f"-- {episode.played_clock}, {times}, {turn.tokens} tokens: {result}"
        yield from _labelled("seen", turn.seen)
        for name in turn.pictures:
            yield f"{'picture':<{_LABEL_WIDTH}}{view.pictures / name}"  # unwrapped, to be opened
        yield from _labelled("thinking", turn.thinking)
        if turn.found != turn.seen:
            yield from _labelled("found", turn.found)
        yield from _labelled("action", turn.action)
        yield from _labelled("result", turn.action_result)
        yield from _labelled("mistake", turn.mistake)
    yield from _labelled("error", episode.error)


def _heading(record: TrialRecord | EpisodeRecord) -> str:
    where = f"task {record.task}, attempt {record.attempt}, budget {record.key.whole_budget}"
    if record.scenario:
        where = f"{record.scenario}, {where}"
    outcome = outcome_of(record)
    if isinstance(record, TrialRecord) and record.verdict and record.verdict.by == AGREE:
        outcome = _BY_AGREEMENT.get(outcome, outcome)
    return f"== {where}: {outcome}"


def _facts(trial: TrialRecord, seconds: float) -> str:
    """How long a trial thought and took, and how far those figures are to be trusted."""
    if trial.thinking_tokens is None:
        facts = ["thinking uncounted"]
    else:
        facts = [counted(trial.thinking_tokens, "thinking token")]
    if trial.thinking_estimated:
        facts.append("estimated")
    if trial.forced:
        facts.append("answer forced")
    facts.append(format_duration(seconds))
    if trial.composed:
        facts.append("composed")
    return ", ".join(facts)


def _labelled(label: str, text: str | None) -> Iterator[str]:
    """A text beside its label, wrapped so that it stays clear of the labels; nothing if empty."""
    if not text:
        return
    for paragraph in text.strip().split("\n"):
        lines = textwrap.wrap(paragraph, WIDTH - _LABEL_WIDTH, replace_whitespace=False)
        for line in lines or [""]:
            yield f"{label:<{_LABEL_WIDTH}}{line}"
            label = ""


def body_text(body: Json) -> str:
    """A request as it is sent, as indented JSON."""
    text = json.dumps(body, indent=2, ensure_ascii=False)
    return _ENCODED_DATA.sub(lambda data: f"[{len(data[0]):,} characters]", text)


def message_text(message: Message) -> str:
    """All that a message holds: its text, its pictures and its tool calls.

    >>> picture = {"type": "image_url", "image_url": {"url": "http://a/b.png"}}
    >>> message_text(Message.parse({"role": "user", "content": [picture]}))
    '[picture: http://a/b.png]'
    """
    lines = [_part_text(part) for part in message.parts]
    lines.append(calls_text(message.tool_calls))
    return "\n".join(filter(None, lines))


def answer_terms(request: Request) -> Iterator[tuple[str, str]]:
    """A label and a text for the tools that a request offers, and for the format that it asks."""
    if request.tools:
        offered = ", ".join(_signature(tool["function"]) for tool in request.tools)
        choice = request.tool_choice
        if isinstance(choice, dict):
            choice = choice["function"]["name"]
        yield "tools", offered if choice is None else f"{offered}; tool_choice: {choice}"
    if request.response_format:
        schema = request.response_format.get("json_schema", {}).get("schema")
        yield "format", json.dumps(schema) if schema else request.response_format["type"]


def _part_text(part: Part) -> str:
    picture = part.picture
    if picture is None:
        return part.text or ""
    if picture.is_inline:
        return f"[picture: {picture.media_type}, {picture.size_bytes:,} bytes]"
    return f"[picture: {picture.url}]"


def _signature(function: Json) -> str:
    """A tool as "name(parameter, ...)", from its JSON schema."""
    schema = function.get("parameters")
    parameters = schema.get("properties", {}) if isinstance(schema, dict) else {}
    return f"{function['name']}({', '.join(parameters)})"
