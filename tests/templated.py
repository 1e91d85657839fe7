"""A server that renders real chat templates with transformers, as vLLM and SGLang do.

Its model only looks at the prompt. If the thinking there is closed it answers; if not, it thinks.
"""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

THINK = ("<think>", "</think>")
MARKS = {
    "gptoss": ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
}
"""What opens and what closes the thinking of the families that do not use THINK."""
THOUGHT_TOKENS = [f"step{number} " for number in range(40)]


def template_file(family):
    trl = find_spec("trl") or pytest.skip("trl, which ships the chat templates, is not installed")
    return Path(trl.origin).parent / "chat_templates" / f"{family}.jinja"


@dataclass
class TemplatedServer:
    """Each character is a token.

    Attributes:
        family: The name of one of trl's templates.
        kind: `vllm` or `sglang`.
        shows_prompts: False for one behind a gateway, which passes on only the chat route.
        prompts: All that its model has read.
        bodies: The requests that those were made from.
    """

    family: str
    kind: str = "vllm"
    shows_prompts: bool = True
    prompts: list = field(default_factory=list)
    bodies: list = field(default_factory=list)

    @property
    def marks(self):
        return MARKS.get(self.family, THINK)

    def render(self, body):
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = [dict(message) for message in body["messages"]]
        continues = body.get("continue_final_message", False)
        appended = ""
        # SGLang puts a prefill after the generation prompt. For gpt-oss, vLLM continues nothing.
        if continues and self.kind == "sglang":
            appended = messages.pop()["content"]
            continues = False
        elif self.family == "gptoss":
            continues = False
        [prompt], _ = render_jinja_template(
            [messages],
            chat_template=template_file(self.family).read_text(),
            continue_final_message=continues,
            add_generation_prompt=not continues,
            bos_token="",
            eos_token="<eos>",
            **({"enable_thinking": True} | body.get("chat_template_kwargs", {})),
        )
        return prompt + appended

    def reply_of(self, prompt):
        """The part of a prompt that follows the user's question."""
        return prompt.rpartition("?")[2]

    def stream(self, prompt, body):
        self.prompts.append(prompt)
        self.bodies.append(body)
        tokens = [("content", text) for text in ("42", "}", " Because", ".")]
        # gpt-oss thinks anew in every turn that it starts.
        if self.marks[1] not in self.reply_of(prompt).rpartition("<|start|>")[2]:
            thinking = [("reasoning", text) for text in ("\n", *THOUGHT_TOKENS)]
            tokens = [("tag", ""), *thinking, ("tag", ""), ("content", "\n"), *tokens]
        chunks = self.chunks(prompt, tokens[: body.get("max_tokens")], body)
        events = (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return StreamingResponse(events, media_type="text/event-stream")

    def chunks(self, prompt, tokens, body):
        """A stream as in the recordings of vLLM, which tests/vllm holds this to."""
        is_raw = "prompt" in body
        has_tags = any(kind == "tag" for kind, _ in tokens)

        def usage(count):
            # With no tag in the output, vLLM's parser counts all of it as thinking.
            thinking = sum(kind == "reasoning" or not has_tags for kind, _ in tokens[:count])
            return {
                "prompt_tokens": len(prompt),
                "total_tokens": len(prompt) + count,
                "completion_tokens": count,
                "completion_tokens_details": {"reasoning_tokens": thinking},
            }

        def chunk(choice, count):
            own_fields = {"matched_stop": None} if self.kind == "sglang" else {}
            return {"choices": [choice | own_fields], "usage": usage(count)}

        if not is_raw:
            yield chunk({"delta": {"role": "assistant", "content": ""}}, 0)
        for count, (kind, text) in enumerate(tokens, start=1):
            if kind == "tag":
                continue  # it is counted, with the next token
            choice = {"text": text} if is_raw else {"delta": {kind: text}}
            if body.get("logprobs") and is_raw:
                choice["logprobs"] = {"token_logprobs": [-0.5]}
            elif body.get("logprobs"):
                choice["logprobs"] = {"content": [{"token": text, "logprob": -0.5}]}
            choice["finish_reason"] = "stop" if count == len(tokens) else None
            yield chunk(choice, count)
        cached = {"prompt_tokens_details": {"cached_tokens": 0}}
        yield {"choices": [], "usage": usage(len(tokens)) | cached}

    def respond(self, route, body):
        is_sglang = self.kind == "sglang"
        if route == "/v1/chat/completions":
            return self.stream(self.render(body), body)
        if not self.shows_prompts or route == "/apply-template":
            return JSONResponse({}, 404)
        if route == "/v1/completions":
            if is_sglang and body["max_tokens"] is None:
                raise ValueError("max_tokens: Input should be a valid integer")
            return self.stream(body["prompt"], body)
        if route == "/detokenize":
            return JSONResponse(
                {"text" if is_sglang else "prompt": "".join(map(chr, body["tokens"]))}
            )
        if is_sglang and body.get("add_generation_prompt") is False:
            raise ValueError("continue_final_message needs add_generation_prompt to open the turn.")
        tokens = list(map(ord, self.render(body)))
        return JSONResponse({"tokens": tokens, "count": len(tokens)})

    async def handle(self, request):
        import jinja2

        try:
            return self.respond(request.url.path, await request.json())
        except (ValueError, jinja2.TemplateError) as error:
            return JSONResponse({"error": {"message": str(error)}}, 400)

    def app(self):
        return Starlette(routes=[Route("/{path:path}", self.handle, methods=["POST"])])
