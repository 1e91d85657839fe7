import json
import sys
from functools import partial

from langchain.agents import create_agent
from langchain.messages import HumanMessage
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

MODELS = {
    "chat": partial(ChatOpenAI, model="m"),
    "responses": partial(ChatOpenAI, model="m", use_responses_api=True),
    "messages": partial(ChatAnthropic, model="m"),
}


def add(a: int, b: int) -> int:
    """Sum."""
    return a + b


def now() -> str:
    """The time."""
    return "noon"


def main(api):
    model = MODELS[api]()
    first = model.invoke("one")
    second = model.invoke([HumanMessage("one"), first, HumanMessage("two")])
    with_tools = create_agent(model, [add, now]).invoke({"messages": [HumanMessage("tools")]})

    stream = {"thinking": "", "text": ""}
    for chunk in model.stream("stream"):
        stream["thinking"] += "".join(block.get("reasoning", "") for block in chunk.content_blocks)
        stream["text"] += chunk.text

    cut = MODELS[api](default_headers={"X-Deadline": "60s"}).invoke("cut")
    prompt_tokens = cut.usage_metadata["input_tokens"]
    if api == "messages":
        prompt_tokens = model.get_num_tokens_from_messages([HumanMessage("one")])
    return {
        "turns": [first.text, second.text],
        "tools": with_tools["messages"][-1].text,
        "stream": stream,
        "cut": cut.text,
        "prompt_tokens": prompt_tokens,
    }


print(json.dumps(main(sys.argv[1])))
