"""pydantic-ai: FunctionModel in process, delegation by a tool that runs the child agent."""

import anyio.lowlevel
import script
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage


def fake(role):
    async def respond(messages, info):
        await anyio.lowlevel.checkpoint()
        results = [p.content for p in messages[-1].parts if p.part_kind == "tool-return"]
        text, calls = script.reply(role, messages[0].parts[-1].content, results)
        parts = [ToolCallPart(name, args, id_) for id_, name, args in calls] or [TextPart(text)]
        # Giving usage skips FunctionModel's token estimate.
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=5))

    return FunctionModel(respond)


def build(url, boss_model, worker_model, variant):
    model = fake
    if url:
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=url, api_key="mock")

        def model(name):
            return OpenAIChatModel(name, provider=provider)

    async def task(prompt: str) -> str:
        """Delegate to the worker."""
        return (await worker.run(prompt)).output

    async def run_boss(prompt):
        return (await boss.run(prompt)).output

    worker = Agent(model(worker_model), name="worker", instructions=script.INSTRUCTIONS, tools=[script.lookup])
    boss = Agent(model(boss_model), name="boss", instructions=script.INSTRUCTIONS, tools=[task])
    return task, run_boss
