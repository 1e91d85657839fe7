"""A request, as the text that the embedded model reads. None of this needs its weights."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from thinkclock.core.chat import Json, Picture, Request, ToolCall
from thinkclock.core.errors import InputError, needs_extra, quoted
from thinkclock.models.conversation import ChatTurn, arguments_of, conversation_of
from thinkclock.models.protocol import Call, ModelError, cannot_take
from thinkclock.models.tags import CALL_TAGS, THINKING_OFF

_OTHER_CALL_SYNTAX = ("<function=", "<arg_key>")
"""Marks of the templates that have the same tags for a call, but no JSON inside them."""
_TRIAL_NAME = "name_of_a_trial_call"


class Chat(NamedTuple):
    """What a chat template is given, and the pictures whose places its messages mark."""

    messages: list[Json]
    tools: list[Json] | None
    pictures: Sequence[Picture] = ()


class Prompts:
    """Writes a model's prompts with its own chat template, which is loaded on first use.

    Args:
        name: A Hugging Face name, or a folder.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, which holds the template."""
        with needs_extra("local"):
            import transformers
        with loading(self._name):
            return transformers.AutoTokenizer.from_pretrained(self._name)

    @cached_property
    def processor(self) -> Any:
        """What prepares a vision model's pictures; None for a model that is loaded as text."""
        with needs_extra("local"):
            import transformers
        with loading(self._name):
            kind = type(transformers.AutoConfig.from_pretrained(self._name))
            is_language_model = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if is_language_model or kind not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return None
            loader: Any = transformers.AutoProcessor
            with needs_extra("local"):
                return loader.from_pretrained(self._name)

    def preview(self, call: Call) -> Json:
        """See `Model.preview`."""
        chat = self.chat_of(call.request)
        if chat.tools is None:
            return {"messages": chat.messages}
        return {"messages": chat.messages, "tools": chat.tools}

    def chat_of(self, request: Request) -> Chat:
        """A request as a template takes it. Raises ModelError for what the engine cannot do."""
        conversation = conversation_of(request, passed_on=())
        parts = [part for turn in conversation.turns for part in turn.parts]
        pictures = [part for part in parts if isinstance(part, Picture)]
        if pictures and self.processor is None:
            raise cannot_take("pictures")
        if not all(picture.is_inline for picture in pictures):
            raise cannot_take("a picture by its address")
        # Both would take constrained decoding.
        if conversation.wants_json:
            raise cannot_take("a response_format")
        if conversation.tool_choice == "required":
            raise cannot_take("a tool_choice that requires a call")

        tools = None
        if request.tools and conversation.tool_choice != "none":
            tools = list(request.tools)
        if tools or any(turn.calls for turn in conversation.turns):
            self._require_tool_support()

        messages = [self._message(turn) for turn in conversation.turns]
        if conversation.system:
            messages.insert(0, {"role": "system", "content": conversation.system})
        return Chat(messages, tools, pictures)

    def render(self, chat: Chat, *, thinking: bool = True) -> str:
        """A chat up to the start of the reply; as plain lines, if the model has no template."""
        template = (self.processor or self.tokenizer).chat_template
        if not template:
            lines = "".join(f"{message['content']}\n" for message in chat.messages)
            return (self.tokenizer.bos_token or "") + lines
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat.messages,
                chat_template=template if self.processor else None,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=True,
                **dict.fromkeys(THINKING_OFF, thinking),
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"The chat template refuses these messages: {error}", 400) from None
        return text

    def _message(self, turn: ChatTurn) -> Json:
        message: Json = {"role": turn.role, "content": turn.text}
        if turn.has_pictures:
            message["content"] = [_part_for_template(part) for part in turn.parts]
        if turn.result_of is not None:
            return message | {"tool_call_id": turn.result_of.id, "name": turn.result_of.name}
        if not turn.calls:
            return message
        if self._template_writes_calls:
            return message | {"tool_calls": [_call_for_template(call) for call in turn.calls]}
        # Some templates, such as SmolLM3's, expect them in the text, as the model wrote them.
        lines = [turn.text, *(_call_as_text(call) for call in turn.calls)]
        return message | {"content": "\n".join(filter(None, lines))}

    def _require_tool_support(self) -> None:
        if not self._template_offers_tools:
            raise ModelError(
                f"The chat template of {quoted(self._name, 200)} does not offer tools to call as "
                f"JSON between {CALL_TAGS.open} tags, which is the one form that the embedded "
                "engine reads; use another model, or a server.",
                400,
            )

    @cached_property
    def _template_offers_tools(self) -> bool:
        """Whether the template shows tools, and asks for calls in the form that we read."""
        function = {"name": _TRIAL_NAME, "description": "", "parameters": {"type": "object"}}
        tools = [{"type": "function", "function": function}]
        text = self.render(Chat([{"role": "user", "content": "Hi"}], tools))
        uses_other_syntax = any(mark in text for mark in _OTHER_CALL_SYNTAX)
        return _TRIAL_NAME in text and CALL_TAGS.open in text and not uses_other_syntax

    @cached_property
    def _template_writes_calls(self) -> bool:
        """Whether the template shows an assistant's `tool_calls`, or passes over them."""
        call = _call_for_template(ToolCall(_TRIAL_NAME, "{}", "call_1"))
        messages: list[Json] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done", "tool_call_id": "call_1"},
        ]
        return _TRIAL_NAME in self.render(Chat(messages, None))


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to load a model's files in the block into a message for the user."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"`model`: cannot load {quoted(name)} ({cause}); give a Hugging Face name or a folder."
        ) from None


def _part_for_template(part: str | Picture) -> Json:
    if isinstance(part, Picture):
        return {"type": "image"}
    return {"type": "text", "text": part}


def _call_for_template(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_of(call)}
    return {"id": call.id, "type": "function", "function": function}


def _call_as_text(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": arguments_of(call)}, ensure_ascii=False)
    return f"{CALL_TAGS.open}\n{body}\n{CALL_TAGS.close}"
