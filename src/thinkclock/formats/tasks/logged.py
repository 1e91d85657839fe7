"""Tasks from the proxy's request log: a seeded sample of the real requests."""

import hashlib
import json
from collections import Counter
from typing import NamedTuple

from msgspec import UNSET

from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, counted
from thinkclock.core.notices import Notice
from thinkclock.core.policy import UNNAMED_SCENARIO
from thinkclock.core.records import LoggedRequest
from thinkclock.core.tasks import Task
from thinkclock.formats.request_log import RequestLog
from thinkclock.formats.tasks import TaskFile
from thinkclock.formats.tasks.rows import RowError, check_answer_fields, checked_messages


class _Candidate(NamedTuple):
    """A distinct logged request. `rank` is its seeded hash, by which the sample is ordered."""

    rank: bytes
    line: int
    id: str
    logged: LoggedRequest


def sample_of(log: RequestLog, count: int, seed: int) -> TaskFile:
    """Up to `count` distinct requests, as tasks. If some have right answers, it takes only those.

    Each is ranked by a hash of the seed and itself. So a larger sample holds the smaller, and a
    run can be extended though the log has grown.
    """
    candidates = _distinct(log, seed)
    if not candidates:
        raise InputError(
            f"`tasks`: {log.name} holds no prompts; serve with `log_bodies=True` to keep them."
        )
    with_gold = [each for each in candidates if _gold(each.logged) is not None]
    gold_note = "The replies that were served are not taken as gold."
    if with_gold:
        without_gold = len(candidates) - len(with_gold)
        candidates = with_gold
        gold_note = f"They have right answers; {without_gold:,} that have none are left out."
    has_scenarios = any(each.logged.scenario for each in candidates)
    tasks: list[Task] = []
    unusable = []
    for candidate in sorted(candidates):
        if len(tasks) == count:
            break
        try:
            tasks.append(_task(candidate, log.name, has_scenarios))
        except RowError as error:
            unusable.append(f"line {candidate.line}: {error}")
    if not tasks:
        raise InputError(f"`tasks`: no request in {log.name} can be measured; at {unusable[0]}.")

    warnings = list(log.warnings)
    if unusable:
        warnings.append(
            Notice("requests_unusable", file=log.name, requests=len(unusable), first=unusable[0])
        )
    note = (
        f"A sample of {len(tasks):,} of the {counted(len(candidates), 'distinct request')} in "
        f"{log.name}, by seed {seed}. {gold_note}"
    )
    return TaskFile(tasks, True, [note, *log.models_note], warnings)


def _distinct(log: RequestLog, seed: int) -> list[_Candidate]:
    """The first of each set of equal requests. Callers choose the ids, and may repeat them."""
    candidates: dict[bytes, _Candidate] = {}
    uses: Counter[str] = Counter()
    for line, logged in log.requests.items():
        if logged.request is None:
            continue
        content = json.dumps([seed, logged.scenario, logged.request], sort_keys=True)
        rank = hashlib.sha256(content.encode()).digest()
        if rank in candidates:
            if _gold(logged) is not None:
                candidates[rank] = candidates[rank]._replace(logged=logged)
            continue
        uses[logged.id] += 1
        task_id = logged.id if uses[logged.id] == 1 else f"{logged.id} #{uses[logged.id]}"
        candidates[rank] = _Candidate(rank, line, task_id, logged)
    return list(candidates.values())


def _gold(logged: LoggedRequest) -> str | None:
    """A request's right answer as a text, if it has been given one."""
    if logged.answer in (UNSET, None, ""):
        return None
    answer = logged.answer
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _task(candidate: _Candidate, file: str, has_scenarios: bool) -> Task:
    """A logged request as a task. Raises RowError if it cannot be sent again."""
    fields = dict(candidate.logged.request or {})
    messages = checked_messages(fields.pop("messages", None))
    if messages[-1].role == "assistant":
        raise RowError("it ends with the start of the assistant's own reply")
    request = Request.of_fields([message.written for message in messages], fields)
    check_answer_fields(request)
    scenario = candidate.logged.scenario or (UNNAMED_SCENARIO if has_scenarios else None)
    place = f"{file}, line {candidate.line}"
    return Task(candidate.id, request, _gold(candidate.logged), scenario=scenario, place=place)
