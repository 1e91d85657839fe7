"""A scripted model, served on loopback in four wire formats.

A prompt "need 40 say 7" is answered "7" after 40 or more tokens of thinking, and "-1" after fewer.
"""

import asyncio
import json
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Message
from thinkclock.core.concurrency import in_virtual_time as in_virtual_time
from thinkclock.core.reply import End
from thinkclock.govern.outcome import Outcome, Slo
from thinkclock.models.protocol import Answer, Capabilities, Control, Model, Thinking
from thinkclock.thinking.check import QUESTION
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop

EFFORTS = {"none": 0, "low": 10, "medium": 40, "high": 100}
SIGNATURE = "signed-by-the-server"
TOOL_CALL = [
    {"index": 0, "id": "call_1", "type": "function", "function": {"name": "add", "arguments": ""}},
    {"index": 0, "function": {"arguments": '{"a": 1,'}},
    {"index": 0, "function": {"arguments": ' "b": 2}'}},
]
GEMINI_CALLS = [
    {"functionCall": {"name": "add", "args": {"a": 1, "b": 2}}},
    {"functionCall": {"name": "now"}},
]


def anthropic_call(index, name, pieces):
    block = {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": {}}
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for piece in pieces:
        delta = {"type": "input_json_delta", "partial_json": piece}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


ANTHROPIC_CALLS = [
    *anthropic_call(1, "add", ["", '{"a": 1,', ' "b": 2}']),
    *anthropic_call(2, "now", [""]),
]


async def in_blocks(events):
    """Claude's events, with the start and stop of each block, and a signature on its thinking."""
    index, kind, is_signed = -1, None, False
    async for event in events:
        delta = event.get("delta", {}).get("type", "")
        starts = event.get("content_block")
        if delta in ("text_delta", "thinking_delta") and delta != f"{kind}_delta":
            name = delta.removesuffix("_delta")
            starts = {"type": name, name: ""} | ({"signature": ""} if name == "thinking" else {})
        is_signed = is_signed or delta == "signature_delta"
        if kind and (starts or event["type"] in ("message_delta", "content_block_stop")):
            if kind == "thinking" and not is_signed:
                signature = {"type": "signature_delta", "signature": SIGNATURE}
                yield {"type": "content_block_delta", "index": index, "delta": signature}
            yield {"type": "content_block_stop", "index": index}
            kind = None
        if starts:
            index, kind, is_signed = index + 1, starts["type"], False
            yield {"type": "content_block_start", "index": index, "content_block": starts}
        if event["type"] not in ("content_block_start", "content_block_stop"):
            yield event | {"index": index} if "index" in event else event


def item_events(index, item, pieces=()):
    """The Responses events that open an item, those for a piece of its text, and its last."""
    place = {"item_id": item["id"], "output_index": index}
    if item["type"] == "reasoning":
        field, part, stem = "summary", {"type": "summary_text"}, "reasoning_summary"
        place, names = place | {"summary_index": 0}, (f"{stem}_part", f"{stem}_text")
    else:
        field, part = "content", {"type": "output_text", "annotations": []}
        place, names = place | {"content_index": 0}, ("content_part", "output_text")
    extra = {"logprobs": []} if field == "content" else {}
    whole = part | {"text": "".join(pieces)}
    opening = [
        {"type": "response.output_item.added", "output_index": index, "item": item | {field: []}},
        {"type": f"response.{names[0]}.added", "part": part | {"text": ""}, **place},
    ]
    closing = [
        {"type": f"response.{names[1]}.done", "text": whole["text"], **place, **extra},
        {"type": f"response.{names[0]}.done", "part": whole, **place},
        item_done(index, item | {field: [whole]}),
    ]
    return opening, {"type": f"response.{names[1]}.delta", **place, **extra}, closing


def item_done(index, item):
    return {"type": "response.output_item.done", "output_index": index, "item": item}


def solve(prompt, thought):
    found = re.search(r"need (\d+) say (\S+)", prompt)
    return found[2] if found and thought >= int(found[1]) else "-1"


@dataclass
class Script:
    length: int = 100
    first_s: float | Callable = 0
    token_s: float | Callable = 0
    answer: Callable = solve
    thinking_field: str = "reasoning_content"  # or reasoning, content (in tags), or hidden
    prefill: str = "continue"  # or refuse, or restart
    obeys: bool = True
    usage: str = "inside"  # or apart, zero, total, none
    can_stop: bool = False
    chunk_tokens: int = 1  # more under speculative decoding
    counts_each_chunk: bool = False  # if asked to, as vLLM and SGLang do
    fail: Callable = lambda body: None  # or a status, or a status and an error object
    context: int = 10**9  # the most `max_tokens` that a request may ask for
    rewrite: Callable = lambda chunk: chunk  # or None, which ends the stream there
    models: tuple = ("Qwen/Qwen3-8B",)
    identity: dict = field(default_factory=lambda: {"model": "m"})
    url: str = ""
    requests: list = field(default_factory=list)
    keys: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    urls: list = field(default_factory=list)
    generated: int = 0
    open: int = 0
    most_open: int = 0
    stopped: set = field(default_factory=set)

    async def tokens(self, prompt, budget, most, thought=None, handle=None):
        """Pairs of kind and text, and last the counts."""
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            loop = asyncio.get_running_loop()
            due_s = loop.time() + (self.first_s(prompt) if callable(self.first_s) else self.first_s)
            length = min(self.length, budget) if self.obeys and budget is not None else self.length
            counts = {"thinking": 0, "answer": 0, "finish": "stop"}

            async def spend(kind):
                nonlocal due_s
                await asyncio.sleep(due_s - loop.time())
                counts[kind] += 1
                self.generated += 1
                due_s += self.token_s(counts) if callable(self.token_s) else self.token_s

            while (
                thought is None
                and counts["thinking"] < min(length, most)
                and handle not in self.stopped
            ):
                await spend("thinking")
                yield "thinking", f"t{counts['thinking']} "
            seen = counts["thinking"] if thought is None else len(re.findall(r"t\d+ ", thought))
            for word in re.findall(r"\S+\s*", self.answer(prompt, seen)):
                if counts["thinking"] + counts["answer"] >= most:
                    counts["finish"] = "length"
                    break
                await spend("answer")
                yield "answer", word
            yield "end", counts
        finally:
            self.open -= 1

    def usage_of(self, counts):
        thinking, answer = counts["thinking"], counts["answer"]
        output = answer if self.usage == "apart" else thinking + answer
        usage = {
            "prompt_tokens": 200,
            "completion_tokens": output,
            "total_tokens": 200 + thinking + answer,
        }
        if self.usage != "total":
            usage["completion_tokens_details"] = {
                "reasoning_tokens": thinking * (self.usage != "zero")
            }
        return usage

    async def chat(self, body):
        last, handle = body["messages"][-1], f"reply-{len(self.requests)}"
        prompt = next(
            Message.parse(m).text for m in reversed(body["messages"]) if m["role"] == "user"
        )
        thought = (
            last["content"] if last["role"] == "assistant" and self.prefill == "continue" else None
        )
        budget = body.get("thinking_token_budget", body.get("reasoning_budget_tokens"))
        budget = EFFORTS.get(body.get("reasoning_effort"), budget)
        most = body.get("max_tokens") or body.get("max_completion_tokens") or 10**9
        head = {"id": handle, "object": "chat.completion.chunk", "created": 0} | self.identity

        is_asked = body.get("stream_options", {}).get("continuous_usage_stats")
        sent = []
        held = []

        def chunk(delta, finish=None):
            whole = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            if self.counts_each_chunk and is_asked:
                whole["usage"] = {"prompt_tokens": 200, "completion_tokens": len(sent)}
            return whole

        yield chunk({"role": "assistant", "content": ""})
        inline, thinking = self.thinking_field == "content", False
        async for kind, text in self.tokens(prompt, budget, most, thought, handle):
            if inline and kind != "end" and thinking != (thinking := kind == "thinking"):
                yield chunk({"content": "<think>" if thinking else "</think>"})
            if kind != "end":
                sent.append(text)
            if kind == "thinking" and self.thinking_field != "hidden":
                held.append(text)
                if len(held) == self.chunk_tokens:
                    yield chunk({self.thinking_field: "".join(held)})
                    held.clear()
            elif kind == "answer" and "tools" not in body:
                yield chunk({"content": text})
            elif kind == "end":
                for call in TOOL_CALL if "tools" in body else ():
                    yield chunk({"tool_calls": [call]})
                yield chunk({}, "tool_calls" if "tools" in body else text["finish"])
                if self.usage != "none":
                    usage = self.usage_of(text)
                    if self.counts_each_chunk and thought is not None:
                        # As recorded from vLLM: all of a forced answer is counted as thinking.
                        usage["completion_tokens_details"] = {"reasoning_tokens": text["answer"]}
                    yield head | {"choices": [], "usage": usage}

    async def whole_chat(self, body):
        message, reply = {"role": "assistant", "content": "", self.thinking_field: ""}, {}
        async for chunk in self.chat(body):
            reply |= chunk
            for choice in chunk["choices"]:
                for name in {"content", self.thinking_field} & choice["delta"].keys():
                    message[name] += choice["delta"][name]
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return reply | {"object": "chat.completion", "choices": choices}

    async def anthropic(self, body):
        thinking = body.get("thinking", {"type": "disabled"})
        budget = thinking.get("budget_tokens", 0 if thinking["type"] == "disabled" else None)
        budget = EFFORTS.get(body.get("output_config", {}).get("effort"), budget)
        message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
        yield {
            "type": "message_start",
            "message": message | {"usage": {"input_tokens": 200, "output_tokens": 1}},
        }
        prompt = Message.parse(body["messages"][-1]).text
        async for kind, text in self.tokens(prompt, budget, body["max_tokens"]):
            if kind == "answer" and "tools" in body:
                for event in ANTHROPIC_CALLS:
                    yield event
            elif kind == "end":
                usage = {"output_tokens": text["thinking"] + text["answer"]}
                usage["output_tokens_details"] = {"thinking_tokens": text["thinking"]}
                reason = "end_turn" if text["finish"] == "stop" else "max_tokens"
                reason = "tool_use" if "tools" in body else reason
                yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
            elif kind == "answer" or thinking.get("display") == "summarized":
                name = "thinking" if kind == "thinking" else "text"
                yield {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": f"{name}_delta", name: text},
                }
        yield {"type": "message_stop"}

    async def responses(self, body):
        reasoning, number = body.get("reasoning", {}), len(self.requests)
        said = body["input"] if isinstance(body["input"], str) else json.dumps(body["input"][-1])
        response = {"id": "resp_1", "object": "response", "created_at": 0, "output": []}
        response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        response |= self.identity
        yield {"type": "response.created", "response": response | {"status": "in_progress"}}
        items = {
            "thinking": {"type": "reasoning", "id": f"rs_{number}", "encrypted_content": SIGNATURE},
            "answer": {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            | {"status": "completed"},
        }
        output, kind, pieces = [], None, []
        most = body.get("max_output_tokens") or 10**9
        budget = EFFORTS.get(reasoning.get("effort"))
        async for now, text in self.tokens(said.replace('"', " "), budget, most):
            if now == "answer" and "tools" in body:
                continue
            if kind and now != kind:
                for event in item_events(len(output), items[kind], pieces)[2]:
                    yield event
                output.append(event["item"])
            if now == "end":
                break
            opening, delta, _ = item_events(len(output), items[now])
            if now != kind:
                kind, pieces = now, []
                for event in opening:
                    yield event
            if now == "answer" or reasoning.get("summary"):
                pieces.append(text)
                yield delta | {"delta": text}
        if "tools" in body:
            call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add"}
            place = {"output_index": len(output), "item_id": "fc_1"}
            yield {"type": "response.output_item.added", "item": call | {"arguments": ""}, **place}
            for piece in ('{"a": 1,', ' "b": 2}'):
                yield {"type": "response.function_call_arguments.delta", "delta": piece, **place}
            output.append(call | {"arguments": '{"a": 1, "b": 2}'})
            yield item_done(len(output) - 1, output[-1])
        written = text["thinking"] + text["answer"]
        usage = {"input_tokens": 200, "output_tokens": written, "total_tokens": 200 + written}
        usage["input_tokens_details"] = {"cached_tokens": 64, "cache_write_tokens": 32}
        usage["output_tokens_details"] = {"reasoning_tokens": text["thinking"]}
        status = "completed" if text["finish"] == "stop" else "incomplete"
        ended = response | {"status": status, "output": output, "usage": usage}
        yield {"type": f"response.{status}", "response": ended}

    async def gemini(self, body):
        config = body["generationConfig"]
        thinking = {
            name.replace("_", "").lower(): v for name, v in config.get("thinkingConfig", {}).items()
        }
        budget = EFFORTS.get(
            thinking.get("thinkinglevel", "").lower(), thinking.get("thinkingbudget")
        )
        prompt, most = (
            body["contents"][-1]["parts"][0].get("text", ""),
            config.get("maxOutputTokens", 10**9),
        )
        async for kind, text in self.tokens(prompt, None if budget == -1 else budget, most):
            if kind == "end":
                usage = {
                    "thoughtsTokenCount": text["thinking"],
                    "candidatesTokenCount": text["answer"],
                }
                reason = "STOP" if text["finish"] == "stop" else "MAX_TOKENS"
                yield {
                    "candidates": [{"finishReason": reason}],
                    "usageMetadata": usage | {"promptTokenCount": 200},
                }
            else:
                part = {"text": text, "thought": kind == "thinking"}
                parts = GEMINI_CALLS if kind == "answer" and "tools" in body else [part]
                yield {"candidates": [{"content": {"role": "model", "parts": parts}}]}

    def answer_the_search(self, body):
        """At once and off the record: as a server that reads only `content`, and counts it."""
        is_prefilled = body["messages"][-1]["role"] == "assistant"
        if is_prefilled and self.prefill == "refuse":
            return JSONResponse({"error": {"message": "no prefill"}}, 400)
        field = "content" if is_prefilled and self.prefill == "continue" else "reasoning"
        words = sum(len(message["content"].split()) for message in body["messages"])
        chunk = {"choices": [{"delta": {field: "42"}, "finish_reason": "stop"}]} | self.identity
        if self.usage != "none":
            chunk["usage"] = {"prompt_tokens": words, "completion_tokens": 1}
        return StreamingResponse([f"data: {json.dumps(chunk)}\n\n"], media_type="text/event-stream")

    def dialect_at(self, path):
        if "/chat/" in path:
            return self.chat
        if "/messages" in path or "/publishers/anthropic/" in path:
            return lambda body: in_blocks(self.anthropic(body))
        return self.responses if path.endswith("/responses") else self.gemini

    async def handle(self, request):
        body, path = await request.json(), request.url.path
        if path.endswith("/control"):
            if self.can_stop:
                self.stopped.add(body["id"])
            return JSONResponse({"success": self.can_stop}, 200 if self.can_stop else 404)
        if path.endswith(("/apply-template", "/tokenize")):
            return JSONResponse({}, 404)
        if QUESTION in json.dumps(body):
            return self.answer_the_search(body)
        self.requests.append(body)
        self.headers.append(request.headers)
        self.urls.append(str(request.url))
        self.keys.append(request.headers.get("authorization"))
        if body.get("max_tokens", 0) > self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return JSONResponse({"error": {"message": message}}, 400)
        refused = self.prefill == "refuse" and body["messages"][-1]["role"] == "assistant"
        status = 400 if refused else self.fail(body)
        if isinstance(status, tuple):
            return JSONResponse({"error": status[1]}, status[0])
        if status:
            error = {"message": f"no, {request.headers.get('authorization')}", "code": status}
            return JSONResponse({"error": error}, status, {"retry-after-ms": "20"})
        dialect = self.dialect_at(path)
        if dialect == self.chat and not body.get("stream"):
            return JSONResponse(await self.whole_chat(body))

        async def events():
            async for event in dialect(body):
                event = self.rewrite(event)
                if event is None:
                    return
                name = f"event: {event['type']}\n" if "type" in event else ""
                yield f"{name}data: {json.dumps(event)}\n\n"
            if dialect == self.chat:
                yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    def app(self):
        async def models(_):
            return JSONResponse(
                {"data": [{"id": name, "owned_by": "vllm"} for name in self.models]}
            )

        others = Route("/{path:path}", self.handle, methods=["POST"])
        return Starlette(routes=[Route("/v1/models", models), others])


@dataclass
class Direct(Model):
    """The same script with no server, so that it can run in virtual time."""

    script: Script
    controls: tuple = (Control.CUT,)
    least_budget: int = 1
    name: str = "m"

    def __post_init__(self):
        self.capabilities = Capabilities(controls=self.controls, least_budget=self.least_budget)

    async def stream(self, call):
        script = self.script
        script.requests.append(call)
        tokens = script.tokens(
            call.request.prompt,
            EFFORTS.get(call.budget.label, call.budget.tokens),
            call.request.max_tokens or 10**9,
            call.thought,
        )
        async with aclosing(tokens):
            async for kind, text in tokens:
                if kind != "end":
                    yield (Thinking if kind == "thinking" else Answer)(text, 1)
                elif script.usage == "none":
                    yield End()
                else:
                    yield End(
                        finish=text["finish"],
                        prompt_tokens=200,
                        thinking_tokens=text["thinking"],
                        output_tokens=text["thinking"] + text["answer"],
                    )


async def one_call(model, request):
    """The reply of one call, which nothing restrains."""
    return await ThinkingLoop(model, request, LoopSettings()).run()


async def heard(governor, request, deadline_s):
    """A governor's reply, and each chunk that a caller that streams got, with the time it took."""
    now = asyncio.get_running_loop().time
    outcome = Outcome(slo=Slo(arrived_s=now(), deadline_s=deadline_s), request=request)
    batches = governor.stream(outcome)
    chunks = [(each, outcome.since_arrival(now())) async for batch in batches for each in batch]
    return outcome.reply, chunks


async def under_budget(model, request, budget, limits):
    return await limits.loop(model, request, Budget.parse(budget, "a test")).run()


def spend_cpu(seconds):
    """In virtual time: hold the loop up for so long, as work on the CPU would."""
    asyncio.get_running_loop().clock.now_s += seconds


def eventually(holds, seconds=60):
    """Waits for another thread or process to make something true."""
    give_up = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < give_up, "it never became true"
        time.sleep(0.005)


@contextmanager
def serving(app):
    """Runs an ASGI app in a thread, and gives its address."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
