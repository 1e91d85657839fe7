from contextlib import ExitStack

import openai
import pytest

from tests.scripted import serving
from thinkclock.formats.serve_config import ProxySettings, ServedModel
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import open_backend


@pytest.fixture
def proxy(script, policy):
    """Starts a proxy, and gives an OpenAI client of it. `served` has the model's own settings."""
    with ExitStack() as stack:

        def proxy(steps=None, served=None, fields=None, **settings):
            usual = {"model": "vllm:m", "base_url": script.url}
            path = policy(steps or {0: 50}, **fields or {})
            backend = open_backend(ServedModel(policy=path, **usual | (served or {})))
            url = stack.enter_context(serving(ProxyApp([backend], ProxySettings(**settings))))
            return stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="any"))

        yield proxy
