"""The proxy's settings, those of each of its models, and the config file that names several."""

import os
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from thinkclock.core import defaults
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.prices import Prices
from thinkclock.formats.files import read_text

MIB = 1024**2


@dataclass(frozen=True)
class ProxySettings:
    """What the proxy allows its clients, and what it keeps of their requests.

    Attributes:
        api_key: The key that clients have to send, if any.
        max_body_bytes: The size of the largest request.
        client_timeout_s: How long a client may send nothing of a body, or read nothing of a reply.
        log: The request log, if one is kept.
        log_bodies: Whether that holds prompts and replies.
        state: The file that keeps what self-tuning has learnt, if one does.
        prices: What tokens cost, for the metrics.
    """

    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = defaults.MAX_BODY_MIB * MIB
    client_timeout_s: float = defaults.CLIENT_TIMEOUT_S
    log: Path | None = None
    log_bodies: bool = False
    state: str | os.PathLike[str] | None = None
    prices: Prices = field(default_factory=Prices)


if TYPE_CHECKING:
    from thinkclock.core.probes import StopRule
    from thinkclock.formats.policies import PolicyLike
    from thinkclock.models.protocol import Model


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """One table of a config file, or the arguments of `serve`, which documents them.

    Attributes:
        name: What requests call it. None for a proxy's only model, which takes any name.
        place: The file and the table that it came from, for an error.
        is_one_of_many: Whether it was merely found among a server's models. It is then not called
            until a request names it, since Ollama would load each model that is.
    """

    name: str | None = None
    place: str | None = None
    is_one_of_many: bool = False
    model: "str | Model | None" = None
    policy: "PolicyLike | None" = None
    base_url: str | None = None
    deadline: str | None = None
    on_time: float | None = None
    max_changed: float | None = None
    audit: float | None = None
    shadow: bool = False
    share: float = 1.0
    api_key_env: str | None = None
    control: str | None = None
    budget_field: str | None = None
    precision: str | None = None
    hedge: bool = False
    slots: int | None = None
    max_in_flight: int | None = defaults.MAX_IN_FLIGHT
    stop_rule: "StopRule | None" = None


_KINDS: dict[str, tuple[type, str]] = {
    "model": (str, 'a text, such as "vllm:Qwen/Qwen3-8B"'),
    "base_url": (str, 'a text, such as "http://127.0.0.1:8000/v1"'),
    "policy": (str, 'a text, such as "policy.json"'),
    "deadline": (str, 'a text with its unit, such as "5s"'),
    "on_time": (float, "a share, such as 0.99"),
    "max_changed": (float, "a share, such as 0.05"),
    "audit": (float, "a share, such as 0.05"),
    "shadow": (bool, "true or false"),
    "share": (float, "a share, such as 0.1"),
    "api_key_env": (str, "the name of a variable"),
    "control": (str, '"cut", "budget", "effort" or "handover"'),
    "budget_field": (str, 'a text, such as "reasoning.max_tokens"'),
    "precision": (str, 'a text, such as "int8"'),
    "hedge": (bool, "true or false"),
    "slots": (int, "a whole number"),
    "max_in_flight": (int, "a whole number"),
}
"""Each key that a model's table may have, with its type, and that type in words."""
_ALIASES = {"fallback": "hedge"}


def read_config(path: Path, defaults: ServedModel) -> list[ServedModel]:
    """The models of a TOML file. What a table does not set is as in `defaults`."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}); mend it.") from None
    tables = document.pop("models", None)
    if document:
        stray = next(iter(document))
        raise InputError(
            f"{path}: {quoted(stray)} is outside every [models.NAME] table; move it into one, or "
            f"if it is for the whole proxy, give it as a flag or a THINKCLOCK_ variable."
            + suggestion(stray, ["models"])
        )
    if not isinstance(tables, dict) or not tables:
        raise InputError(f"{path} names no model; add a table [models.NAME] for each.")
    return [_model(name, table, path, defaults) for name, table in tables.items()]


def _model(name: str, table: Any, path: Path, defaults: ServedModel) -> ServedModel:
    """Parse one [models.NAME] table. Relative paths resolve against the config file's folder."""
    place = f"{path}, [models.{name}]"
    if not isinstance(table, dict):
        raise InputError(f"{place} is not a table; put the model's keys under [models.NAME].")
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")  # as its flag is spelt
        key = _ALIASES.get(key, key)
        if key in settings:
            raise InputError(f'{place}: "{key}" is given twice; keep one.')
        settings[key] = _checked(key, value, name, place)
    if not settings.get("model") and not settings.get("base_url"):
        raise InputError(f'{place}: "model" is missing; add it, as {_KINDS["model"][1]}.')

    if settings.get("policy") == "":
        raise InputError(f'{place}: "policy" is missing its file; name one, or leave the key out.')
    if "policy" in settings:
        settings["policy"] = path.parent / Path(settings["policy"]).expanduser()
    provider, _, folder = settings.get("model", "").partition(":")
    if provider == "local" and (path.parent / folder).is_dir():
        settings["model"] = f"local:{path.parent / folder}"
    return replace(defaults, name=name, place=place, **settings)


def _checked(key: str, value: object, name: str, place: str) -> object:
    """Validate one key of a model's table, and return its value as the key's type."""
    if key not in _KINDS and isinstance(value, dict):
        raise InputError(f'{place}: a name with a dot needs quotes; write [models."{name}.{key}"].')
    if key == "api_key":
        raise InputError(
            f'{place}: "api_key" would keep a key in a file; name its variable, as "api_key_env".'
        )
    if key not in _KINDS:
        raise InputError(
            f"{place}: {quoted(key)} is not a setting of a model; use {listed(_KINDS)}."
            + suggestion(key, _KINDS)
        )
    kind, words = _KINDS[key]
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise InputError(f'{place}: "{key}" is {quoted(value)}; use {words}.') from None
