"""POST /v1/feedback: what a caller has since learnt of a reply.

It is only checked and logged. `report` joins it to its request, so any replica can take it, however
much later.
"""

import json
from datetime import UTC, datetime

from thinkclock.core.chat import Json
from thinkclock.core.errors import listed, quoted, suggestion
from thinkclock.core.records import LONGEST_ID, LoggedFeedback
from thinkclock.proxy.wires.base import invalid, take

MOST_BYTES = 64 * 1024
_KEYS = ("id", "correct", "score", "answer")


def feedback_in(body: Json) -> LoggedFeedback:
    """The log's line for a request's body. Raises Refusal if that is not as it has to be."""
    for name in body.keys() - _KEYS:
        raise invalid(
            f"Feedback has no key {quoted(name)}; use {listed(_KEYS)}.{suggestion(name, _KEYS)}"
        )
    reply_id = take(body, "id", str)
    if not reply_id or len(reply_id) > LONGEST_ID:
        raise invalid(
            f'"id" must be a reply\'s own id or its X-Request-Id, of at most {LONGEST_ID} '
            "characters."
        )
    correct = take(body, "correct", bool)
    score = take(body, "score", float, int)
    if score is not None and not 0 <= score <= 1:
        raise invalid('"score" must be from 0 to 1; scale it to that.')
    answer = body.get("answer")
    if answer is not None and not isinstance(answer, str):
        answer = json.dumps(answer, ensure_ascii=False)
    if correct is None and score is None and not (answer or "").strip():
        raise invalid('Feedback needs "correct", a "score", or the right "answer".')
    return LoggedFeedback(
        id=reply_id,
        time=datetime.now(UTC).isoformat(timespec="microseconds"),
        correct=correct,
        score=score,
        answer=answer,
    )
