"""Calling the model that judges a run's answers, once for each thing that it is asked."""

import asyncio
import hashlib
import json
from collections import defaultdict

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.records import JudgementRecord
from thinkclock.core.reply import Reply
from thinkclock.core.tasks import JUDGE_PREFIX, FinalAnswer, Grade, Task, UngradedError
from thinkclock.models.protocol import Call, Control, Model, ModelError, is_bad_request
from thinkclock.models.providers import ModelSpec
from thinkclock.run.failures import Retries, error_text
from thinkclock.run.log import Log
from thinkclock.tasks.graders.judge import judge_request, read_judgement
from thinkclock.thinking.loop import Limits, LoopSettings, ThinkingLoop

_FAILURES_TO_GIVE_UP = 8
"""After this many in a row a judge is taken to be down, and this command calls it no more."""
_EMBEDDED_BUDGET = Budget(512)
_EMBEDDED_LIMITS = Limits(Control.CUT, answer_tokens=256)
"""The embedded engine has no limits of its own, short of its context."""


class Judge:
    """A model that says whether answers are right. Whoever makes one closes it.

    Args:
        name: `judge:PROVIDER:NAME`.
        base_url: Its server, if not the provider's usual one.
        rubric: What makes a reply pass, if not the usual.
    """

    def __init__(self, name: str, base_url: str | None, rubric: str | None) -> None:
        self._name = name
        self._rubric = rubric
        try:
            self._spec = ModelSpec(name.removeprefix(JUDGE_PREFIX), base_url)
            self._preview = self._spec.previewer()
        except InputError as error:
            raise _about_the_judge(error) from None
        self._model: Model | None = None
        self._being_asked: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures_in_a_row = 0
        self._last_failure = ""

    def check(self, task: Task) -> None:
        """Raise ModelError if it could not be shown a task, such as one with pictures."""
        request = judge_request(FinalAnswer(""), task, self._rubric)
        if not request.is_plain_text:
            self._preview(Call(request))

    async def grade(self, answer: FinalAnswer, task: Task, log: Log) -> Grade:
        """Its verdict, from the run's log if it has given one. Raises UngradedError if it fails."""
        request = judge_request(answer, task, self._rubric)
        asked = json.dumps([self._name, request.messages])
        digest = hashlib.sha256(asked.encode()).hexdigest()
        # Several budgets often give the same answer. The first asks, and the others wait for it.
        async with self._being_asked[digest]:
            if digest not in log.run.judgements:
                grade = await self._ask(request, answer)
                log.append(JudgementRecord(digest, grade.correct, grade.reason))
        judgement = log.run.judgements[digest]
        return Grade(judgement.correct, reason=judgement.reason)

    async def aclose(self) -> None:
        """Release its model, if it was ever called."""
        if self._model is not None:
            await self._model.aclose()

    async def _ask(self, request: Request, answer: FinalAnswer) -> Grade:
        if self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            raise UngradedError(self._last_failure)
        try:
            reply = await Retries().run(lambda: self._reply_to(request))
        except ModelError as error:
            self._last_failure = f"the judge failed: {error_text(error)}"
            if not is_bad_request(error):
                self._failures_in_a_row += 1
            raise UngradedError(self._last_failure) from None
        except InputError as error:  # its key was refused, or its weights cannot be loaded
            self._last_failure = f"the judge failed: {_about_the_judge(error)}"
            self._failures_in_a_row = _FAILURES_TO_GIVE_UP
            raise UngradedError(self._last_failure) from None

        self._failures_in_a_row = 0
        grade = read_judgement(reply.answer, answer)
        if grade is None or reply.finish == "length":
            raise UngradedError(f"the judge gave no clear verdict: {quoted(reply.answer, 100)}")
        return grade

    async def _reply_to(self, request: Request) -> Reply:
        if self._model is None:
            self._model = self._spec.open()
        if self._spec.embedded:
            return await _EMBEDDED_LIMITS.loop(self._model, request, _EMBEDDED_BUDGET).run()
        return await ThinkingLoop(self._model, request, LoopSettings(default_thinking=True)).run()


def _about_the_judge(error: InputError) -> InputError:
    """An error about a model's settings, with the names that those have for a judge."""
    message = str(error).replace("`model`", "`grader`").replace("`base_url`", "`judge_base_url`")
    return InputError(message)
