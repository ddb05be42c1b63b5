"""The actor floor: the barest agent loop on trio. No validation, budgets, events, retries or error handling.

It has the least that an actor runtime needs: a task, nursery and mailbox per agent, a cancel scope per turn and a
reply event. Its HTTP is a stack of single-connection transports, the cheapest way known to use httpx.
"""

import json
import ssl

import script
import trio

TRIO = True


async def in_process(request):
    await trio.lowlevel.checkpoint()
    return script.chat_message(*script.reply(request["model"], *script.read_chat(request["messages"])))


def make_agent(complete, model, name, parameter, function):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    tools = [{"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}]

    async def execute(call, slot):
        slot["content"] = await function(**json.loads(call["function"]["arguments"]))

    async def run(prompt):
        messages = [{"role": "system", "content": script.INSTRUCTIONS}, {"role": "user", "content": prompt}]
        for _ in range(3):
            message = await complete({"model": model, "messages": messages, "tools": tools})
            calls = message.get("tool_calls")
            if not calls:
                return message["content"]
            slots = [{"role": "tool", "tool_call_id": call["id"]} for call in calls]
            messages += [message, *slots]
            if len(calls) == 1:
                await execute(calls[0], slots[0])
                continue
            async with trio.open_nursery() as nursery:
                for call, slot in zip(calls, slots, strict=True):
                    nursery.start_soon(execute, call, slot)

    return run


def as_actor(turn):
    async def serve(mailbox):
        async for prompt, answer, done in mailbox:
            with trio.CancelScope():
                answer.append(await turn(prompt))
            done.set()

    async def ask(prompt):
        send, mailbox = trio.open_memory_channel(8)
        answer, done = [], trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, mailbox)
            with send:
                send.send_nowait((prompt, answer, done))
                await done.wait()
        return answer[0]

    return ask


def http_post(url):
    import httpx

    context, url, idle = ssl.create_default_context(), httpx.URL(url), []
    limits = httpx.Limits(max_connections=1, max_keepalive_connections=1)
    headers = {"content-type": "application/json", "authorization": "Bearer mock"}
    extensions = {"timeout": httpx.Timeout(60).as_dict()}

    async def post(body):
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=context, limits=limits)
        request = httpx.Request("POST", url, content=body, headers=headers, extensions=extensions)
        response = await transport.handle_async_request(request)
        try:
            content = await response.aread()
        except BaseException:
            await response.aclose()
            raise
        idle.append(transport)
        return content

    return post


def build(url, boss_model, worker_model, variant):
    complete = in_process
    if url:
        post = http_post(f"{url}/chat/completions")

        async def complete(request):
            return json.loads(await post(json.dumps(request).encode()))["choices"][0]["message"]

    worker = as_actor(make_agent(complete, worker_model, "lookup", "key", script.lookup))
    return worker, as_actor(make_agent(complete, boss_model, "task", "prompt", worker))
