import json

import trio
from support.example_processes import read_until, running

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

TOPICS = [f"topic {n}" for n in range(30)]


def finding(request):
    return tool_call("final_result", claim=f"about {request['messages'][-1]['content']}", confidence="high")


async def run_to_the_end(folder, *args, endpoint=None):
    async with running("research.py", "topics.txt", *args, endpoint=endpoint, cwd=folder) as job:
        lines = (await read_until(job.stdout)).splitlines()
        return [json.loads(line) for line in lines], await read_until(job.stderr), await job.wait()


def asked(model):
    return sorted(request["messages"][-1]["content"] for request in model.requests)


async def test_after_a_kill_only_the_unfinished_topics_are_asked_again(tmp_path):
    async def ten_then_hang(request):
        if request["messages"][-1]["content"] not in TOPICS[:10]:
            await trio.sleep_forever()
        return finding(request)

    (tmp_path / "topics.txt").write_text("\n".join(TOPICS))
    async with (
        open_endpoint(ScriptedModel([ten_then_hang])) as endpoint,
        running("research.py", "topics.txt", "--concurrency=10", endpoint=endpoint, cwd=tmp_path) as job,
    ):
        await read_until(job.stdout, lambda text: text.count("\n") == 10)
        job.kill()
        assert await job.wait() == -9

    async with open_endpoint(model := ScriptedModel([finding])) as endpoint:
        findings, _, code = await run_to_the_end(tmp_path, endpoint=endpoint)
    assert code == 0
    assert asked(model) == sorted(TOPICS[10:])
    assert sorted(findings, key=str) == sorted(
        ({"topic": topic, "claim": f"about {topic}", "confidence": "high"} for topic in TOPICS), key=str
    )


async def test_a_spent_budget_stops_the_job_and_a_larger_one_finishes_it(tmp_path):
    (tmp_path / "topics.txt").write_text("\n".join(TOPICS))
    async with open_endpoint(model := ScriptedModel([finding])) as endpoint:
        findings, errors, code = await run_to_the_end(tmp_path, "--max-tokens=150", endpoint=endpoint)
        assert (len(findings), code) == (10, 1) and "maxTokens" in errors
        findings, _, code = await run_to_the_end(tmp_path, endpoint=endpoint)
    assert (len(findings), code) == (30, 0)
    assert asked(model) == sorted(TOPICS)


async def test_it_needs_no_model_and_reads_a_file_from_windows(tmp_path):
    (tmp_path / "topics.txt").write_bytes(b"\xef\xbb\xbfBees\r\n\r\n")
    findings, errors, code = await run_to_the_end(tmp_path)
    assert (findings, code) == ([{"topic": "Bees", "claim": "Bees needs more study.", "confidence": "low"}], 0)
    assert "100%" in errors
