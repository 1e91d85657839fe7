import asyncio
import json
import sys
from functools import partial

from anthropic import AsyncAnthropic
from livekit.agents import llm
from livekit.plugins import anthropic, openai
from openai import AsyncOpenAI

DEADLINE = {"X-Deadline": "60s"}
MODELS = {
    "chat": partial(openai.LLM, model="m"),
    "responses": partial(openai.responses.LLM, model="m", use_websocket=False),
    "messages": partial(anthropic.LLM, model="m"),
}


@llm.function_tool
async def add(a: int, b: int) -> int:
    """Sum."""
    return a + b


@llm.function_tool
async def now() -> str:
    """The time."""
    return "noon"


async def say(model, context, text, tools=()):
    """A turn, with its rounds of tool calls, as an AgentSession holds it."""
    context.add_message(role="user", content=text)
    while True:
        reply = await model.chat(chat_ctx=context, tools=list(tools)).collect()
        if not reply.tool_calls:
            context.add_message(role="assistant", content=reply.text)
            return reply
        results = [
            await llm.execute_function_call(call, llm.ToolContext(tools))
            for call in reply.tool_calls
        ]
        context.insert([each.fnc_call for each in results])
        context.insert([each.fnc_call_out for each in results])


async def main(api):
    model = MODELS[api]()
    context = llm.ChatContext()
    turns = [await say(model, context, text) for text in ("one", "two")]
    with_tools = await say(model, llm.ChatContext(), "tools", [add, now])
    stream = await say(model, llm.ChatContext(), "stream")
    if api == "chat":
        within = openai.LLM(model="m", extra_headers=DEADLINE)
    else:
        sdk = AsyncOpenAI if api == "responses" else AsyncAnthropic
        within = MODELS[api](client=sdk(default_headers=DEADLINE))
    cut = await say(within, llm.ChatContext(), "cut")
    return {
        "turns": [each.text for each in turns],
        "tools": with_tools.text,
        "stream": {"thinking": "", "text": stream.text},
        "cut": cut.text,
        "prompt_tokens": cut.usage.prompt_tokens,
    }


print(json.dumps(asyncio.run(main(sys.argv[1]))))
