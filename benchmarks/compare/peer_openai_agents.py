"""openai-agents: a custom Model in process, delegation by Agent.as_tool()."""

import asyncio
import json

import script
from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    Runner,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

set_tracing_disabled(True)


class Fake(Model):
    def __init__(self, role):
        self.role = role

    async def get_response(self, system_instructions, input, *args, **kwargs):
        await asyncio.sleep(0)
        results = [item["output"] for item in input if item.get("type") == "function_call_output"]
        text, calls = script.reply(self.role, input[0]["content"], results, ("input",))
        output = [
            ResponseFunctionToolCall(type="function_call", call_id=id_, name=name, arguments=json.dumps(args))
            for id_, name, args in calls
        ]
        if not calls:
            content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
            output = [
                ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=content)
            ]
        return ModelResponse(output=output, usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


def build(url, boss_model, worker_model, variant):
    client = url and AsyncOpenAI(base_url=url, api_key="mock")

    def make(name, model, tool):
        model = OpenAIChatCompletionsModel(model, client) if url else Fake(model)
        return Agent(name=name, instructions=script.INSTRUCTIONS, model=model, tools=[tool])

    def runner(agent):
        async def run(prompt):
            return (await Runner.run(agent, prompt)).final_output

        return run

    worker = make("worker", worker_model, function_tool(script.lookup))
    return runner(worker), runner(make("boss", boss_model, worker.as_tool("task", "Delegate to the worker.")))
