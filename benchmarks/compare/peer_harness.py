"""pydantic-ai-harness: one `DynamicWorkflow` script over N agents. Prints its CPU seconds, its worker's included."""

import asyncio
import os
import sys

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits
from pydantic_ai_harness import DynamicWorkflow


async def answer(messages, info):
    # Giving usage skips FunctionModel's token estimate.
    return ModelResponse([TextPart("A paragraph. " * 50)], usage=RequestUsage(input_tokens=50, output_tokens=10))


async def run(count):
    code = f"import asyncio\nlen(await asyncio.gather(*[worker(task=str(n)) for n in range({count})]))"

    async def write(messages, info):
        last = messages[-1].parts[-1]
        part = ToolCallPart("run_workflow", {"code": code}) if len(messages) == 1 else TextPart(str(last.content))
        return ModelResponse([part], usage=RequestUsage(input_tokens=50, output_tokens=10))

    worker = Agent(FunctionModel(answer), name="worker", description="answers")
    scripts = DynamicWorkflow(agents=[worker], max_agent_calls=count, forward_usage=False)
    lead = Agent(FunctionModel(write), capabilities=[scripts])
    output = (await lead.run("go", usage_limits=UsageLimits(request_limit=None))).output
    assert output == str(count), output


async def main():
    await run(10)
    began = sum(os.times()[:4])
    await run(int(sys.argv[1]))
    print(sum(os.times()[:4]) - began)


asyncio.run(main())
