"""Thinking that a provider has signed, and wants back beside the tool calls that it led to.

A message holds it as `reasoning_details`, in OpenRouter's form, whichever provider it came from.
"""

from collections.abc import Sequence

from thinkclock.core.chat import Json

FIELD = "reasoning_details"
_TEXT = "reasoning.text"
_ENCRYPTED = "reasoning.encrypted"
_ANTHROPIC = "anthropic-claude-v1"
_GEMINI = "google-gemini-v1"
_OPENAI = "openai-responses-v1"
_STREAMED_PARTS = {_TEXT: "text", "reasoning.summary": "summary"}
"""The types of detail that come in pieces, each with the part that is split."""


def joined(pieces: Sequence[Json]) -> list[Json]:
    """Details as a whole reply has them, from the pieces in which they were streamed.

    >>> joined([{"type": _TEXT, "text": "2 +"}, {"type": _TEXT, "text": " 2", "signature": "s"}])
    [{'type': 'reasoning.text', 'text': '2 + 2', 'signature': 's'}]
    """
    details: list[Json] = []
    for piece in pieces:
        if not details or not _continues(piece, details[-1]):
            details.append(dict(piece))
            continue
        detail = details[-1]
        part = _STREAMED_PARTS[piece["type"]]
        text = (detail.get(part) or "") + (piece.get(part) or "")
        detail.update({name: value for name, value in piece.items() if value})
        detail[part] = text
    return details


def of_anthropic_block(block: Json, index: int) -> Json:
    """The detail for a block of the type `thinking` or `redacted_thinking`."""
    if block["type"] == "thinking":
        detail = {"type": _TEXT, "text": block["thinking"], "signature": block["signature"]}
    else:
        detail = {"type": _ENCRYPTED, "data": block["data"]}
    return detail | {"format": _ANTHROPIC, "index": index}


def anthropic_blocks(details: Sequence[Json]) -> list[Json]:
    """The blocks among some details that Anthropic has signed."""
    blocks = []
    for detail in details:
        if detail.get("format") != _ANTHROPIC:
            continue
        if detail.get("type") == _ENCRYPTED:
            blocks.append({"type": "redacted_thinking", "data": detail.get("data")})
        elif detail.get("signature"):
            thinking = detail.get("text") or ""
            blocks.append(
                {"type": "thinking", "thinking": thinking, "signature": detail["signature"]}
            )
    return blocks


def of_openai_item(item: Json, index: int) -> Json:
    """The detail for a `reasoning` item that has encrypted content."""
    detail = {"type": _ENCRYPTED, "data": item["encrypted_content"], "id": item.get("id")}
    return detail | {"format": _OPENAI, "index": index}


def openai_items(details: Sequence[Json]) -> list[Json]:
    """The `reasoning` items among some details that OpenAI has encrypted."""
    return [
        {
            "type": "reasoning",
            "id": each.get("id"),
            "summary": [],
            "encrypted_content": each["data"],
        }
        for each in details
        if each.get("format") == _OPENAI and each.get("data")
    ]


def of_gemini_call(call_id: str, signature: str, index: int) -> Json:
    """The detail for a call that Gemini has signed. The signature is in base64."""
    return {"type": _ENCRYPTED, "data": signature, "id": call_id, "format": _GEMINI, "index": index}


def gemini_signature(details: Sequence[Json], call_id: str | None) -> str | None:
    """The signature of one call, if it is among some details."""
    for detail in details:
        if detail.get("format") == _GEMINI and detail.get("id") == call_id:
            return str(detail.get("data"))
    return None


def _continues(piece: Json, detail: Json) -> bool:
    """Whether a streamed piece belongs to the previous detail, rather than starting a new one."""
    is_same_block = all(piece.get(name) == detail.get(name) for name in ("type", "index"))
    # A signature comes last, so what follows one is a new block.
    return is_same_block and piece.get("type") in _STREAMED_PARTS and not detail.get("signature")
