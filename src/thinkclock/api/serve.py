"""`serve` and `proxy_app`: requests held to their deadlines, over HTTP."""

import logging
import os
from contextlib import AbstractAsyncContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from thinkclock.api.arguments import defaults_of
from thinkclock.core import defaults
from thinkclock.core.errors import (
    InputError,
    check_kind,
    check_range,
    needs_extra,
    quoted,
    suggestion,
)
from thinkclock.core.notices import Notice
from thinkclock.core.prices import PriceOption, prices_of
from thinkclock.core.probes import StopRule
from thinkclock.core.time import parse_duration
from thinkclock.formats.policies import PolicyLike
from thinkclock.formats.serve_config import MIB, ProxySettings, ServedModel
from thinkclock.govern.settings import open_state, spec_of
from thinkclock.models.protocol import Model

if TYPE_CHECKING:
    from thinkclock.proxy.app import ProxyApp
    from thinkclock.proxy.backends import ConfigWatch

_log = logging.getLogger("thinkclock")


class AsgiApp(Protocol):
    """What `proxy_app` returns."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Handle one ASGI connection.

        Args:
            scope: The connection's scope.
            receive: Awaits the client's next event.
            send: Sends an event to the client.
        """

    def lifespan(self, app: object) -> AbstractAsyncContextManager[None]:
        """Start the check of forcing at once, and at the end close the models and the log.

        Args:
            app: The app that mounts this one. Give this method as its `lifespan`.
        """


def serve(
    model: str | Model | None = None,
    policy: PolicyLike | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    base_url: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8400,
    deadline: str | None = None,
    on_time: float | None = None,
    max_changed: float | None = None,
    audit: float | None = None,
    state: str | os.PathLike[str] | None = None,
    shadow: bool = False,
    share: float = 1.0,
    price: PriceOption = None,
    api_key: str | None = None,
    api_key_env: str | None = None,
    control: str | None = None,
    budget_field: str | None = None,
    precision: str | None = None,
    hedge: bool = False,
    fallback: bool = False,
    slots: int | None = None,
    max_in_flight: int = defaults.MAX_IN_FLIGHT,
    max_body_mib: float = defaults.MAX_BODY_MIB,
    client_timeout: str = f"{defaults.CLIENT_TIMEOUT_S}s",
    drain: str = "5s",
    log: str | os.PathLike[str] | None = None,
    log_bodies: bool = False,
    stop_rule: StopRule | None = None,
) -> None:
    """Hold requests to their deadlines, as a proxy that runs until it is interrupted.

    It serves OpenAI's Chat Completions and Responses APIs, and Anthropic's Messages API. All that
    it needs is `base_url`: each request then thinks until its deadline, and is made to answer.

    Args:
        model: The upstream model, as `PROVIDER:NAME`. The providers are local, ollama, llamacpp,
            vllm, openai, responses, azure, anthropic, gemini, bedrock and vertex. All requests
            go to it, whatever they name.
            By default, the models that the server at `base_url` has. In Python, also a `Model`.
        policy: The file that `plan` saved, if there is one. A change to it is taken up while the
            proxy runs. In Python, also the result of `plan`, a `Policy`, or a dict as in that file.
        config: In place of `model` and `policy`, a TOML file with a table `[models.NAME]` for
            each model. The settings that are for one model are then the defaults of every table.
        base_url: The upstream server's address, such as `http://HOST/v1`, if not the provider's
            usual one.
        host: The address to listen on. Any but loopback needs a key for clients to send, in
            THINKCLOCK_API_KEY. In Python, `api_key` may give it instead.
        port: The port to listen on; 0 picks a free one.
        deadline: The deadline of requests that name none, such as `5s`. By default, the timeout
            that a client's SDK declares, unless it streams.
        on_time: The share of requests that is promised to be on time, such as 0.99. By default
            the policy's, or else 0.95.
        max_changed: Stop thinking when the model is sure, with no gold answers. It promises, with
            95% confidence, that at most this share of answers, such as 0.05, differ from those that
            thinking on would have given. Until audits have shown that, nothing stops early.
        audit: The share of requests that still think on, as audits, once that is learnt. By
            default 0.05.
        state: A file that keeps what the audits have shown, across restarts.
        shadow: Change no request and no reply, and log what governing would have done.
        share: Govern this share of requests, such as 0.1, and pass the rest through as the control.
            A `user` or an X-Session keeps its arm.
        price: Dollars a million tokens, as IN,OUT or IN,OUT,CACHED, for the metrics. Write
            MODEL=IN,OUT for each of several.
        api_key: In Python, the key that clients have to send. By default THINKCLOCK_API_KEY, if it
            is set.
        api_key_env: The variable with the upstream's key, if not the provider's usual one.
        control: How a number of tokens is enforced: `cut`, `budget`, `effort` or `handover`. By
            default, as in the policy's trials. With no policy, a hosted model gets `handover`.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: For `local`, the type of the weights: `float16` (the default), `float32` or
            `int8`.
        hedge: Start a cheaper call as well, when one that is not cut is running late. `fallback` is
            another name for it.
        fallback: Another name for `hedge`.
        slots: How many calls the upstream server runs at once, if it queues the others. Requests
            then wait here, and share the slots' time.
        max_in_flight: How many of a model's requests may run at once. As many more may wait.
        max_body_mib: The size of the largest request, in MiB.
        client_timeout: A client that sends or reads nothing for this long is dropped.
        drain: After SIGTERM, how long /ready fails while new requests are still served.
        log: A file to add a JSON line to for each request. `plan` and `measure` read it.
        log_bodies: Keep the prompts and the replies in those lines.
        stop_rule: In Python, a function of a request's probes that says when to stop thinking, as
            for `Governor`.

    Raises:
        InputError: A setting or a policy is bad, or the address cannot be listened on.

    Example:
        thinkclock.serve(base_url="http://127.0.0.1:8000", deadline="5s", max_changed=0.05)
    """
    arguments = dict(locals())
    check_range("`port`", port, 0, 65_535)
    drain_s = parse_duration(drain, "`drain`", allow_zero=True)
    served, settings, config_watch = _checked(arguments)
    with needs_extra("serve"):
        from thinkclock.proxy import server
        from thinkclock.proxy.backends import welcome

    # The socket comes first, so that a port that is taken is known before any weights are loaded.
    with server.listen(host, port, settings.api_key) as listener:
        app = _app(served, settings, config_watch)
        names = ", ".join(each.name or spec_of(each).model for each in served)
        url = server.url_of(host, listener)
        _log.info("Serving %s at %s", names, url)
        server.raise_file_limit(sum(each.max_in_flight or 0 for each in served))
        _log.info(welcome(app.backends[0], url, needs_key=bool(settings.api_key)))
        server.run_until_interrupted(app, listener, settings.client_timeout_s, drain_s, app.drain)


def proxy_app(
    model: str | Model | None = None, policy: PolicyLike | None = None, **settings: Any
) -> AsgiApp:
    """The proxy as an ASGI app, to mount in FastAPI or to run under a server of your own.

    It works as soon as it is mounted. Give its `lifespan` to the app around it, and it also
    checks the server before the first request, and closes its connections at the end. Unlike
    `serve`, it cannot know who can reach it: set `api_key`, unless your app guards it.

    Args:
        model: As for `serve`.
        policy: As for `serve`.
        **settings: The other arguments of `serve`, except `host`, `port` and `drain`.

    Raises:
        InputError: A setting or a policy is bad.

    Example:
        proxy = thinkclock.proxy_app("vllm:qwen3", "policy.json", deadline="5s")
        app = fastapi.FastAPI(lifespan=proxy.lifespan)
        app.mount("/llm", proxy)
    """
    arguments = defaults_of(serve)
    known = arguments.keys() - {"host", "port", "drain"}
    for name in settings.keys() - known:
        raise InputError(
            f"proxy_app has no setting {quoted(name)}; it takes those of serve, except host, "
            f"port and drain.{suggestion(name, known)}"
        )
    if settings.get("api_key") == "":
        raise InputError("`api_key` is empty, which would let anyone in; give a key, or None.")
    return _app(*_checked(arguments | settings | {"model": model, "policy": policy}))


def _app(
    served: list[ServedModel], settings: ProxySettings, config: "ConfigWatch | None"
) -> "ProxyApp":
    """Open each model and build the proxy. Its imports are lazy, since they need an extra."""
    with needs_extra("serve"):
        from thinkclock.proxy.app import ProxyApp
        from thinkclock.proxy.backends import open_backend
    state = open_state(settings.state, served, settings.log)
    backends = [open_backend(each, state, settings.api_key) for each in served]
    return ProxyApp(backends, settings, config)


def _checked(
    arguments: dict[str, Any],
) -> tuple[list[ServedModel], ProxySettings, "ConfigWatch | None"]:
    """The arguments of `serve`, as the settings of each model, of the proxy, and any config."""
    for name in ("config", "log"):
        check_kind(f"`{name}`", arguments[name], str | os.PathLike, "a path")
    log = arguments["log"]
    check_range("`max_body_mib`", arguments["max_body_mib"], 0.001, 1024)
    if arguments["log_bodies"] and log is None:
        raise InputError('`log_bodies` needs a log to put them in; add `log="requests.jsonl"`.')
    settings = ProxySettings(
        api_key=arguments["api_key"] or os.environ.get("THINKCLOCK_API_KEY"),
        max_body_bytes=int(arguments["max_body_mib"] * MIB),
        client_timeout_s=parse_duration(arguments["client_timeout"], "`client_timeout`"),
        log=None if log is None else Path(log),
        log_bodies=arguments["log_bodies"],
        state=arguments["state"],
        prices=prices_of(arguments["price"]),
    )

    names = {field.name for field in fields(ServedModel)} & arguments.keys()
    served = ServedModel(**{name: arguments[name] for name in names})
    served = replace(served, hedge=served.hedge or arguments["fallback"])
    with needs_extra("serve"):
        from thinkclock.proxy.backends import ConfigWatch, find_models
    if arguments["config"] is None:
        models, config = [served], None
    elif served.model is not None or served.policy is not None:
        raise InputError("`config` names each model and policy; drop `model` and `policy`.")
    else:
        config = ConfigWatch(Path(arguments["config"]), served)
        models = config.models
    if log is None and any(each.shadow for each in models):
        _log.warning(Notice("shadow_without_log"))
    return find_models(models), settings, config
