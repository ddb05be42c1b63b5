"""LangChain's create_agent (a LangGraph graph, no checkpointer), delegation by a tool that invokes the child."""

import asyncio

import script
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Fake(BaseChatModel):
    role: str

    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        text, calls = script.reply(self.role, messages[1].content, [m.content for m in messages if m.type == "tool"])
        message = AIMessage(text or "", tool_calls=[{"id": i, "name": n, "args": a} for i, n, a in calls])
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages, *args, **kwargs):
        await asyncio.sleep(0)
        return self._generate(messages)


def build(url, boss_model, worker_model, variant):
    def make(name, tool):
        if url:
            from langchain_openai import ChatOpenAI

            model = ChatOpenAI(model=name, base_url=url, api_key="mock")
        else:
            model = Fake(role=name)
        return create_agent(model, [tool], system_prompt=script.INSTRUCTIONS)

    async def run(agent, prompt):
        return (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].content

    async def task(prompt: str) -> str:
        """Delegate to the worker."""
        return await run(worker, prompt)

    worker, boss = make(worker_model, script.lookup), make(boss_model, task)
    return task, lambda prompt: run(boss, prompt)
