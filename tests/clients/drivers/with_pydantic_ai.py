import asyncio
import json
import sys

from pydantic_ai import Agent, PartEndEvent

MODELS = {"chat": "openai-chat:m", "responses": "openai-responses:m", "messages": "anthropic:m"}


def add(a: int, b: int) -> int:
    return a + b


def now() -> str:
    return "noon"


async def main(api):
    agent = Agent(MODELS[api])
    first = await agent.run("one")
    second = await agent.run("two", message_history=first.all_messages())
    with_tools = await Agent(MODELS[api], tools=[add, now]).run("tools")

    stream = {"thinking": "", "text": ""}
    async with agent.run_stream_events("stream") as events:
        async for event in events:
            if isinstance(event, PartEndEvent):
                stream[event.part.part_kind] += event.part.content

    cut = await agent.run("cut", model_settings={"extra_headers": {"X-Deadline": "60s"}})
    return {
        "turns": [first.output, second.output],
        "tools": with_tools.output,
        "stream": stream,
        "cut": cut.output,
        "prompt_tokens": cut.usage.input_tokens,
    }


print(json.dumps(asyncio.run(main(sys.argv[1]))))
