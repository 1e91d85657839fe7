import asyncio
import json
import sys

from pipecat.frames.frames import (
    EndFrame,
    ErrorFrame,
    LLMContextFrame,
    LLMTextFrame,
    LLMThoughtTextFrame,
    MetricsFrame,
)
from pipecat.metrics.metrics import LLMUsageMetricsData
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.anthropic.llm import AnthropicLLMService
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesHttpLLMService
from pipecat.workers.runner import WorkerRunner

SERVICES = {
    "chat": OpenAILLMService,
    "responses": OpenAIResponsesHttpLLMService,
    "messages": AnthropicLLMService,
}


async def add(params: FunctionCallParams, a: int, b: int):
    """Sum."""
    await params.result_callback(a + b)


async def now(params: FunctionCallParams):
    """The time."""
    await params.result_callback("noon")


class Listener(FrameProcessor):
    """Stands where speech synthesis would, and notes what passes."""

    thinking = ""
    text = ""
    prompt_tokens = 0

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMThoughtTextFrame):
            self.thinking += frame.text
        elif isinstance(frame, LLMTextFrame):
            self.text += frame.text
        elif isinstance(frame, MetricsFrame) and isinstance(frame.data[0], LLMUsageMetricsData):
            self.prompt_tokens = frame.data[0].value.prompt_tokens
        await self.push_frame(frame, direction)


async def say(api, context, text, **settings):
    """Run a pipeline until the assistant has answered in words."""
    service = SERVICES[api]
    model = service(api_key="unused", settings=service.Settings(model="m", **settings))
    listener = Listener()
    assistant = LLMAssistantAggregator(context)
    metered = PipelineParams(enable_metrics=True, enable_usage_metrics=True)
    worker = PipelineWorker(Pipeline([model, listener, assistant]), params=metered)

    @assistant.event_handler("on_assistant_turn_stopped")
    async def end_after_words(*_):
        if listener.text:
            await worker.queue_frame(EndFrame())

    @worker.event_handler("on_pipeline_error")
    async def end_on_error(_, frame: ErrorFrame):
        listener.text = frame.error
        await worker.cancel()

    context.add_message({"role": "user", "content": text})
    await worker.queue_frame(LLMContextFrame(context))
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    return listener


async def main(api):
    context = LLMContext()
    turns = [await say(api, context, text) for text in ("one", "two")]
    with_tools = await say(api, LLMContext(tools=[add, now]), "tools")
    stream = await say(api, LLMContext(), "stream")
    cut = await say(api, LLMContext(), "cut", extra={"extra_headers": {"X-Deadline": "60s"}})
    return {
        "turns": [each.text for each in turns],
        "tools": with_tools.text,
        "stream": {"thinking": stream.thinking, "text": stream.text},
        "cut": cut.text,
        "prompt_tokens": cut.prompt_tokens,
    }


print(json.dumps(asyncio.run(main(sys.argv[1]))))
