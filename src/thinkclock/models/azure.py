"""OpenAI's models on Azure: where each route is, and how a key is sent.

The addresses, variables and headers are those of the SDK's `AzureOpenAI`. The stream is read
without it, as OpenAI's own is.
"""

import os
from urllib.parse import parse_qs, quote, urlsplit

from thinkclock.core.errors import InputError
from thinkclock.models.chat import OpenAIChat
from thinkclock.models.chat_stream import Client
from thinkclock.models.protocol import Model
from thinkclock.models.responses import OpenAIResponses

_FIRST_WITH_RESPONSES = "2025-03-01"


def on_azure(deployment: str, base_url: str | None, key: str | None) -> Model:
    """The model that is deployed under a name. An `api-version` selects the dated routes."""
    url = urlsplit(base_url or os.environ.get("AZURE_OPENAI_ENDPOINT", ""))
    if not url.netloc:
        raise InputError(
            "Give your Azure resource's address as `base_url`, or in AZURE_OPENAI_ENDPOINT."
        )
    prefix, _, route = url.path.partition("/openai/")
    root = f"{url.scheme}://{url.netloc}{prefix.rstrip('/').removesuffix('/openai')}/openai"
    version = next(iter(parse_qs(url.query).get("api-version", ())), None)
    if version is None and not route.startswith("v1"):
        version = os.environ.get("OPENAI_API_VERSION")

    token = None if key else os.environ.get("AZURE_OPENAI_AD_TOKEN")
    key = key or token or os.environ.get("AZURE_OPENAI_API_KEY")
    headers = {"authorization": f"Bearer {token}"} if token else {"api-key": key or "no-key"}
    if version is None or not version[:1].isdigit():
        client = Client(f"{root}/v1", headers, key)
    else:
        client = _DatedClient(root, headers, key, deployment, version)
    chat = OpenAIChat(deployment, None, client=client)
    has_responses = version is None or version >= _FIRST_WITH_RESPONSES
    return OpenAIResponses(chat) if has_responses else chat


class _DatedClient(Client):
    """The connections to the routes that take an `api-version`."""

    def __init__(
        self, root: str, headers: dict[str, str], key: str | None, deployment: str, version: str
    ) -> None:
        super().__init__(root, headers, key)
        self._deployment = quote(deployment, safe="")
        self._version = quote(version, safe="")

    def url_of(self, route: str) -> str:
        if route != "/responses":
            route = f"/deployments/{self._deployment}{route}"
        return f"{self.base_url}{route}?api-version={self._version}"
