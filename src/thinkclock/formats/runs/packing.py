"""Converts between a run's lines of JSON, its records, and the traces and tasks that they store.

Lines of an older format are upgraded as they are read, and never rewritten. A resumed run keeps
its old lines and gains new ones, so no kill can leave it half migrated.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from thinkclock.core.chat import Json, Request
from thinkclock.core.records import (
    Record,
    SequelRecord,
    TaskRecord,
    ToolCallRecord,
    TracePrefix,
    TraceRecord,
)
from thinkclock.core.reply import Chunk, End, PromptCounts, Sequel, Trace, split_into_lines
from thinkclock.core.tasks import Task, is_list_of_texts

_MICROSECONDS = 1_000_000
_NUMBER = np.dtype("<i4")

DAMAGE = (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError)
"""What reading a line raises if the line is not one that thinkclock wrote."""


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
    """The stored form of the answer that followed a trace."""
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
        row=dict(task.row) or None,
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
        row=record.row or {},
    )


def encode_line(record: Record | TaskRecord) -> bytes:
    """A record as one line."""
    # A server may send half a surrogate pair, which msgspec's own encoder refuses and UTF-8 does
    # not have. Written with a backslash it is a JSON escape, and is read back as it was.
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
    return f"{text}\n".encode(errors="backslashreplace")


def decode_log_line(line: bytes) -> Record:
    """A line of the log, checked against its declaration."""
    record: Record = msgspec.convert(_upgraded_log_line(json.loads(line)), Record)
    return record


def decode_task_line(line: bytes) -> TaskRecord:
    """A stored task, checked against its declaration."""
    return msgspec.convert(_upgraded_task_line(json.loads(line)), TaskRecord)


def whole_lines(path: Path) -> Iterator[bytes]:
    """A file's lines, one at a time. A last one with no end was cut short, or is being written."""
    with path.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):
                yield line


def _upgraded_log_line(line: Json) -> Json:
    """A line of the log in today's layout, whichever version wrote it."""
    if "pieces" in line:
        return _packed_trace(line)
    if line["type"] == "trial" and "played_clock" in line:
        return line | {"type": "episode"}
    if line["type"] == "trial" and "correct" in line:
        # Version 1 graded each trial as it came, and stored the verdict within it.
        verdict = {name: line.get(name) for name in ("correct", "answered", "grader_error")}
        return line | {"verdict": verdict}
    return line


def _upgraded_task_line(line: Json) -> Json:
    """A stored task in today's layout. Version 1 had a prompt, and the messages before it."""
    if "prompt" not in line:
        return line
    messages = [*line["context"], {"role": "user", "content": line["prompt"]}]
    return line | {"messages": messages, "answer_is_list": is_list_of_texts(line["answer"])}


def _packed_trace(line: Json) -> Json:
    """Upgrade a version 1 trace, which listed chunks as (text, total tokens, total seconds)."""
    chunks = [Chunk(*piece) for piece in line["pieces"]]
    return line | {
        "text": "".join(chunk.text for chunk in chunks),
        "tokens": chunks[-1].tokens if chunks else 0,
        "chunks": pack_chunks(chunks),
    }
