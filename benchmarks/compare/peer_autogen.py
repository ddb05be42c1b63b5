"""autogen-agentchat. Its agents are stateful and AgentTool forbids parallel calls, so each run gets a new agent."""

import asyncio
import json

import script
from autogen_agentchat.agents import AssistantAgent
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import CreateResult, RequestUsage
from autogen_core.tools import FunctionTool

INFO = {
    "vision": False,
    "function_calling": True,
    "json_output": False,
    "structured_output": False,
    "family": "unknown",
}


class Fake:  # the part of ChatCompletionClient that AssistantAgent uses
    model_info = INFO

    def __init__(self, role):
        self.role = role

    async def create(self, messages, **kwargs):
        await asyncio.sleep(0)
        results = [r.content for m in messages if m.type == "FunctionExecutionResultMessage" for r in m.content]
        text, calls = script.reply(self.role, messages[1].content, results)
        return CreateResult(
            finish_reason="function_calls" if calls else "stop",
            content=[FunctionCall(id_, json.dumps(args), name) for id_, name, args in calls] or text,
            usage=RequestUsage(10, 5),
            cached=False,
        )


def build(url, boss_model, worker_model, variant):
    def runner(name, model, function):
        if url:
            from autogen_ext.models.openai import OpenAIChatCompletionClient

            client = OpenAIChatCompletionClient(model=model, base_url=url, api_key="mock", model_info=INFO)
        else:
            client = Fake(model)
        tools = [FunctionTool(function, function.__doc__)]

        async def task(prompt: str, cancellation_token: CancellationToken) -> str:
            """Delegate to the worker."""
            agent = AssistantAgent(name, client, tools=tools, system_message=script.INSTRUCTIONS, max_tool_iterations=3)
            return (await agent.run(task=prompt, cancellation_token=cancellation_token)).messages[-1].content

        return task

    def with_token(task):  # cancelling the asyncio task alone leaves the children running
        async def run(prompt):
            token = CancellationToken()
            try:
                return await task(prompt, token)
            except asyncio.CancelledError:
                token.cancel()
                raise

        return run

    worker = runner("worker", worker_model, script.lookup)
    return with_token(worker), with_token(runner("boss", boss_model, worker))
