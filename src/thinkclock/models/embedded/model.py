"""The embedded model: any causal language model, or vision model, that transformers can load."""

import io
from base64 import b64decode
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from PIL import Image
from tokenizers.decoders import DecodeStream
from torch import Tensor

from thinkclock.core.chat import Json, Picture
from thinkclock.core.reply import End
from thinkclock.models.answers import with_tool_calls
from thinkclock.models.embedded.engine import Engine, Generation, common_length
from thinkclock.models.embedded.prompts import Chat, Prompts, loading
from thinkclock.models.protocol import (
    Call,
    Capabilities,
    Events,
    Model,
    ModelError,
    Prefill,
    with_counts,
)
from thinkclock.models.tags import Phase, Splitter, tags_of

DEFAULT_TEMPERATURE = 0.6
"""What the makers of most open reasoning models recommend."""


class EmbeddedModel(Model):
    """A model that runs in this process, and thinks unless its switch turns that off.

    Args:
        name: A Hugging Face name, or a folder.
        precision: The type of its weights, if not the engine's default.
    """

    def __init__(self, name: str, precision: str | None = None) -> None:
        self.name = name
        logging: Any = transformers.logging
        logging.disable_progress_bar()
        self._prompts = Prompts(name)
        self._tokenizer = self._prompts.tokenizer
        with loading(name):
            self.engine = Engine(name, precision, self._prompts.processor is not None)
        self._tags = tags_of(str(self._tokenizer.chat_template))
        self._network = self.engine.network
        self.capabilities = Capabilities(hardware=self._network.hardware)

    def preview(self, call: Call) -> Json:
        return self._prompts.preview(call)

    def stream(self, call: Call) -> Events:
        return with_tool_calls(self._text_events(call), call.request)

    async def _text_events(self, call: Call) -> Events:
        """The thinking and the answer, in which any tool calls are still text."""
        generation = self._generation(call)
        prompt_tokens = len(generation.ids)
        output_tokens = 0
        finish = "length"
        token_texts: list[str] = []

        def so_far() -> End:
            logprobs = tuple((generation.logprobs or [])[:output_tokens])
            return End(
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                logprobs=logprobs,
                token_texts=tuple(token_texts[: len(logprobs)]),
            )

        decoder = DecodeStream(skip_special_tokens=False)
        # The prompt has opened the thinking, and for a forced answer has closed it too.
        splitter = Splitter(self._tags, Phase.THINKING if call.thought is None else Phase.ANSWER)
        try:
            async with aclosing(self.engine.generate(generation)) as tokens:
                async for token in tokens:
                    output_tokens += 1
                    if token in self._network.end_ids:
                        finish = "stop"
                        token_texts.append("")
                        break
                    # A token that ends inside a character gives no text yet.
                    text = decoder.step(self._tokenizer.backend_tokenizer, token) or ""
                    token_texts.append(text)
                    events = splitter.feed(text, 1)
                    for event in with_counts(events, so_far()) if call.is_brief else events:
                        yield event
        except RuntimeError as error:
            raise ModelError(f"The embedded model failed: {error}", 500) from None
        for event in splitter.flush():
            yield event
        yield replace(so_far(), finish=finish)

    def _generation(self, call: Call) -> Generation:
        """A call as token ids and sampling settings for the engine."""
        request = call.request
        chat = self._prompts.chat_of(request)
        if chat.pictures:
            text = "".join(self._pieces(chat, call))
            ids, picture_inputs = encode_with_pictures(self._prompts.processor, text, chat.pictures)
            reusable = 0
        else:
            ids, reusable = self._input_ids(chat, call)
            picture_inputs = {}
        limit = self._network.context_tokens
        max_tokens = limit - len(ids)
        if max_tokens < 1:
            message = f"The prompt has {len(ids)} tokens; the model's context length is {limit}."
            raise ModelError(message, 400)
        if request.max_tokens is not None:
            max_tokens = min(max_tokens, request.max_tokens)
        temperature = DEFAULT_TEMPERATURE if request.temperature is None else request.temperature
        seed = None if request.seed is None else abs(request.seed)  # numpy takes none below 0
        logprobs: list[float] | None = [] if call.is_brief else None
        rng = np.random.default_rng(seed)
        return Generation(ids, reusable, max_tokens, temperature, rng, logprobs, picture_inputs)

    def _pieces(self, chat: Chat, call: Call) -> tuple[str, str, str]:
        """The text to read: the prompt, any thinking so far, and what leads into the answer."""
        is_switched_off = call.prefill is Prefill.SWITCH
        closing = ""
        if call.thought is not None and not is_switched_off:
            closing = self._tags.closing(call.thought)
        return self._prompt(chat, is_switched_off), call.thought or "", closing + call.answer_prefix

    def _input_ids(self, chat: Chat, call: Call) -> tuple[list[int], int]:
        """The tokens to read, and how many of the first ones may come from the cache."""
        is_switched_off = call.prefill is Prefill.SWITCH
        prompt, thought, lead_in = map(self._encode, self._pieces(chat, call))
        ids = prompt + thought + lead_in

        if thought:
            return ids, len(prompt + thought)  # an earlier call has cached these
        # The last message is read anew each time, as it would be for a new user: a second
        # attempt at a task must not look faster than the first.
        *earlier, last = chat.messages
        without_last = Chat([*earlier, last | {"content": ""}], chat.tools)
        return ids, common_length(ids, self._encode(self._prompt(without_last, is_switched_off)))

    def _prompt(self, chat: Chat, is_switched_off: bool) -> str:
        """The rendered chat, ending inside an open think tag; if switched off, at the answer."""
        with_thinking = self._prompts.render(chat)
        if not is_switched_off:
            return self._tags.opened(with_thinking)
        without_thinking = self._prompts.render(chat, thinking=False)
        if without_thinking == with_thinking:
            raise ModelError("The chat template has no switch for thinking.", 400)
        return without_thinking

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode_with_pictures(
    processor: Any, text: str, pictures: Sequence[Picture]
) -> tuple[list[int], dict[str, Tensor]]:
    """The tokens of a text that marks the place of each picture, and the network's other inputs."""
    try:
        images = [Image.open(io.BytesIO(b64decode(each.base64))) for each in pictures]
        inputs = processor(
            text=text,
            images=[image.convert("RGB") for image in images],
            add_special_tokens=False,
            return_tensors="pt",
            **_tiling(processor, images),
        )
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ModelError(f"The pictures cannot be read: {error}", 400) from None
    others = {name: inputs[name] for name in inputs if name not in ("input_ids", "attention_mask")}
    return inputs["input_ids"][0].tolist(), others


def _tiling(processor: Any, images: Sequence[Image.Image]) -> dict[str, bool]:
    """Keep pictures that fit in one tile whole.

    SmolVLM and its kin would enlarge even those into 17 tiles, for 17 times the work.
    """
    tile = getattr(processor.image_processor, "max_image_size", None)
    if tile and all(max(image.size) <= tile["longest_edge"] for image in images):
        return {"do_image_splitting": False}
    return {}
