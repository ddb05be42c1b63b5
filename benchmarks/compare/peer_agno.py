"""agno: a custom Model in process, delegation by a tool that runs the child agent (not Team)."""

import asyncio

import script
from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse


class Fake(Model):
    async def ainvoke(self, messages, **kwargs):
        await asyncio.sleep(0)
        results = [m.content for m in messages if m.role == "tool"]
        return ModelResponse(**script.chat_message(*script.reply(self.id, messages[1].content, results)))

    def unused(self, *args, **kwargs):
        raise NotImplementedError

    invoke = invoke_stream = ainvoke_stream = _parse_provider_response = _parse_provider_response_delta = unused


def build(url, boss_model, worker_model, variant):
    def make(name, tool):
        if url:
            from agno.models.openai import OpenAIChat

            model = OpenAIChat(id=name, base_url=url, api_key="mock")
        else:
            model = Fake(id=name)
        return Agent(name=name, model=model, instructions=script.INSTRUCTIONS, tools=[tool], telemetry=False)

    async def task(prompt: str) -> str:
        """Delegate to the worker."""
        return (await worker.arun(prompt)).content

    async def run_boss(prompt):
        return (await boss.arun(prompt)).content

    worker, boss = make(worker_model, script.lookup), make(boss_model, task)
    return task, run_boss
