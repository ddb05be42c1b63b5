import pytest
import trio
from cli.kit import PIPES, cli, in_process, json_lines, started, terminal

from toolnexus import ProviderError
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

MAP = "map", "solo.toml", "in.txt", "--out", "out.jsonl"
STORE = "--store", "runs.db"


def prompt_of(request):
    return next(message["content"] for message in request["messages"] if message["role"] == "user")


def shout(request):
    return prompt_of(request).upper()


def write_prompts(folder, number, stem="p"):
    (folder / "in.txt").write_text("".join(f"{stem}{index}\n" for index in range(number)))


def results(folder):
    return sorted(json_lines((folder / "out.jsonl").read_text()), key=lambda item: item["index"])


async def test_each_row_gives_one_line_and_a_failure_is_counted(folder):
    (folder / "in.csv").write_text("id,city\n1,Oslo\n2,Rome\n")
    model = ScriptedModel([lambda r: ProviderError("refused", status=400) if "Rome" in prompt_of(r) else shout(r)])
    args = "map", "solo.toml", "in.csv", "--template", "see {city}", "--out", "out.jsonl"
    async with open_endpoint(model) as endpoint, terminal(folder, *args, endpoint=endpoint) as screen:
        assert await screen.exit_code() == 1
    good, bad = results(folder)
    assert good.items() >= {"index": 0, "prompt": "see Oslo", "status": "done", "text": "SEE OSLO"}.items()
    assert (good["total_tokens"], good["input"], bad["status"]) == (15, {"id": "1", "city": "Oslo"}, "error")
    assert "/s · 15 tokens · 1 failed" in screen.text and "The first error, at line 3" in screen.text


async def test_concurrency_raises_the_other_gates(folder):
    write_prompts(folder, 100)
    all_here = trio.Event()

    async def meet(_):
        if len(model.requests) == 100:
            all_here.set()
        await all_here.wait()
        return "ok"

    model = ScriptedModel([meet])
    async with open_endpoint(model) as endpoint:
        done = await in_process(folder, *MAP, "--concurrency", "100", endpoint=endpoint)
    assert done.returncode == 0 and done.stderr.startswith("100 items: 100 done. 1,500 tokens")


async def test_after_a_kill_only_the_rest_is_done_and_each_item_is_there_once(folder):
    write_prompts(folder, 12)
    stuck = trio.Event()

    async def stick_once(request):
        if prompt_of(request) == "p7" and not stuck.is_set():
            stuck.set()
            await trio.sleep_forever()
        return shout(request)

    model = ScriptedModel([stick_once])
    async with open_endpoint(model) as endpoint:
        async with started(folder, *MAP, *STORE, "--concurrency", "1", endpoint=endpoint, **PIPES):
            await stuck.wait()
        out = folder / "out.jsonl"
        out.write_bytes(out.read_bytes()[:-20])  # as if the kill had torn the last line
        model.requests.clear()
        done = await in_process(folder, *MAP, *STORE, endpoint=endpoint)
    assert done.returncode == 0
    assert sorted(map(prompt_of, model.requests)) == ["p10", "p11", "p7", "p8", "p9"]
    assert [item["text"] for item in results(folder)] == [f"P{index}" for index in range(12)]


async def test_a_spent_budget_exits_4_and_a_larger_one_finishes_the_job(folder):
    write_prompts(folder, 6)
    async with open_endpoint(ScriptedModel([shout])) as endpoint:
        first = await in_process(folder, *MAP, *STORE, "--max-tokens", "40", endpoint=endpoint)
        second = await in_process(folder, *MAP, *STORE, "--max-tokens", "9000", endpoint=endpoint)
    assert (first.returncode, second.returncode) == (4, 0) and "maxTokens" in first.stderr
    assert [item["status"] for item in results(folder)] == ["done"] * 6


async def test_an_item_that_waited_for_an_answer_is_filled_in_by_the_next_go(folder):
    write_prompts(folder, 1)
    async with open_endpoint(ScriptedModel([tool_call("bash", command="echo x >> ran"), "ok"])) as endpoint:
        assert (await in_process(folder, *MAP, *STORE, endpoint=endpoint)).returncode == 3
        [request] = results(folder)[0]["requests"]
        assert (
            await in_process(folder, "answer", "solo.toml", request["id"], "--yes", *STORE, endpoint=endpoint)
        ).stdout
        assert (await in_process(folder, *MAP, *STORE, endpoint=endpoint)).returncode == 0
    assert [item["text"] for item in results(folder)] == ["ok"]
    assert (folder / "ran").read_text() == "x\n"


async def test_another_jobs_results_are_replaced_only_when_asked(folder):
    write_prompts(folder, 2)
    async with open_endpoint(ScriptedModel([shout])) as endpoint:
        await in_process(folder, *MAP, *STORE, endpoint=endpoint)
        before = (folder / "out.jsonl").read_bytes()
        refused = [
            await in_process(folder, *MAP, *flags, endpoint=endpoint)
            for flags in ([], [*STORE, "--job", "other"], ["--store", "other.db"])
        ]
        write_prompts(folder, 2, stem="q")
        assert all(done.returncode == 2 and "--overwrite" in done.stderr for done in refused)
        assert (folder / "out.jsonl").read_bytes() == before
        await in_process(folder, *MAP, "--overwrite", endpoint=endpoint)
    assert [item["text"] for item in results(folder)] == ["Q0", "Q1"]


@pytest.mark.parametrize("flag", ["--run-id", "--job"])
async def test_a_run_that_is_no_job_is_left_as_it_is(folder, flag):
    write_prompts(folder, 1)
    run = "run", "solo.toml", "go", *STORE, "--run-id", "mine"
    async with open_endpoint(ScriptedModel([shout])) as endpoint:
        await in_process(folder, *run, endpoint=endpoint)
        refused = await in_process(folder, *MAP, *STORE, flag, "mine", endpoint=endpoint)
        assert refused.returncode == 2 and "is no job" in refused.stderr
        assert (await in_process(folder, *run, endpoint=endpoint)).stdout == "GO\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [(["in.jsonl", "--out", "out.jsonl"], "line 2"), (["in.jsonl", "--out", "./in.jsonl", "--overwrite"], "reads")],
)
async def test_a_mistake_is_refused_before_anything_is_spent_or_written(folder, args, message):
    (folder / "in.jsonl").write_text('{"prompt": "a"}\n{oops\n')
    model = ScriptedModel(["ok"])
    async with open_endpoint(model) as endpoint:
        done = await in_process(folder, "map", "solo.toml", *args, endpoint=endpoint)
    assert done.returncode == 2 and message in done.stderr
    assert not model.requests and not (folder / "out.jsonl").exists()


async def test_it_works_in_a_pipeline(folder):
    async with open_endpoint(ScriptedModel([shout])) as endpoint:
        done = await cli(folder, "map", "solo.toml", "-", "--out", "-", endpoint=endpoint, stdin="a\n")
    assert [item["text"] for item in json_lines(done.stdout)] == ["A"]


async def test_a_handoff_to_an_agent_that_could_not_fill_the_columns_is_refused(folder):
    write_prompts(folder, 1)
    (folder / "desk.toml").write_text(
        'entry = "a"\n[agents.a]\ndoes = "x"\nhandoffs = ["b"]\noutput = { city = "string" }\n[agents.b]\ndoes = "y"\n'
    )
    async with open_endpoint(model := ScriptedModel([])) as endpoint:
        done = await in_process(folder, "map", "desk.toml", "in.txt", "--out", "out.jsonl", endpoint=endpoint)
    assert "a can hand off to b, so give both the same output" in done.stderr and not model.requests


async def test_prune_keeps_a_job_that_stopped_at_its_limit(folder):
    write_prompts(folder, 3)
    async with open_endpoint(ScriptedModel([shout])) as endpoint:
        for rows, deleted in (["--limit", "2"], 0), ([], 1):
            await in_process(folder, *MAP, *STORE, *rows, endpoint=endpoint)
            assert await SqliteStore(folder / "runs.db").prune(older_than_ms=0) == deleted
