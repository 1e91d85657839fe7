"""From `PROVIDER:NAME`, or a user's own object, to a model."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from urllib.parse import urlsplit

from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError, check_kind, listed, needs_extra, quoted, suggestion
from thinkclock.models.embedded.prompts import Prompts
from thinkclock.models.keys import named_key
from thinkclock.models.own import OwnModel
from thinkclock.models.protocol import Call, Capabilities, Model

PRECISIONS = ("float32", "float16", "int8")
_AZURE_VERSION = re.compile(r"\?api-version=[\w.-]+$")


@dataclass(frozen=True)
class ModelSpec:
    """How to reach a model. It holds no key, so it can be saved or sent to a worker.

    Attributes:
        model: `PROVIDER:NAME`.
        base_url: The server's address, if not the provider's usual one.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: The type of the embedded model's weights.
        api_key_env: The variable that holds the server's key, if not the provider's usual one.
        own: The model itself, if the user gave an object.
    """

    model: str
    base_url: str | None = None
    budget_field: str | None = None
    precision: str | None = None
    api_key_env: str | None = None
    own: OwnModel | None = None

    @classmethod
    def of(
        cls,
        model: str | Model,
        base_url: str | None = None,
        budget_field: str | None = None,
        precision: str | None = None,
        api_key_env: str | None = None,
    ) -> "ModelSpec":
        """From what a user gives as `model`: a name, or an object, which is called `own:NAME`."""
        if isinstance(model, str):
            return cls(model, base_url, budget_field, precision, api_key_env)
        own = OwnModel(model)
        if base_url or budget_field or precision or api_key_env:
            raise InputError(
                "`base_url`, `budget_field`, `precision` and `api_key_env` are for a model that is "
                "given by name; leave them out."
            )
        return cls(f"own:{own.name}", own=own)

    def __post_init__(self) -> None:
        is_known = self.own is not None or self.provider in PROVIDERS
        if not is_known or not self.name:
            raise InputError(
                f"`model`: {quoted(self.model)} is not PROVIDER:NAME; the providers are "
                f"{listed(PROVIDERS)}.{suggestion(self.provider, PROVIDERS)}"
            )
        if self.base_url:
            is_azure = self.provider == "azure" and isinstance(self.base_url, str)
            check_url(_AZURE_VERSION.sub("", self.base_url) if is_azure else self.base_url)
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
    def capabilities(self) -> Capabilities:
        """What the model declares, found without loading any weights or making any call."""
        return Capabilities() if self.embedded else self.open().capabilities

    def previewer(self) -> Callable[[Call], Json]:
        """The model's `preview`, again without loading any weights."""
        if self.embedded:
            return Prompts(self.name).preview
        return self.open().preview

    def open(self) -> Model:
        """The model, ready to be called. This imports its provider's extra."""
        if self.own is not None:
            return self.own
        return PROVIDERS[self.provider](self)


def check_url(base_url: str) -> None:
    """Refuse an address that is no HTTP URL, or that may hold a secret."""
    check_kind("`base_url`", base_url, str, "a text")
    if not base_url.startswith(("http://", "https://")):
        raise InputError("`base_url` must start with http:// or https://.")
    url = urlsplit(base_url)
    # The address is saved with the run.
    if _AZURE_VERSION.search(base_url):
        raise InputError('`base_url` has Azure\'s query; name the model as `model="azure:NAME"`.')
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
        from thinkclock.models.responses import OpenAIResponses
    chat = OpenAIChat(spec.name, spec.base_url, spec.budget_field, spec.key)
    is_openai_itself = chat.capabilities.is_hosted and not spec.budget_field
    return OpenAIResponses(chat) if is_openai_itself or spec.provider == "responses" else chat


def _azure(spec: ModelSpec) -> Model:
    with needs_extra("openai"):
        from thinkclock.models.azure import on_azure
    return on_azure(spec.name, spec.base_url, spec.key)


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


def _bedrock(spec: ModelSpec) -> Model:
    with needs_extra("bedrock"):
        import_module("botocore")  # the SDK would miss it only amid a call
        from thinkclock.models.claude import on_bedrock
    return on_bedrock(spec.name, spec.base_url, spec.key)


def _vertex(spec: ModelSpec) -> Model:
    project = os.environ.get("GOOGLE_CLOUD_PROJECT")
    location = os.environ.get("GOOGLE_CLOUD_LOCATION")
    is_claude = "claude" in spec.name
    if is_claude:
        project = os.environ.get("ANTHROPIC_VERTEX_PROJECT_ID") or project
        location = os.environ.get("CLOUD_ML_REGION") or location
    with needs_extra("vertex"):
        from thinkclock.models.claude import on_vertex
        from thinkclock.models.gemini import Gemini
    if not project:
        raise InputError("Vertex AI needs a project; put its id in GOOGLE_CLOUD_PROJECT.")
    opener = on_vertex if is_claude else Gemini
    return opener(spec.name, spec.base_url, spec.key, (project, location or "global"))


PROVIDERS: dict[str, Callable[[ModelSpec], Model]] = {
    "local": _local,
    "llamacpp": _llamacpp,
    "ollama": _ollama,
    "vllm": _vllm,
    "openai": _openai,
    "responses": _openai,
    "azure": _azure,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "bedrock": _bedrock,
    "vertex": _vertex,
}
