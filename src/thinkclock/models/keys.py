"""Which key goes to a server."""

import ipaddress
import logging
import os
from functools import cache
from urllib.parse import urlsplit

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice

OPENAI_KEY = "OPENAI_API_KEY"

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
