"""The APIs that clients speak. Each reads its requests into ours, and writes our replies."""

from collections.abc import Mapping

from thinkclock.proxy.wires.base import Wire
from thinkclock.proxy.wires.chat import ChatCompletions
from thinkclock.proxy.wires.messages import Messages
from thinkclock.proxy.wires.responses import Responses

WIRES: tuple[Wire, ...] = (ChatCompletions(), Responses(), Messages())


def wire_of(path: str, headers: Mapping[str, str]) -> Wire:
    """The API that a client speaks, for a route that belongs to none."""
    # An app that mounts the proxy puts a prefix of its own before the path.
    if Messages.path in path or "anthropic-version" in headers:
        return Messages()
    return ChatCompletions()
