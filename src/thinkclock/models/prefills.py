"""A forced answer's request, in each of the ways in which a server may take a thought."""

from thinkclock.core.chat import Json, Request
from thinkclock.models.answers import CALL_TAGS
from thinkclock.models.protocol import Call, ModelError, Prefill
from thinkclock.models.tags import THINK, Tags, tags_of

SERVER_PREFILLS = (Prefill.FIELD, Prefill.CONTENT, Prefill.SPACED, Prefill.RAW)
"""The ways to try on a server that renders a chat template, best first."""
THINKING_OFF = {"enable_thinking": False, "thinking": False}
"""The switch of a chat template. DeepSeek's reads the second name, and most others the first."""


def prefilled_message(call: Call, thought_fields: tuple[str, ...]) -> Json | None:
    """The assistant's message that the server is to go on with, if the call needs one.

    Args:
        call: Any call.
        thought_fields: The names under which this server may read a thought that is given apart.
    """
    thought = call.thought
    if thought is None or call.is_raw:
        return None
    if call.prefill is Prefill.SWITCH:
        # The template writes whatever stands for no thinking.
        return {"role": "assistant", "content": call.answer_prefix} if call.answer_prefix else None
    if call.prefill is Prefill.FIELD:
        # llama.cpp drops a message that is empty in both, and the assistant's turn with it.
        apart = dict.fromkeys(thought_fields, thought or "\n")
        return {"role": "assistant", "content": call.answer_prefix, **apart}
    if call.prefill is Prefill.SPACED:
        block = f"{THINK.opening}{thought.strip()}\n{THINK.close}\n\n"
    else:
        block = f"{THINK.opening}{thought}{THINK.closing(thought)}"
    return {"role": "assistant", "content": block + call.answer_prefix}


def raw_prompt(rendered: str, call: Call) -> str:
    """A prompt as the server rendered it, and after it the thought, closed in the model's marks."""
    _refuse_what_text_cannot_carry(rendered, call)
    tags = _tags_in(rendered, call.request)
    thought = call.thought or ""
    return tags.opened(rendered) + thought + tags.closing(thought) + call.answer_prefix


def _tags_in(rendered: str, request: Request) -> Tags:
    """The marks that the template's own part of a prompt shows. A user may write of any."""
    for text in sorted((each.text.strip() for each in request.chat), key=len, reverse=True):
        if tags_of(text) is not THINK:
            rendered = rendered.replace(text, "")
    return tags_of(rendered)


def _refuse_what_text_cannot_carry(rendered: str, call: Call) -> None:
    """A raw completion has no pictures, and its server reads no tool calls out of it."""
    request = call.request
    parts = [part for message in request.chat for part in message.parts]
    lost = None
    if any(part.kind != "text" for part in parts):
        lost = "pictures"
    elif request.tools and request.tool_choice not in (None, "auto", "none"):
        lost = "a required tool call"
    elif request.tools and CALL_TAGS.open not in rendered:
        lost = "tool calls in this model's form"
    if lost is not None:
        raise ModelError(f"An answer is forced here by a raw completion, which has no {lost}.", 400)
