"""The programs of `benchmarks.tokens`: a quick model server, and the barest relay in front of one.

python -m benchmarks.relay upstream TOKEN_S --port PORT
python -m benchmarks.relay relay UPSTREAM_PORT --port PORT
"""

import asyncio
import json
import re
import sys
from contextlib import suppress

import uvloop

from thinkclock.thinking.check import QUESTION

ANSWER_TOKENS = 8
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENT = (
    'data: {"id":"chatcmpl-8f1c2d3e4b5a6978","object":"chat.completion.chunk","created":1798600000,'
    '"model":"m","choices":[{"index":0,"delta":{"%s":" word"},"logprobs":null,"finish_reason":%s,'
    '"token_ids":null}],"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
    '"completion_tokens_details":{"reasoning_tokens":%d}}}\n\n'
)
"""A chunk as vLLM 0.32 sends it."""


def _framed(text):
    return b"%x\r\n%s\r\n" % (len(text), text.encode())


def _chunks(body):
    """A prompt `think N` gets that much thinking, and a forced call only its answer."""
    asked = re.search(r"think (\d+)", str(body["messages"][0]))
    thinking = int(asked[1]) if asked and body["messages"][-1]["role"] == "user" else 0
    prompt = len(str([each["content"] for each in body["messages"]]).split())
    total = thinking + (1 if QUESTION in str(body) else ANSWER_TOKENS)
    for count in range(1, total + 1):
        field = "reasoning" if count <= thinking else "content"
        finish = '"stop"' if count == total else "null"
        event = _EVENT % (field, finish, prompt, prompt + count, count, min(count, thinking))
        yield _framed(event)
    yield _framed("data: [DONE]\n\n") + _framed("")


class Upstream(asyncio.Protocol):
    """Like a GPU, it writes one token for every stream at each step."""

    streams: dict = {}  # noqa: RUF012

    def connection_made(self, transport):
        self.transport = transport
        self.received = b""

    def connection_lost(self, _):
        self.streams.pop(self, None)

    def data_received(self, data):
        self.received += data
        head, _, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head.lower())
        if not length or len(body) < int(length[1]):
            return
        self.received = b""
        if b"/chat/completions" not in head:
            self.transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            return
        self.transport.write(_HEAD)
        self.streams[self] = _chunks(json.loads(body))


async def upstream(token_s, port):
    loop = asyncio.get_running_loop()
    await loop.create_server(Upstream, "127.0.0.1", port, backlog=4096)
    step_s = loop.time()
    while True:
        step_s = max(step_s + token_s, loop.time())
        await asyncio.sleep(step_s - loop.time())
        for stream, chunks in list(Upstream.streams.items()):
            chunk = next(chunks, None)
            if chunk is None:
                del Upstream.streams[stream]
            else:
                stream.transport.write(chunk)


async def relay(upstream_port, port):
    """Copy bytes both ways, with asyncio's streams, and look at none."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream_port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(connect, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    program, setting, _, port = sys.argv[1:]
    if program == "upstream":
        uvloop.run(upstream(float(setting), int(port)))
    else:
        asyncio.run(relay(int(setting), int(port)))
