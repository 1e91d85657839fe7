"""The proxy's socket, and the server that runs on it."""

import asyncio
import ipaddress
import logging
import socket
from contextlib import suppress
from typing import Any, Literal

import uvicorn
from starlette.types import ASGIApp

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice

_BACKLOG = 2048
"""Connections that may wait to be accepted: enough for a burst at the highest `max_in_flight`."""
_KEEP_ALIVE_S = 75
"""Longer than load balancers' idle timeouts, so that they never reuse a closing connection."""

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


def run_until_interrupted(app: ASGIApp, listener: socket.socket, client_timeout_s: float) -> None:
    """Serve until a signal comes, and then until the running requests have ended."""
    config = uvicorn.Config(
        app,
        http=_http_protocol(client_timeout_s),
        timeout_keep_alive=_KEEP_ALIVE_S,
        log_level="warning",
        access_log=False,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _http_protocol(client_timeout_s: float) -> type[asyncio.Protocol] | Literal["auto"]:
    """uvicorn's protocol, made to drop stalled clients; or its default, if that class has moved."""
    try:
        from uvicorn.protocols.http.h11_impl import H11Protocol  # which it does not document
    except ImportError:
        _log.warning(Notice("stalled_clients_kept", version=uvicorn.__version__))
        return "auto"

    class Http(_DropsStalledClients, H11Protocol):
        timeout_s = client_timeout_s

    return Http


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
