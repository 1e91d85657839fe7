"""From `PROVIDER:NAME` to a model."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from urllib.parse import urlsplit

from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError, listed, needs_extra, quoted, suggestion
from thinkclock.models.embedded.prompts import Prompts
from thinkclock.models.keys import named_key
from thinkclock.models.protocol import Call, Control, Model

PRECISIONS = ("float32", "float16", "int8")


@dataclass(frozen=True)
class ModelSpec:
    """How to reach a model. It holds no key, so it can be saved or sent to a worker.

    Attributes:
        model: `PROVIDER:NAME`.
        base_url: The server's address, if not the provider's usual one.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: The type of the embedded model's weights.
        api_key_env: The variable that holds the server's key, if not the provider's usual one.
    """

    model: str
    base_url: str | None = None
    budget_field: str | None = None
    precision: str | None = None
    api_key_env: str | None = None

    def __post_init__(self) -> None:
        if self.provider not in PROVIDERS or not self.name:
            raise InputError(
                f"`model`: {quoted(self.model)} is not PROVIDER:NAME; the providers are "
                f"{listed(PROVIDERS)}.{suggestion(self.provider, PROVIDERS)}"
            )
        if self.base_url:
            _check_url(self.base_url)
        if self.precision is not None and self.precision not in PRECISIONS:
            raise InputError(f"`precision` is {quoted(self.precision)}; use {listed(PRECISIONS)}.")

    @property
    def provider(self) -> str:
        """The part before the colon."""
        return self.model.partition(":")[0]

    @property
    def name(self) -> str:
        """The provider's own name for the model."""
        return self.model.partition(":")[2]

    @property
    def key(self) -> str | None:
        """The key in `api_key_env`, if that is given."""
        return named_key(self.api_key_env)

    @property
    def embedded(self) -> bool:
        """Whether the model runs in this process."""
        return self.provider == "local"

    @property
    def controls(self) -> tuple[Control, ...]:
        """The model's controls, found without loading any weights or making any call."""
        if self.embedded:
            return (Control.CUT,)
        return self.open().controls

    @property
    def budget_is_hint(self) -> bool:
        """Whether the model may think past a number that it is sent."""
        return not self.embedded and self.open().budget_is_hint

    def previewer(self) -> Callable[[Call], Json]:
        """The model's `preview`, again without loading any weights."""
        if self.embedded:
            return Prompts(self.name).preview
        return self.open().preview

    def open(self) -> Model:
        """The model, ready to be called. This imports its provider's extra."""
        model = PROVIDERS[self.provider](self)
        # Importing this at the first tool call would hold up every call that is being timed.
        with needs_extra("openai"):
            import_module("thinkclock.models.answers")
        return model


def _check_url(base_url: str) -> None:
    if not base_url.startswith(("http://", "https://")):
        raise InputError("`base_url` must start with http:// or https://.")
    url = urlsplit(base_url)
    # The address is saved with the run.
    if url.password or url.query:
        raise InputError("`base_url` holds a password or a query; put keys in the environment.")


def _local(spec: ModelSpec) -> Model:
    with needs_extra("local"):
        from thinkclock.models.embedded.model import EmbeddedModel
    return EmbeddedModel(spec.name, spec.precision)


def _llamacpp(spec: ModelSpec) -> Model:
    with needs_extra("openai"):
        from thinkclock.models.chat import LlamaCpp
    return LlamaCpp(spec.name, spec.base_url, spec.budget_field, spec.key)


def _vllm(spec: ModelSpec) -> Model:
    with needs_extra("openai"):
        from thinkclock.models.chat import Vllm
    return Vllm(spec.name, spec.base_url, spec.budget_field, spec.key)


def _openai(spec: ModelSpec) -> Model:
    with needs_extra("openai"):
        from thinkclock.models.chat import OpenAIChat
    return OpenAIChat(spec.name, spec.base_url, spec.budget_field, spec.key)


def _ollama(spec: ModelSpec) -> Model:
    with needs_extra("ollama"):
        from thinkclock.models.ollama import Ollama
    return Ollama(spec.name, spec.base_url, spec.key)


def _anthropic(spec: ModelSpec) -> Model:
    with needs_extra("anthropic"):
        from thinkclock.models.claude import Anthropic
    return Anthropic(spec.name, spec.base_url, spec.key)


def _gemini(spec: ModelSpec) -> Model:
    with needs_extra("gemini"):
        from thinkclock.models.gemini import Gemini
    return Gemini(spec.name, spec.base_url, spec.key)


PROVIDERS: dict[str, Callable[[ModelSpec], Model]] = {
    "local": _local,
    "llamacpp": _llamacpp,
    "ollama": _ollama,
    "vllm": _vllm,
    "openai": _openai,
    "anthropic": _anthropic,
    "gemini": _gemini,
}
