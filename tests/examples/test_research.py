import trio
from support.example_processes import read_until, running

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


def reply(request):
    kind, _, text = request["messages"][-1]["content"].partition(":")
    if kind == "Topic":
        return tool_call("final_result", questions=[f"q{n}" for n in range(20)])
    return tool_call("final_result", verdict="holds") if kind == "Claim" else f"on{text}"


async def run_to_the_end(folder, *args, endpoint=None):
    async with running("research.py", "tides", *args, endpoint=endpoint, cwd=folder) as job:
        return await read_until(job.stdout), await read_until(job.stderr), await job.wait()


def asked(model):
    return [request["messages"][-1]["content"] for request in model.requests]


async def test_after_a_kill_it_pays_only_for_what_was_in_flight(tmp_path):
    answered, hung = [], []
    all_hang = trio.Event()

    async def hang_at_32(request):
        if len(answered) == 32:
            hung.append(request)
            if len(hung) == 5:
                all_hang.set()
            await trio.sleep_forever()
        answered.append(request["messages"][-1]["content"])
        return reply(request)

    async with (
        open_endpoint(ScriptedModel([hang_at_32])) as endpoint,
        running("research.py", "tides", endpoint=endpoint, cwd=tmp_path) as job,
    ):
        await all_hang.wait()
        job.kill()
        assert await job.wait() == -9

    async with open_endpoint(model := ScriptedModel([reply])) as endpoint:
        text, _, code = await run_to_the_end(tmp_path, endpoint=endpoint)
        assert (code, len(text.splitlines())) == (0, 21)
        assert len(asked(model)) == 42 - 32 and not set(asked(model)) & set(answered)
        assert (await run_to_the_end(tmp_path, "--run=two", "--reuse=one", endpoint=endpoint))[0] == text
        assert len(asked(model)) == 42 - 32


async def test_a_spent_budget_stops_the_run_and_a_larger_one_finishes_it(tmp_path):
    async with open_endpoint(model := ScriptedModel([reply])) as endpoint:
        _, errors, code = await run_to_the_end(tmp_path, "--max-tokens=150", endpoint=endpoint)
        assert code == 1 and "maxTokens" in errors
        assert (await run_to_the_end(tmp_path, endpoint=endpoint))[-1] == 0
    assert len(asked(model)) == 42


async def test_it_needs_no_model(tmp_path):
    assert (await run_to_the_end(tmp_path))[::2] == ("A report on 20 findings.\n", 0)
