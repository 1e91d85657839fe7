"""Which key goes to a server, and keeping keys out of what is saved."""

import ipaddress
import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TypeAlias
from urllib.parse import urlsplit

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice

OPENAI_KEY = "OPENAI_API_KEY"

Redactor: TypeAlias = Callable[[str], str]

_KEY_NAMES = (
    *("_API_KEY", "_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN"),
    *("AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
"""The suffixes of the environment variables that hold API keys."""
SHORTEST_KEY = 8
"""A shorter key is a placeholder such as "none", and redacting it would mangle other text."""

_log = logging.getLogger("thinkclock")


def named_key(variable: str | None) -> str | None:
    """The key in a variable that the user has named; None if they named none."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()  # a secret's file often ends in a newline
    if not key or not (key.isascii() and key.isprintable()):
        # The name is not shown: someone may have written the key itself in its place.
        raise InputError(
            "`api_key_env` names a variable that holds no key; set it, or leave this out."
        )
    return key


def key_for(variable: str, url: str | None) -> str | None:
    """The key in the provider's own variable, if that is set at all; or else OpenAI's."""
    if variable in os.environ:
        return os.environ[variable] or None
    borrowed = os.environ.get(OPENAI_KEY)
    host = urlsplit(url or "").hostname
    if borrowed and host and not _is_loopback(host):
        _warn_once(variable, host)
    return borrowed


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@cache
def _warn_once(variable: str, host: str) -> None:
    _log.warning(Notice("key_lent", lent=OPENAI_KEY, host=host, variable=variable))


def redactor(keys: Iterable[str | None] = ()) -> Redactor:
    """What blots API keys out of a caller's text, into which one may have been pasted.

    Args:
        keys: Those to blot out, beside the ones in the environment.

    >>> redactor(["sk-12345678"])("My key is sk-12345678.")
    'My key is [key].'
    """
    from_environment = [key for name, key in os.environ.items() if name.endswith(_KEY_NAMES)]
    stripped = [key.strip() for key in (*keys, *from_environment) if key]
    # Longest first, since one key may be the start of another.
    secrets = sorted((key for key in stripped if len(key) >= SHORTEST_KEY), key=len, reverse=True)
    if not secrets:
        return str
    return partial(re.compile("|".join(map(re.escape, secrets))).sub, "[key]")
