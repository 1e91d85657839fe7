"""JSON and server-sent events over HTTP, at little cost for each event.

Most of a served token's CPU goes on reading it. So this uses aiohttp, whose parser is in C, and
msgspec, in place of a provider's SDK.
"""

import asyncio
import errno
import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import msgspec

from thinkclock.core.chat import Json
from thinkclock.models.protocol import TIMEOUT_S, ModelError, OutOfFiles, server_error

_KEEP_ALIVE_S = 4
"""Under uvicorn's 5 s, so that a connection is not reused just as vLLM closes it."""
_LAST_BYTES_S = 0.02
"""How long the end of a response is waited for after `[DONE]`, which it follows at once."""
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)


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

    async def post(self, url: str, body: Json) -> Any:
        """The JSON of a whole reply; None if it is not JSON. Raises Refused."""
        async with await self.open(url, body, {}) as response:
            return _json_or_none(await response.read())

    async def open(
        self, url: str, body: Json, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """A response whose body has yet to be read. Leaving it early hangs up. Raises Refused."""
        if self._session is None:
            self._session = self._new_session()  # now that there is an event loop
        content = msgspec.json.encode(body, enc_hook=_as_builtin)
        response = await self._session.post(url, data=content, headers=headers)
        if response.ok:
            return response
        async with response:
            text = (await response.read()).decode(errors="replace")
        message = f"Error code: {response.status} - {text}"
        code = _error_in(_json_or_none(text)).get("code")
        error = server_error(message, self._key, response.status, response.headers, code)
        raise Refused(response.status, text, error)

    async def events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[list[Json], None]:
        """The JSON of a stream's events: each time, all those that have come."""
        reader = EventReader()
        while not reader.is_done and (received := await response.content.readany()):
            events = reader.feed(received)
            for count, event in enumerate(events):
                if event.get("error"):
                    yield events[:count]
                    raise self._error_amid_stream(event)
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
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=self._tls),
            headers=self._headers,
            proxy=proxies.get(address.scheme) or proxies.get("all"),
            timeout=aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def _error_amid_stream(self, event: Json) -> ModelError:
        error = _error_in(event)
        message = str(error.get("message") or "An error occurred during streaming")
        return server_error(message, self._key, None, {}, error.get("code"))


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
