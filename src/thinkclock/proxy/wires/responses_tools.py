"""The tools of OpenAI's Responses API, as the plain functions that any model can call.

A custom tool, whose input is free text, becomes a function of one string. A tool in a namespace
becomes a function whose name starts with that. The model's calls are turned back.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from thinkclock.core.chat import Json
from thinkclock.core.errors import quoted
from thinkclock.proxy.wires.base import function_tool, invalid, unknown, unsupported

INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""
_OF_CUSTOM_TOOL = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_LONGEST_NAMESPACE = 128
"""Its name is repeated in that of each of its tools."""


class Tool(NamedTuple):
    """A tool that the client runs.

    Attributes:
        written: The tool as the client wrote it.
        namespace: The namespace that it is in, likewise; empty if there is none.
    """

    written: Json
    namespace: Json

    @property
    def function_name(self) -> str:
        """What the model calls it."""
        return function_name(self.written["name"], self.namespace.get("name"))

    @property
    def is_custom(self) -> bool:
        """Whether its input is free text."""
        return bool(self.written["type"] == "custom")

    def as_function(self, *, is_first: bool) -> Json:
        """The tool as Chat Completions has it. A namespace's first tool also describes that."""
        of_namespace = self.namespace.get("description") if is_first else None
        notes = [of_namespace, self.written.get("description")]
        match self.written.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                notes.append(f"The {INPUT} must follow this {syntax} grammar:\n{definition}")
        described = self.written
        if self.namespace or self.is_custom:
            described = described | {"description": "\n\n".join(map(str, filter(None, notes)))}
        parameters = _OF_CUSTOM_TOOL if self.is_custom else self.written.get("parameters")
        return function_tool(self.function_name, described, parameters)


def function_name(name: str, namespace: object) -> str:
    """The name of a tool's function. Providers allow no dots in one."""
    return f"{namespace}__{name}" if namespace else name


def tools_by_function(written: Sequence[Json]) -> dict[str, Tool]:
    """A request's tools, each under the name that the model calls it by."""
    tools: dict[str, Tool] = {}
    for tool in _tools_in(written, {}):
        earlier = tools.setdefault(tool.function_name, tool)
        if earlier.namespace is not tool.namespace or earlier.is_custom != tool.is_custom:
            raise invalid(f"Two tools would both be {quoted(tool.function_name)}; rename one.")
    return tools


def functions_of(tools: Iterable[Tool]) -> list[Json]:
    """The functions that stand for some tools."""
    functions = []
    namespace = None
    for tool in tools:
        functions.append(tool.as_function(is_first=tool.namespace is not namespace))
        namespace = tool.namespace
    return functions


def _tools_in(written: Sequence[Json], namespace: Json) -> Iterator[Tool]:
    for tool in written:
        match tool:
            case {"type": "function" | "custom", "name": str()}:
                yield Tool(tool, namespace)
            case {"type": "namespace", "name": str(), "tools": list(inner)} if not namespace:
                if len(tool["name"]) > _LONGEST_NAMESPACE:
                    raise invalid(f"A namespace's name may have {_LONGEST_NAMESPACE} characters.")
                yield from _tools_in(inner, tool)
            case {"type": "web_search"}:
                remedy = 'leave it out, which in Codex is web_search = "disabled"'
                raise unsupported('the hosted tool "web_search"', remedy)
            case _:
                raise unknown("tool", tool, "function, custom and namespace, and no hosted tools")


def tool_choice(choice: object) -> str | Json | None:
    """A `tool_choice` as Chat Completions has it."""
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return str(choice)
        case {"type": "function" | "custom", "name": str(name), **rest}:
            function = {"name": function_name(name, rest.get("namespace"))}
            return {"type": "function", "function": function}
    raise unknown("tool_choice", choice, "auto, none, required, or one tool")
