"""Traces, tasks and replies as the records that store them, and back."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from thinkclock.core.records import (
    SequelRecord,
    TaskRecord,
    ToolCallRecord,
    TracePrefix,
    TraceRecord,
)
from thinkclock.core.requests import Request
from thinkclock.core.tasks import Task
from thinkclock.core.traces import Chunk, Sequel, Trace, split_into_lines
from thinkclock.core.usage import End, PromptCounts

_MICROSECONDS = 1_000_000
_NUMBER = np.dtype("<i4")


def pack_chunks(chunks: Sequence[Chunk]) -> bytes:
    """All that chunks hold apart from their text, in about two bytes each.

    The layout is three rows of little-endian 32-bit integers, compressed by zlib: each chunk's
    characters, its tokens, and the microseconds since the chunk before it.
    """
    characters = [len(chunk.text) for chunk in chunks]
    tokens = np.diff([0, *(chunk.tokens for chunk in chunks)])
    # Rounded before they are differenced, so that the rounding does not add up along the trace.
    gaps = np.diff([0, *(round(chunk.at_s * _MICROSECONDS) for chunk in chunks)])
    return zlib.compress(np.array([characters, tokens, gaps], dtype=_NUMBER).tobytes())


def unpack_chunks(text: str, packed: bytes) -> list[Chunk]:
    """The chunks of a text again, from what `pack_chunks` made of them."""
    rows = np.frombuffer(zlib.decompress(packed), dtype=_NUMBER).reshape(3, -1)
    ends, tokens, microseconds = rows.cumsum(axis=1, dtype=np.int64).tolist()
    texts = [text[start:end] for start, end in pairwise([0, *ends])]
    times_s = [each / _MICROSECONDS for each in microseconds]
    return list(map(Chunk, texts, tokens, times_s))


def trace_of(record: TraceRecord) -> Trace:
    """A stored trace, ready to be replayed."""
    prompt = PromptCounts(record.prompt_tokens, record.cached_tokens)
    trace = Trace(estimated=record.estimated, prompt=prompt)
    for chunk in unpack_chunks(record.text, record.chunks):
        # An older release stored chunks as they came, with the ends of steps inside them.
        for text, tokens in split_into_lines(chunk.text, chunk.tokens - trace.tokens):
            trace.add(text, tokens, chunk.at_s)
    stored = record.sequel
    if stored is not None:
        end = End(
            finish=stored.finish,
            prompt_tokens=stored.prompt_tokens,
            cached_tokens=stored.cached_tokens,
            thinking_tokens=stored.thinking_tokens,
            output_tokens=stored.output_tokens,
        )
        trace.sequel = Sequel(
            stored.answer, stored.fields, stored.first_answer_seconds, stored.seconds, end
        )
    return trace


def prefix_record(shared: TraceRecord, replayed: Trace) -> TracePrefix:
    """What a trial keeps of the start of a shared trace, in place of a copy."""
    return TracePrefix(
        started_at=shared.started_at,
        characters=len(replayed.text),
        seconds=replayed.chunks[-1].at_s if replayed.chunks else 0.0,
    )


def sequel_record(sequel: Sequel) -> SequelRecord:
    """What followed a trace, as it is stored."""
    return SequelRecord(
        answer=sequel.answer,
        fields=sequel.fields,
        finish=sequel.end.finish,
        prompt_tokens=sequel.end.prompt_tokens,
        cached_tokens=sequel.end.cached_tokens,
        thinking_tokens=sequel.end.thinking_tokens,
        output_tokens=sequel.end.output_tokens,
        first_answer_seconds=sequel.first_answer_s,
        seconds=sequel.seconds,
    )


def task_record(task: Task) -> TaskRecord:
    """A task, as it is stored."""
    request = task.request
    return TaskRecord(
        id=task.id,
        messages=list(request.messages),
        tools=None if request.tools is None else list(request.tools),
        tool_choice=request.tool_choice,
        response_format=request.response_format,
        answer=task.answer,
        scenario=task.scenario,
        deadline_s=task.deadline_s,
        tool_calls=tuple(map(ToolCallRecord.of_call, task.tool_calls)),
        choices=task.choices,
        answer_is_list=task.answer_is_list,
        grader=task.grader,
    )


def task_of(record: TaskRecord) -> Task:
    """A stored task."""
    request = Request(record.messages, record.tools, record.tool_choice, record.response_format)
    return Task(
        id=record.id,
        request=request,
        answer=record.answer,
        scenario=record.scenario,
        deadline_s=record.deadline_s,
        tool_calls=tuple(call.as_call() for call in record.tool_calls),
        choices=record.choices,
        answer_is_list=record.answer_is_list,
        grader=record.grader,
    )
