"""What is read of a request before its API matters: its key, its body and its deadline."""

import asyncio
import hmac
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from starlette.requests import Request

from thinkclock.core import defaults
from thinkclock.core.chat import MAX_DEPTH, Json, parse_strictly
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.time import format_duration, loop_time_s, parse_duration
from thinkclock.formats.serve_config import MIB, ProxySettings
from thinkclock.govern.outcome import Slo, parse_calls_left
from thinkclock.proxy.wires.base import Refusal, invalid, take

_HEADERS = {"deadline": "X-Deadline", "scenario": "X-Scenario", "calls_left": "X-Calls-Left"}
"""Each key of a body's `thinkclock` object, and the header that says the same."""
_TIMEOUT_HEADERS = {
    "x-stainless-read-timeout": 1.0,
    "x-stainless-timeout": 1.0,
    "x-envoy-expected-rq-timeout-ms": 0.001,
}
"""Where the SDKs of OpenAI and Anthropic, and Envoy, say how long they wait; and the unit."""
_SDK_DEFAULT_TIMEOUT_S = 600
"""Those SDKs declare this when their user has set nothing, so it is no deadline."""
_BYTES_A_VALUE = 32
"""A body may hold one JSON value for so many bytes of its limit. Each value takes a microsecond,
in which no other request is served, and real conversations have far fewer."""
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_key(headers: Mapping[str, str], api_key: str | None) -> None:
    """Refuse a caller without the API key. If no key is set, refuse only browser requests."""
    if not api_key:
        # Loopback is open to any page in the user's browser, which could spend the upstream's key.
        if "origin" in headers:
            raise Refusal(403, "origin_refused", "A web page needs a key; set THINKCLOCK_API_KEY.")
        return
    if not has_key(headers, api_key):
        message = "Send the proxy's key as a bearer token, or x-api-key."
        raise Refusal(401, "invalid_api_key", message)


def has_key(headers: Mapping[str, str], api_key: str) -> bool:
    forms = {"authorization": f"Bearer {api_key}", "x-api-key": api_key}
    return any(
        hmac.compare_digest(headers.get(name, "").encode("latin-1"), expected.encode())
        for name, expected in forms.items()
    )


def parsed_body(content: bytes, settings: ProxySettings) -> Json:
    """A request's body, as a JSON object that can be sent on upstream."""
    most_values = max(settings.max_body_bytes, defaults.MAX_BODY_MIB * MIB) // _BYTES_A_VALUE
    if _has_more_values(content, most_values):
        raise Refusal(413, "body_too_large", f"The body has over {most_values:,} JSON values.")
    try:
        body = parse_strictly(content)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise invalid(f"The body must be a JSON object in UTF-8, at most {MAX_DEPTH} levels deep.")
    return body


def _has_more_values(content: bytes, most: int) -> bool:
    """Whether a JSON text has too many values, which is far quicker to count than to parse."""
    if len(content) <= most:
        return False
    structure = _JSON_STRING.sub(b"", content, count=2 * most)  # a key and a text for each
    return sum(map(structure.count, (b",", b"[", b"{"))) > most


def take_slo(
    body: Json, headers: Mapping[str, str], default_deadline_s: float, arrived_s: float
) -> Slo:
    """Read a request's SLO from its body or else its headers, and remove it from the body."""
    # A client that wraps it for LiteLLM's sake may also call the proxy directly.
    wrapper = body.get("extra_body")
    if isinstance(wrapper, dict) and "thinkclock" in wrapper:
        body.setdefault("thinkclock", wrapper.pop("thinkclock"))
        if not wrapper:
            del body["extra_body"]
    ours = take(body, "thinkclock", dict) or {}
    for name in ours.keys() - _HEADERS.keys():
        raise invalid(
            f'"thinkclock" has no key {quoted(name)}; use {listed(_HEADERS)}.'
            + suggestion(name, _HEADERS)
        )

    def given(name: str) -> tuple[object, str]:
        """A value, or None; and where it was given, for an error."""
        if ours.get(name) is not None:
            return ours[name], f"thinkclock.{name}"
        return _header(headers, _HEADERS[name]), _HEADERS[name]

    scenario, where = given("scenario")
    if not isinstance(scenario, str | None):
        raise invalid(f"{where} must be a text.")
    deadline_s = default_deadline_s
    calls_left = 1
    try:
        written, where = given("deadline")
        if written is not None:
            deadline_s = parse_duration(str(written), where)
        written, where = given("calls_left")
        if written is not None:
            calls_left = parse_calls_left(written, where)
    except InputError as error:
        raise Refusal(400, "invalid_deadline", str(error)) from None
    return Slo(
        arrived_s=arrived_s, deadline_s=deadline_s, scenario=scenario or None, calls_left=calls_left
    )


def or_declared_timeout(slo: Slo, headers: Mapping[str, str]) -> Slo:
    """An SLO; if it has no deadline, with the shortest timeout that its client has declared.

    This is for whole replies. In a stream, an SDK's timeout starts anew with each chunk.
    """
    timeouts_s = []
    for name, unit_s in _TIMEOUT_HEADERS.items():
        with suppress(ValueError):  # these headers are others', who may write anything
            timeouts_s.append(float(headers.get(name, "")) * unit_s)
    chosen_s = [each for each in timeouts_s if 0 < each < _SDK_DEFAULT_TIMEOUT_S]
    if slo.deadline_s < math.inf or not chosen_s:
        return slo
    return replace(slo, deadline_s=min(chosen_s), calls_left=1, is_timeout=True)


async def receive_body(http: Request, limit: int, settings: ProxySettings) -> bytes:
    """Read the body, with a limit on its bytes and an idle timeout between its chunks."""
    too_large = Refusal(413, "body_too_large", f"The body is past the limit of {limit} bytes.")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout_s) as patience:
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                patience.reschedule(loop_time_s() + settings.client_timeout_s)
    except TimeoutError:
        silence = format_duration(settings.client_timeout_s)
        raise Refusal(408, "request_timeout", f"The body stopped coming for {silence}.") from None
    return bytes(body)


def _header(headers: Mapping[str, str], name: str) -> str | None:
    """A header's value decoded as UTF-8, which clients send. Starlette decodes it as Latin-1."""
    text = headers.get(name)
    if text is None:
        return None
    return text.encode("latin-1").decode(errors="replace")
