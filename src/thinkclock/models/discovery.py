"""Asking a server what it is and which models it has, so that its address is all a user gives."""

from dataclasses import dataclass
from typing import Any

import httpx2
import msgspec

from thinkclock.core.errors import InputError
from thinkclock.models.keys import OPENAI_KEY, key_for, named_key
from thinkclock.models.providers import check_url

_TIMEOUT_S = 10.0
_MOST_BYTES = 16 * 1024**2
"""Far more than a gateway's list of hundreds of models."""
_USUAL_KEYS = ("VLLM_API_KEY", OPENAI_KEY)
"""Where the providers look for a key. llama.cpp and Ollama list their models without one."""
_DENIED = (401, 403)
_SERVERS = {
    "vllm": ("vLLM", "vllm"),
    "llamacpp": ("llama.cpp", "llamacpp"),
    "sglang": ("SGLang", "openai"),
}
"""By the `owned_by` that a server gives its models: its name, and our provider for it."""
_OLLAMA = ("Ollama", "ollama")
_ANY_OTHER = ("a Chat Completions server", "openai")


@dataclass(frozen=True)
class Server:
    """What was found at an address.

    Attributes:
        kind: What it is, in words.
        provider: The provider that speaks to it.
        base_url: Its address, in the form that the provider takes.
        models: The names of its models. There is at least one.
    """

    kind: str
    provider: str
    base_url: str
    models: list[str]


def discover(base_url: str, api_key_env: str | None = None) -> Server:
    """The model server at an address, which may or may not end in /v1.

    Raises:
        InputError: Nothing answers there, or what does is no model server, or it has no model.
    """
    check_url(base_url)
    given = base_url.rstrip("/").removesuffix("/chat/completions").removesuffix("/models")
    urls = [given] if given.endswith("/v1") else [f"{given}/v1", given]
    statuses = []
    try:
        for url in urls:
            status, listing, key = _list_models(url, api_key_env)
            if isinstance(listing, dict) and isinstance(listing.get("data", ""), list | None):
                return _server_of(listing["data"] or [], url, key)
            statuses.append(status)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise InputError(
            f"`base_url`: nothing answers at {base_url} ({error or type(error).__name__}); start "
            "the model's server first, or check its address."
        ) from None
    raise _no_list_of_models(urls[0], statuses[0])


def _list_models(url: str, api_key_env: str | None) -> tuple[int, Any, str | None]:
    """The status and the JSON of /models, and the key that was sent for them.

    Unless the user has named a key, none is sent to a server that does not ask for one.
    """
    key = named_key(api_key_env)
    status, listing = _get(f"{url}/models", key)
    for variable in () if key else _USUAL_KEYS:
        if status in _DENIED and (key := key_for(variable, url)):
            status, listing = _get(f"{url}/models", key)
    return status, listing, key


def _get(url: str, key: str | None) -> tuple[int, Any]:
    """A response's status, and its JSON; None for an error, or for anything that is not JSON."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    content = bytearray()
    with httpx2.stream("GET", url, headers=headers, timeout=_TIMEOUT_S) as response:
        for received in response.iter_bytes() if response.is_success else ():
            content += received
            if len(content) > _MOST_BYTES:
                break
    try:
        return response.status_code, msgspec.json.decode(content)
    except (ValueError, RecursionError):
        return response.status_code, None


def _server_of(entries: list[Any], url: str, key: str | None) -> Server:
    """The server that gave a list of models."""
    models = [each for each in entries if isinstance(each, dict) and _is_name(each.get("id"))]
    if not models:
        raise InputError(f"`base_url`: the server at {url} lists no model; load or pull one.")
    known = _SERVERS.get(str(models[0].get("owned_by")))
    kind, provider = known or (_OLLAMA if _is_ollama(url, key) else _ANY_OTHER)
    names = list(dict.fromkeys(each["id"] for each in models))
    return Server(kind, provider, url, names)


def _is_name(value: object) -> bool:
    """Whether a server's value can be a model's name, which is printed in a terminal."""
    return isinstance(value, str) and bool(value) and value.isprintable()


def _is_ollama(url: str, key: str | None) -> bool:
    """Ollama names no owner of its own, but has this route."""
    _, version = _get(f"{url.removesuffix('/v1')}/api/version", key)
    return isinstance(version, dict) and "version" in version


def _no_list_of_models(url: str, status: int) -> InputError:
    if status in _DENIED:
        return InputError(
            f"`base_url`: the server at {url} wants a key (HTTP {status}); put the right one in a "
            "variable, and name that with `api_key_env`."
        )
    if status >= 500:
        return InputError(
            f"`base_url`: the server at {url} is not ready (HTTP {status}); wait until it has "
            "loaded its model."
        )
    return InputError(
        f"`base_url`: {url} is no model server, since {url}/models gives no list of models (HTTP "
        f"{status}). Give the address of vLLM, SGLang, llama.cpp, Ollama or a server like them; "
        "or name the model, as `model=PROVIDER:NAME`."
    )
