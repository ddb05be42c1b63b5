"""toolnexus, gates raised. Variant "threads" also widens asyncio's default executor, its hidden gate."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import script

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, Budget, agent

WIDE = 100_000


def generate(request):  # must be synchronous; toolnexus calls it on a worker thread
    text, calls = script.reply(request["model"], *script.read_chat(request["messages"]), ("agent", "prompt"))
    return {"content": text, "tool_calls": [{"id": i, "name": n, "arguments": a} for i, n, a in calls]}


def build(url, boss_model, worker_model, variant):
    if variant == "threads":
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1024))
    common = {"does": "works", "soul": script.INSTRUCTIONS}
    worker = agent("worker", model=worker_model, uses={"tools": [define_tool(script.lookup)]}, **common)
    boss = agent("boss", model=boss_model, team=[worker], budget=Budget(max_concurrent=WIDE), **common)
    model = {"llm": {"base_url": url, "style": "openai", "api_key": "mock"}} if url else {"in_process": generate}

    def runner(top):
        registry = top.registry()

        async def run(prompt):  # Agent.run() takes no in_process= and closes nothing when cancelled
            runtime = AgentRuntime(registry=registry, max_concurrent_turns=WIDE, **model)
            handle = runtime.spawn(runtime.root, top.name)
            runtime.wake(handle, prompt)
            try:
                return (await runtime.wait(handle)).text
            finally:
                await runtime.close(runtime.root, force=True)

        return run

    return runner(worker), runner(boss)
