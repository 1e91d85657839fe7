"""The proxy's socket, and the server that runs on it."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Literal

import uvicorn
from starlette.types import ASGIApp

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice

_BACKLOG = 2048
"""Connections that may wait to be accepted: enough for a burst at the highest `max_in_flight`."""
_KEEP_ALIVE_S = 75
"""Longer than load balancers' idle timeouts, so that they never reuse a closing connection."""
_MOST_HEADER_BYTES = 64 * 1024
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_FILES_A_REQUEST = 5
"""The sockets of a running request: its client, its call, two probes, and one that waits."""

_log = logging.getLogger("thinkclock")


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """A listening socket. One that other machines can reach is refused without a key."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f'`host="{host}"` is not loopback, so it needs a key; set THINKCLOCK_API_KEY.'
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another `host` or `port`."
        ) from None
    # Otherwise the system holds small chunks back, to send them together.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(host: str, listener: socket.socket) -> str:
    """The base URL that clients of this socket use."""
    if ":" in host:
        host = f"[{host}]"  # IPv6
    port = listener.getsockname()[1]
    return f"http://{host}:{port}/v1"


def raise_file_limit(most_in_flight: int) -> None:
    """Allow this process as many open files as it may have, and warn if those are too few."""
    if sys.platform == "win32":
        return
    import resource

    needed = _FILES_A_REQUEST * most_in_flight
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS calls its hard limit infinite, and refuses that
        wanted = 2 * needed if hard_limit == resource.RLIM_INFINITY else hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limit, wanted), hard_limit))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < needed:
        _log.warning(Notice("few_open_files", limit=limit, needed=needed))


def run_until_interrupted(
    app: ASGIApp,
    listener: socket.socket,
    client_timeout_s: float,
    drain_s: float = 0.0,
    on_drain: Callable[[], None] = lambda: None,
) -> None:
    """Serve until a signal comes, and then until the running requests have ended.

    Args:
        app: What to serve.
        listener: Where.
        client_timeout_s: How long a client may take over its headers, or read nothing.
        drain_s: How long new requests are still taken after SIGTERM, while a load balancer
            takes this process out. Ctrl-C or a second signal skips that.
        on_drain: Is called when that time begins.
    """

    class Server(uvicorn.Server):
        is_draining = False

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if sig != signal.SIGTERM or self.is_draining:
                super().handle_exit(sig, frame)
                return
            self.is_draining = True
            on_drain()
            timer = threading.Timer(drain_s, super().handle_exit, (sig, None))
            timer.daemon = True
            timer.start()

    config = uvicorn.Config(
        app,
        http=_http_protocol(client_timeout_s),
        timeout_keep_alive=_KEEP_ALIVE_S,
        log_level="warning",
        access_log=False,
    )
    with _rare_garbage_collection(), suppress(KeyboardInterrupt):
        Server(config).run([listener])


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Spare the collector all that was imported, and most of the tokens in flight.

    Under load its full passes are otherwise frequent, and their pauses make requests late.
    """
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _http_protocol(client_timeout_s: float) -> type[asyncio.Protocol] | Literal["h11"]:
    """uvicorn's protocol, made to drop stalled clients; or a stock one, if that class has moved."""
    try:
        # uvicorn does not document this class.
        from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
    except ImportError:
        _log.warning(Notice("stalled_clients_kept", version=uvicorn.__version__))
        return "h11"

    class Http(_DropsStalledClients, _DropsEndlessHeaders, HttpToolsProtocol):
        timeout_s = client_timeout_s

    return Http


class _DropsEndlessHeaders(asyncio.Protocol):
    """Resets a connection whose request's headers take too long, or are too large.

    An app cannot do this, since it hears of a request only once those are whole. It is mixed into
    the server's protocol, and uses only its callbacks.
    """

    timeout_s: float
    _connection: asyncio.Transport
    _headers_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None
    """Of the request whose headers are coming; None between those."""
    _open_requests = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._connection = transport
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_expecting_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self._open_requests:
            # Any bytes stop uvicorn's idle timer, even those of a body that has been refused.
            self._expect_headers()
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self._connection.abort()

    def on_message_begin(self) -> None:
        """httptools has read the first byte of a request."""
        super().on_message_begin()  # type: ignore[misc]
        self._stop_expecting_headers()
        self._expect_headers()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        """httptools has read the last of its headers."""
        self._stop_expecting_headers()
        self._open_requests += 1
        super().on_headers_complete()  # type: ignore[misc]

    def on_response_complete(self) -> None:
        """The last byte of a response has been written."""
        self._open_requests -= 1
        super().on_response_complete()  # type: ignore[misc]

    def _expect_headers(self) -> None:
        if self._headers_timer is None:
            loop = asyncio.get_running_loop()
            self._headers_timer = loop.call_later(self.timeout_s, self._connection.abort)

    def _stop_expecting_headers(self) -> None:
        if self._headers_timer is not None:
            self._headers_timer.cancel()
        self._headers_timer = None
        self._header_bytes = None


class _DropsStalledClients(asyncio.Protocol):
    """Resets a connection whose client has stopped reading.

    An app cannot do this: it can only have the connection closed, which waits for that client.
    It is mixed into the server's protocol, and uses only what asyncio promises of that.
    """

    timeout_s: float
    _watched: asyncio.Transport
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watched = transport
        # Writing then pauses whenever the system will not take all of it, however little is left.
        transport.set_write_buffer_limits(high=0)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._timer is not None:
            self._timer.cancel()

    def _watch(self) -> None:
        """Note how many bytes are unsent, and check for progress after the timeout."""
        unsent = self._watched.get_write_buffer_size()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self.timeout_s, self._drop_if_stalled, unsent)

    def _drop_if_stalled(self, unsent_before: int) -> None:
        """Abort the connection if the write buffer has not shrunk; if it has, keep watching."""
        unsent = self._watched.get_write_buffer_size()
        if unsent >= unsent_before:
            self._watched.abort()
        elif unsent > 0:
            self._watch()
