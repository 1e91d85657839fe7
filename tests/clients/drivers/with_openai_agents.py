import asyncio
import json
import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api


@function_tool
def add(a: int, b: int) -> int:
    return a + b


@function_tool
def now() -> str:
    return "noon"


async def main(api):
    if api == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(name="a", model="m")
    first = await Runner.run(agent, "one")
    second = await Runner.run(agent, [*first.to_input_list(), {"role": "user", "content": "two"}])
    with_tools = await Runner.run(agent.clone(tools=[add, now]), "tools")

    stream = {"thinking": "", "text": ""}
    async for event in Runner.run_streamed(agent, "stream").stream_events():
        kind = event.data.type if event.type == "raw_response_event" else None
        if kind == "response.reasoning_summary_text.delta":
            stream["thinking"] += event.data.delta
        elif kind == "response.output_text.delta":
            stream["text"] += event.data.delta

    settings = ModelSettings(extra_headers={"X-Deadline": "60s"})
    cut = await Runner.run(agent.clone(model_settings=settings), "cut")
    return {
        "turns": [first.final_output, second.final_output],
        "tools": with_tools.final_output,
        "stream": stream,
        "cut": cut.final_output,
        "prompt_tokens": cut.context_wrapper.usage.input_tokens,
    }


print(json.dumps(asyncio.run(main(sys.argv[1]))))
