"""The proxy's request log, read back: for its deadlines, its speed or its requests."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.notices import Notice
from thinkclock.core.records import (
    FEEDBACK_FORMAT,
    FORMAT,
    INVALID,
    VERSION,
    LoggedFeedback,
    LoggedRequest,
)
from thinkclock.formats.files import form_of, read_text

_TEXT_SUFFIXES = {".json", ".jsonl", ".ndjson", ".log"}
_OPENING_CHARACTERS = 4096


class _Kind(msgspec.Struct):
    """The one key that tells a line of feedback from a request's."""

    format: str


def decode_line(line: str | bytes) -> LoggedRequest | LoggedFeedback:
    """A line of a log. Raises msgspec's errors if it is not whole, or is of another kind."""
    kind = msgspec.json.decode(line, type=_Kind).format
    if kind == FEEDBACK_FORMAT:
        return msgspec.json.decode(line, type=LoggedFeedback)
    if kind != FORMAT:
        raise msgspec.ValidationError(f'its "format" is {quoted(kind)}')
    return msgspec.json.decode(line, type=LoggedRequest)


@dataclass(frozen=True)
class RequestLog:
    """The requests in a log, apart from those that were invalid.

    Attributes:
        name: The file, for messages.
        requests: Each request, by the number of its line.
        warnings: What had to be left out.
    """

    name: str
    requests: dict[int, LoggedRequest]
    warnings: list[Notice]

    def grouped(self, key: Callable[[LoggedRequest], str]) -> dict[str, list[LoggedRequest]]:
        """The requests under each key, in the order of the keys."""
        groups = defaultdict(list)
        for request in self.requests.values():
            groups[key(request)].append(request)
        return dict(sorted(groups.items()))

    @cached_property
    def models(self) -> list[str]:
        """The names of the models that its requests went to."""
        return list(self.grouped(lambda request: str(request.model)))

    @property
    def models_note(self) -> list[str]:
        """A sentence on how to pick one model, if it has several."""
        models = self.models
        if len(models) == 1:
            return []
        return [
            f"{self.name} has the requests of {listed(models)}; for those of one alone, "
            f"write {self.name}#{models[0]}."
        ]


def request_log_at(reference: str) -> RequestLog | None:
    """The log that `PATH` or `PATH#MODEL` names; None if that is no request log."""
    path = Path(reference)
    model = None
    if not os.path.isfile(path) and "#" in reference:
        file, _, model = reference.rpartition("#")
        path = Path(file)
    if not os.path.isfile(path) or not _may_be_log(path):
        return None
    text = read_text(path)
    if not _opens_like_a_log(text):
        return None
    log = _read(text, path)
    return log if model is None else _of_model(log, model)


def _may_be_log(path: Path) -> bool:
    """Whether a file's name could be a request log's, even a rotated one like a.jsonl.1.gz."""
    if form_of(path) in (".parquet", ".xlsx"):
        return False
    suffixes = {suffix.lower().partition("-")[0] for suffix in path.suffixes}
    return not suffixes or bool(suffixes & _TEXT_SUFFIXES)


def _opens_like_a_log(text: str) -> bool:
    """Whether the request log's format tag appears near the start of the text."""
    # Rotation by copying can leave the first line without its start, so the second counts too.
    after_first_line = text.find("\n") + 1
    openings = (text[start : start + _OPENING_CHARACTERS] for start in (0, after_first_line))
    tags = (f'"{FORMAT}"', f'"{FEEDBACK_FORMAT}"')
    return any(tag in opening for opening in openings for tag in tags)


def _read(text: str, path: Path) -> RequestLog:
    """Parse a log. Truncated lines are skipped with a warning, and invalid requests silently."""
    requests = {}
    feedback = []
    torn = []
    for number, line in _lines(text):
        try:
            request = decode_line(line)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{path}, line {number}: not a line of a request log of version {VERSION} "
                f"({error}); keep each request on one line, as it was written."
            ) from None
        except (msgspec.DecodeError, RecursionError):
            torn.append(number)
            continue
        if request.version > VERSION:
            raise InputError(
                f"{path}, line {number} has format version {request.version}, and this release "
                f"reads up to {VERSION}; upgrade thinkclock."
            )
        if isinstance(request, LoggedFeedback):
            feedback.append(request)
        elif request.outcome != INVALID:
            requests[number] = request
    if not requests:
        raise InputError(f"{path} holds no valid request on a line of its own; serve some first.")
    _give_answers(list(requests.values()), feedback)
    warnings = []
    if torn:
        # A proxy may be writing the last line just now, and a full disk may have cut others.
        warnings.append(Notice("broken_log_lines", file=path, count=len(torn), lines=torn))
    return RequestLog(str(path), requests, warnings)


def _give_answers(requests: list[LoggedRequest], feedback: list[LoggedFeedback]) -> None:
    """Give each request the latest right answer that was sent for it."""
    by_id = defaultdict(list)
    for request in sorted(requests, key=lambda each: each.time) if feedback else ():
        for name in filter(None, (request.id, request.reply_id)):
            by_id[name].append(request)
    for each in sorted(feedback, key=lambda each: each.time):
        if each.answer is not None and each.id in by_id:
            request_meant(by_id[each.id], each.time).answer = each.answer


def request_meant(requests: list[LoggedRequest], time: str) -> LoggedRequest:
    """Of the requests with one id, in order of time, the one that feedback at a time is for."""
    return [requests[0], *(each for each in requests if each.time <= time)][-1]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield number, line


def _of_model(log: RequestLog, model: str) -> RequestLog:
    """The log with only one model's requests. Refuses a model that it does not have."""
    if model not in log.models:
        raise InputError(
            f"{log.name} has no request to {quoted(model)}; use one of {listed(log.models)}."
            + suggestion(model, log.models)
        )
    requests = {line: each for line, each in log.requests.items() if each.model == model}
    return RequestLog(log.name, requests, log.warnings)
