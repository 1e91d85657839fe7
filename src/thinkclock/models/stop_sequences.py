"""A request's stop sequences, which are for its answer.

vLLM, SGLang, llama.cpp and Ollama look for them in the thinking too, where a line break would
end the reply before it had begun. So a call that may think is sent without them, and its answer
is ended here.
"""

from contextlib import aclosing
from dataclasses import replace

from thinkclock.core.requests import Request
from thinkclock.core.usage import End
from thinkclock.models.errors import ModelError
from thinkclock.models.protocol import Answer, Events
from thinkclock.models.tags import partial_tag_length

_MOST_SEQUENCES = 256
_LONGEST_SEQUENCE = 256
"""Every chunk of an answer is searched for each of them, on the loop that all requests share."""


def stop_sequences(request: Request) -> list[str]:
    """The request's `stop`, which may be one text or several. Raises ModelError for any other."""
    stop = request.extra.get("stop") or []
    sequences = list(stop) if isinstance(stop, list | tuple) else [stop]
    are_texts = all(isinstance(each, str) and len(each) <= _LONGEST_SEQUENCE for each in sequences)
    if not are_texts or len(sequences) > _MOST_SEQUENCES:
        raise ModelError(
            f'"stop" must be a text of at most {_LONGEST_SEQUENCE} characters, or a list of at '
            f"most {_MOST_SEQUENCES} of them.",
            400,
        )
    return [each for each in sequences if each]


async def until_stop_sequence(events: Events, sequences: list[str]) -> Events:
    """A call's events, up to the first of the sequences in its answer. There it hangs up."""
    held = ""  # the end of the answer so far, while it could be the start of a sequence
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Answer):
                if held and isinstance(event, End):
                    yield Answer(held, 0)
                yield event
                continue

            text = held + event.text
            starts = [text.find(each) for each in sequences if each in text]
            if starts:
                yield replace(event, text=text[: min(starts)])
                yield replace(event.so_far or End(), finish="stop")
                return
            sure_length = len(text) - max(partial_tag_length(text, each) for each in sequences)
            held = text[sure_length:]
            yield replace(event, text=text[:sure_length])
