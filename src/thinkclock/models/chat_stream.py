"""A Chat Completions stream, from its connection to its events.

This is where most of a served token's CPU goes. So it uses aiohttp, whose parser is in C, and
msgspec, in place of OpenAI's SDK.
"""

import asyncio
import errno
import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import repeat
from typing import Any, Protocol, runtime_checkable
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import msgspec
from aiohttp.typedefs import LooseHeaders

from thinkclock.core.chat import Json
from thinkclock.core.reply import End, Identity
from thinkclock.models import signed_thinking
from thinkclock.models.keys import SHORTEST_KEY
from thinkclock.models.protocol import (
    TIMEOUT_S,
    Answer,
    Event,
    ModelError,
    OutOfFiles,
    Thinking,
    ended_early,
    server_error,
    unusable_reply,
    with_counts,
)
from thinkclock.models.tags import Splitter, without_padding
from thinkclock.models.usage import PROMPT_DETAILS, end_of, prompt_counts

OPENAI_STYLE_APIS: tuple[str, ...] = ("chat", "responses", "messages")
"""vLLM, llama.cpp and Ollama have all three. Other servers have at least the first."""

_KEEP_ALIVE_S = 4
"""Under uvicorn's 5 s, so that a connection is not reused just as vLLM closes it."""
_LAST_BYTES_S = 0.02
"""How long the end of a response is waited for after `[DONE]`, which it follows at once."""
_MOST_EVENT_BYTES = 16 * 1024 * 1024
"""Far more than a whole reply in one event, and so a sign of something that is no stream."""
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)

_READ_HERE = {"role", "content", "reasoning", "reasoning_content", signed_thinking.FIELD}
"""The fields of a delta that are not passed on with the answer."""
_STARTS_THE_ANSWER = {"tool_calls", "function_call", "refusal", "audio"}
"""The delta fields that mean the answer has begun. Any other may come during the thinking."""
_INVALID = (400, "invalid_prompt", "context_length_exceeded")
_GAVE_UP = ("insufficient_system_resource", "aborted", "abort", "error")
"""The finish reasons with which a server drops a reply half done."""


class Refused(Exception):
    """A server's reply with an error status.

    Attributes:
        status: That status.
        text: All of its body, which may repeat the request or the key.
        error: The same, as it may be shown.
    """

    def __init__(self, status: int, text: str, error: ModelError) -> None:
        super().__init__(status)
        self.status = status
        self.text = text
        self.error = error


class Client:
    """The connections to one server.

    Args:
        base_url: The server's address.
        headers: What every request carries.
        key: The key among those, to be kept out of errors.
    """

    def __init__(self, base_url: str, headers: Mapping[str, str], key: str | None) -> None:
        self.base_url = base_url.rstrip("/")
        self._headers = {"content-type": "application/json", **headers}
        self._key = key
        # The same certificates as the providers' SDKs trust.
        self._tls = httpx2.create_ssl_context() if base_url.startswith("https") else True
        self._session: aiohttp.ClientSession | None = None

    def url_of(self, route: str) -> str:
        """The address of a route, such as `/responses`."""
        return self.base_url + route

    async def post(self, url: str, body: Json) -> Any:
        """The JSON of a whole reply; None if it is not JSON. Raises Refused."""
        async with await self.open(url, body, {}) as response:
            return _json_or_none(await response.read())

    async def open(
        self, url: str, body: Json, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """A response whose body has yet to be read. Leaving it early hangs up. Raises Refused."""
        response = await self.send(url, msgspec.json.encode(body, enc_hook=_as_builtin), headers)
        if response.ok:
            return response
        async with response:
            raise await self.refusal(response)

    async def send(self, url: str, content: bytes, headers: LooseHeaders) -> aiohttp.ClientResponse:
        """The response to some bytes, whatever its status, with its body yet to be read."""
        if self._session is None:
            self._session = self._new_session()  # now that there is an event loop
        return await self._session.post(url, data=content, headers=headers)

    async def refusal(self, response: aiohttp.ClientResponse) -> Refused:
        """Read a response that has an error status."""
        text = (await response.read()).decode(errors="replace")
        message = f"Error code: {response.status} - {text}"
        code = _error_in(_json_or_none(text)).get("code")
        error = server_error(message, self._key, response.status, response.headers, code)
        return Refused(response.status, text, error)

    def without_key(self, received: bytes) -> bytes:
        """What a server sent, with the key blotted out if it quotes that."""
        if self._key is None or len(self._key) < SHORTEST_KEY:
            return received
        return received.replace(self._key.encode(), b"[key]")

    async def events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[list[Json], None]:
        """The JSON of a stream's events: each time, all those that have come."""
        reader = EventReader()
        while not reader.is_done and (received := await response.content.readany()):
            events = reader.feed(received)
            for count, event in enumerate(events):
                if event.get("error"):
                    yield events[:count]
                    raise self.error_amid_stream(event)
            yield events
        # Only a connection that is read to its end can be used again.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LAST_BYTES_S):
                await response.content.read()

    async def aclose(self) -> None:
        """Close the connections. A later call opens new ones."""
        if self._session is not None:
            session, self._session = self._session, None
            await session.close()

    @contextmanager
    def as_model_errors(self) -> Iterator[None]:
        """Turn a refusal or a failed connection in the block into a ModelError."""
        try:
            yield
        except Refused as refused:
            raise refused.error from None
        except TimeoutError:
            raise ModelError("Request timed out.") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _OUT_OF_FILES:
                raise OutOfFiles from None
            raise ModelError("Connection error.") from None

    def _new_session(self) -> aiohttp.ClientSession:
        # aiohttp's own `trust_env` looks these up in a thread for every request.
        address = urlsplit(self.base_url)
        proxies = {} if proxy_bypass(address.netloc) else getproxies()
        proxy = proxies.get(address.scheme) or proxies.get("all")
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=self._tls),
            headers=self._headers,
            proxy=proxy,
            timeout=aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def error_amid_stream(self, event: Json) -> ModelError:
        """The error that an event of a stream reports."""
        error = _error_in(event)
        message = str(error.get("message") or "An error occurred during streaming")
        code = error.get("code")
        # Some requests are refused only once their stream has begun. Trying again would not help.
        is_invalid = code in _INVALID or error.get("type") == "invalid_request_error"
        status = 400 if is_invalid else None
        return server_error(message, self._key, status, {}, code)


@runtime_checkable
class HasServer(Protocol):
    """A model to whose server a caller's request can be passed as it is.

    Attributes:
        name: The server's name for the model.
        apis: Those that the server may speak. It surely speaks the first.
        client: The connections to it.
    """

    name: str
    apis: tuple[str, ...]
    client: Client


class EventReader:
    """Splits a stream of server-sent events, however its bytes are cut, and parses their data.

    Attributes:
        is_done: Whether `[DONE]` has come, after which nothing is read.

    >>> reader = EventReader()
    >>> reader.feed(b': ping\\r\\n\\r\\ndata: {"a":\\ndata: 1}\\n')
    []
    >>> reader.feed(b"\\ndata: [DONE]\\n\\n")
    [{'a': 1}]
    """

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._data = b""
        self.is_done = False

    def feed(self, received: bytes) -> list[Json]:
        """The events that these bytes complete. Raises ValueError if one is not JSON."""
        lines = (self._unfinished_line + received).split(b"\n")
        self._unfinished_line = lines.pop()
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif self._data and line in (b"", b"\r"):
                data, self._data = self._data.strip(), b""
                if data.startswith(b"[DONE]"):
                    self.is_done = True
                    break
                if data:
                    events.append(_parsed(data))
        if len(self._unfinished_line) + len(self._data) > _MOST_EVENT_BYTES:
            raise ValueError("An event does not end.")
        return events


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # Python servers write a logprob of -Infinity, and half of a surrogate pair.
        return json.loads(data)


def _json_or_none(content: bytes | str) -> Any:
    try:
        return msgspec.json.decode(content)
    except ValueError:
        return None


def _error_in(body: object) -> Json:
    """The object that describes an error. Most servers put it under `error`."""
    error = body.get("error", body) if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _as_builtin(value: object) -> object:
    """A value of a subclass, such as NumPy's float64, in a form that msgspec writes."""
    return json.loads(json.dumps(value))


class ChunkReader:
    """Reads the chunks of one reply, in order.

    Args:
        prefill: The start of the assistant's message that was sent, which a server may repeat.
        stoppable: Whether the server was asked to let this thinking be stopped.
        is_brief: As in `Call`.
        may_hang_up: Whether its reader may leave amid the answer, and so needs `Answer.so_far`.
        passes_logprobs: Whether the caller has asked for the tokens' probabilities too.
        needs_finish_reason: Whether a reply without one is broken, whatever else came.
    """

    def __init__(
        self,
        prefill: str,
        *,
        stoppable: bool,
        needs_finish_reason: bool,
        is_brief: bool = False,
        may_hang_up: bool = False,
        passes_logprobs: bool = False,
    ) -> None:
        self._stoppable = stoppable
        self._is_brief = is_brief
        self._may_hang_up = may_hang_up or is_brief
        self._passes_logprobs = passes_logprobs
        self._logprobs: list[tuple[float, str]] = []
        self._identity = Identity()
        self._needs_finish_reason = needs_finish_reason
        self._echo = _Echo(prefill)
        self._splitter = Splitter()
        self._has_thought = False
        self._answering = False
        self._early_fields: list[Json] = []
        self._calls = _CallDeltas()
        self._detail_pieces: list[Json] = []
        self._counted_tokens = 0
        self._counted_thinking = 0
        self._padding_tokens = 0
        self._awaits_answer_after_tag = False
        self._usage: Json = {}
        self._finish: str | None = None
        self._last_was_usage_alone = False

    def read(self, chunk: Any) -> list[Event]:
        """The events in one chunk."""
        choices = chunk.get("choices") or []
        if chunk.get("usage"):
            self._take_usage(chunk["usage"])
        self._last_was_usage_alone = bool(chunk.get("usage")) and not choices
        if self._has_thought and len(choices) == 1 and (text := _only_thinking(choices[0])):
            # Nearly every chunk is of this kind, so it skips all that cannot apply to it.
            tokens = self._thinking_among(self._new_tokens(chunk), chunk)
            return [*self._thinking_events(text, tokens, chunk)]
        self._identity = self._identity.updated(chunk.get("model"), chunk.get("system_fingerprint"))
        events: list[Event] = []
        for choice in choices:
            if choice.get("finish_reason"):
                self._finish = choice["finish_reason"]
            events += self._read_choice(choice, chunk)
            if self._is_brief:
                self._logprobs += _logprobs_of(choice)
        if self._may_hang_up:
            return with_counts(events, self._end(self._usage_so_far(chunk)))
        return events

    def end(self) -> list[Event]:
        """The last events, once the stream has closed. A reply that is not whole raises."""
        if self._finish in _GAVE_UP:
            raise ModelError(f"The server gave up on the reply ({self._finish}).", 503)
        if not self._is_whole():
            raise ended_early()
        if self._calls.nameless and self._finish != "length":
            raise unusable_reply("tool_call_without_name")
        events: list[Event] = [*self._splitter.feed(self._echo.held), *self._splitter.flush()]
        # After thinking, held fields would pass for an answer, and none would be forced.
        if not self._has_thought:
            events += self._release_early_fields()
        if self._answering:
            events += self._release_details()
        return [*events, self._end(self._usage)]

    @property
    def has_finished(self) -> bool:
        """Whether a finish reason has come."""
        return self._finish is not None

    def so_far(self) -> End:
        """What its End would say if the reply ended here."""
        return self._end(self._usage)

    def _take_usage(self, usage: Json) -> None:
        # vLLM gives the cached tokens in its first and last chunks, and in none between.
        usage[PROMPT_DETAILS] = usage.get(PROMPT_DETAILS) or self._usage.get(PROMPT_DETAILS)
        self._usage = usage

    def _usage_so_far(self, chunk: Json) -> Json:
        """The running counts as of a chunk; empty if the server keeps none."""
        return self._usage if chunk.get("usage") else _usage_in_timings(chunk)

    def _end(self, usage: Json) -> End:
        end = end_of(usage, self._finish or "stop")
        if end.thinking_tokens and end.thinking_tokens == self._padding_tokens:
            # vLLM counts the blank line in an empty thinking block as thinking.
            end = replace(end, thinking_tokens=0)
        return replace(
            end,
            logprobs=tuple(logprob for logprob, _ in self._logprobs),
            token_texts=tuple(text for _, text in self._logprobs),
            identity=self._identity,
        )

    def _is_whole(self) -> bool:
        """Whether the stream ended properly, rather than being cut off."""
        if self._finish:
            return True
        # A few servers name no reason, and end on a chunk that holds only the usage. Usage beside
        # a delta proves nothing: vLLM sends it with every one.
        return self._last_was_usage_alone and not self._needs_finish_reason

    def _read_choice(self, choice: Json, chunk: Json) -> list[Event]:
        """The events for one choice of a chunk: its thinking, answer text and other fields."""
        # A raw completion has text where a chat has a delta.
        delta = choice.get("delta") or {"content": choice.get("text")}
        thinking, content = _thinking_and_content(delta)
        text = self._echo.remove_from(content)
        fields = {name: delta[name] for name in delta if delta[name] and name not in _READ_HERE}
        if self._passes_logprobs and choice.get("logprobs"):
            fields["logprobs"] = choice["logprobs"]
        if calls := self._calls.mended(fields.pop("tool_calls", [])):
            fields["tool_calls"] = calls
        self._detail_pieces += delta.get(signed_thinking.FIELD) or ()

        events = self._text_events(thinking, text, chunk)
        if events and isinstance(events[0], Thinking) and not self._has_thought:
            self._has_thought = True
            events[0] = replace(events[0], prompt=prompt_counts(self._usage_so_far(chunk)))
        has_answer_text = any(isinstance(event, Answer) for event in events)
        if has_answer_text or fields.keys() & _STARTS_THE_ANSWER:
            self._answering = True

        if not self._answering:
            # Fields that come beside thinking describe it, and are dropped. Others wait, since
            # an Answer would tell the reader that the thinking is over.
            if fields and not thinking and not text:
                self._early_fields.append(fields)
            return events
        events += self._release_early_fields()
        if fields:
            already_counted = bool(thinking or text)
            events.append(Answer("", 0 if already_counted else self._new_tokens(chunk), fields))
        return events

    def _text_events(self, thinking: str, text: str, chunk: Json) -> list[Event]:
        """The events for a delta's own thinking, and for its content, which may hold more."""
        if not thinking and not text:
            return []
        tokens = self._new_tokens(chunk)
        events: list[Event] = []
        if thinking:
            thinking_tokens = self._thinking_among(tokens, chunk)
            events += self._thinking_events(thinking, thinking_tokens, chunk)
            if tokens is not None and thinking_tokens is not None:
                tokens -= thinking_tokens
        if self._awaits_answer_after_tag:
            text, tokens = without_padding(text, tokens)
        if text:
            self._awaits_answer_after_tag = False
            events += self._splitter.feed(text, tokens)
        return events

    def _thinking_events(self, thinking: str, tokens: int | None, chunk: Json) -> list[Thinking]:
        """Thinking that the server's parser has taken out of its tags.

        The parser leaves the line breaks that pad the tags. If those were kept, a thought that is
        handed back would be padded twice, and would miss the prefix cache from its first token.
        """
        self._awaits_answer_after_tag = not self._answering
        if not self._has_thought:
            if not thinking.strip("\n"):
                self._padding_tokens += tokens or 0
            thinking, tokens = without_padding(thinking, tokens)
        handle = chunk.get("id") if self._stoppable else None
        return [Thinking(thinking, tokens, handle)] if thinking else []

    def _thinking_among(self, tokens: int | None, chunk: Json) -> int | None:
        """How many of a chunk's tokens are thinking, and not a tag or the start of the answer."""
        details = (chunk.get("usage") or {}).get("completion_tokens_details") or {}
        total: int = details.get("reasoning_tokens") or 0
        new_thinking = total - self._counted_thinking
        self._counted_thinking = total
        if tokens is None or new_thinking <= 0:
            return tokens
        return min(tokens, new_thinking)

    def _release_early_fields(self) -> list[Answer]:
        """Emit the fields that were held back because they came before the answer began."""
        events = [Answer("", 0, fields) for fields in self._early_fields]
        self._early_fields.clear()
        return events

    def _release_details(self) -> list[Answer]:
        """The signed thinking, joined. It is emitted last, since its signature may arrive last."""
        if not self._detail_pieces:
            return []
        return [Answer("", 0, {signed_thinking.FIELD: signed_thinking.joined(self._detail_pieces)})]

    def _new_tokens(self, chunk: Json) -> int | None:
        """The tokens since the last chunk, on servers that keep a running count."""
        total: int | None = (chunk.get("timings") or {}).get("predicted_n")  # llama.cpp
        # Usage that first comes with the finish reason is the reply's total, not a running count.
        is_running_count = self._counted_tokens > 0 or not self._finish
        if total is None and is_running_count:
            total = (chunk.get("usage") or {}).get("completion_tokens")  # vLLM
        if total is None:
            return None
        new_tokens = total - self._counted_tokens
        self._counted_tokens = total
        return new_tokens


class _Echo:
    """Removes the prefill from the start of a reply, where llama.cpp repeats it."""

    def __init__(self, prefill: str) -> None:
        self._expected = prefill.rstrip()
        self.held = ""
        """The text so far, while it could still turn out to be the prefill."""

    def remove_from(self, text: str) -> str:
        """The part of a chunk's text that is new, as far as that is known yet."""
        expected = self._expected
        if not expected:
            return text
        self.held += text
        if len(self.held) < len(expected) and expected.startswith(self.held):
            return ""
        text = self.held
        self.held = ""
        self._expected = ""
        if text.startswith(expected):
            return text.removeprefix(expected).lstrip("\n")
        return text


def _only_thinking(choice: Json) -> str | None:
    """The text of a choice that has thinking, and nothing else."""
    delta = choice.get("delta")
    if not delta or len(delta) != 1 or choice.get("finish_reason") or choice.get("logprobs"):
        return None
    text: str | None = delta.get("reasoning") or delta.get("reasoning_content")
    return text


def _thinking_and_content(delta: Json) -> tuple[str, str]:
    thinking = delta.get("reasoning") or delta.get("reasoning_content") or ""
    content = delta.get("content") or ""
    if isinstance(content, str):
        return thinking, content
    # Mistral's content is a list of parts, and one of thinking is a list of parts itself.
    for part in content:
        if part["type"] == "thinking":
            thinking += _text_in(part["thinking"])
    return thinking, _text_in(content)


def _text_in(parts: str | list[Json]) -> str:
    return parts if isinstance(parts, str) else "".join(part.get("text", "") for part in parts)


def _logprobs_of(choice: Json) -> list[tuple[float, str]]:
    """The logprob and text of a chunk's tokens. Raw completions and chats use different keys."""
    logprobs = choice.get("logprobs") or {}
    if "token_logprobs" in logprobs:
        texts = logprobs.get("tokens") or repeat("")
        return list(zip(logprobs["token_logprobs"], texts, strict=False))
    return [(token["logprob"], token.get("token") or "") for token in logprobs.get("content") or ()]


def _usage_in_timings(chunk: Json) -> Json:
    """The running counts of llama.cpp, as a `usage` object; empty for any other server."""
    timings = chunk.get("timings")
    if not timings:
        return {}
    cached_tokens = timings.get("cache_n", 0)
    return {
        "prompt_tokens": timings["prompt_n"] + cached_tokens,
        PROMPT_DETAILS: {"cached_tokens": cached_tokens},
        "completion_tokens": timings["predicted_n"],
    }


class _CallDeltas:
    """Normalises one reply's tool call deltas, so that OpenAI's SDK can join them.

    Some servers give no index, start it at 1, or repeat a call's id and name in every delta.
    Others name the function only in the second.

    Attributes:
        nameless: The first delta of each call whose function is yet to be named, by its index.
    """

    def __init__(self) -> None:
        self.nameless: dict[object, Json] = {}
        self._openings: list[Json] = []
        """For each call, the fields that it has been given once, and may not be given again."""
        self._index_of: dict[object, int] = {}
        """Our index for each of the server's."""

    def mended(self, deltas: list[Json]) -> list[Json]:
        """The items of a chunk's `tool_calls`, as OpenAI would have sent them."""
        return list(filter(None, map(self._mended, deltas)))

    def _mended(self, delta: Json) -> Json | None:
        if "function" in delta:
            delta = delta | {"function": _with_arguments_as_text(delta["function"] or {})}
        theirs = delta.get("index")
        if theirs in self.nameless:
            delta = _continued(self.nameless.pop(theirs), delta)
        index = self._index_of.get(theirs)
        if index is None or delta.get("id") not in (None, "", self._openings[index]["id"]):
            if "custom" in delta or delta.get("function", {}).get("name"):
                return self._opened(delta)
            self.nameless[theirs] = delta
            return None

        opening = self._openings[index]
        new = {name: value for name, value in delta.items() if name not in opening}
        opening.update(new)
        if "function" in delta:
            new["function"] = dict(delta["function"])
            if new["function"].get("name") in (None, opening["function"].get("name")):
                new["function"].pop("name", None)
        if "custom" in delta:
            new["custom"] = delta["custom"]  # a tool that takes free text, which comes in pieces
        return new | {"index": index}

    def _opened(self, delta: Json) -> Json:
        """The first delta of a new tool call, with our own index, an id and a type."""
        index = len(self._openings)
        self._index_of[delta.get("index")] = index
        opening = delta | {
            "index": index,
            "id": delta.get("id") or f"call_{index}",
            "type": delta.get("type") or "function",
        }
        self._openings.append(dict(opening))
        return opening


def _continued(first: Json, second: Json) -> Json:
    """Two deltas of one call, as one."""
    delta = first | {name: value for name, value in second.items() if value}
    if "function" in delta:
        pieces = [each.get("function", {}).get("arguments") or "" for each in (first, second)]
        delta["function"] = delta["function"] | {"arguments": "".join(pieces)}
    return delta


def _with_arguments_as_text(function: Json) -> Json:
    if isinstance(function.get("arguments"), dict):
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return function
