"""`map` when its user changes their mind."""

import stat

import pytest
from cli.kit import json_lines
from cli.map_kit import MAP, OUT, TEAM, TYPED, Bench, answer, name_in

from toolnexus import ProviderError
from toolnexus.testing import tool_call

BRIEF = TEAM + 'soul = "Be brief."\n'


@pytest.fixture
async def bench(tmp_path):
    """The rows a, b and c have their answers."""
    bench = Bench(tmp_path)
    bench.firms("abc")
    await bench.run(*MAP, *OUT)
    return bench


@pytest.mark.parametrize(
    ("team", "flags"), [(BRIEF, []), (TEAM + TYPED, []), (TEAM + 'tools = ["read"]', []), (TEAM, ["--model=other"])]
)
async def test_another_recipe_is_announced_and_asked(bench, team, flags):
    bench.write("firms.toml", team)
    bench.reply = answer if TYPED in team else lambda _: "new"
    dry = await bench.run(*MAP, *OUT, *flags, "--dry-run")
    assert "Would ask 3 rows again" in dry.stderr and "3 to run" in dry.stdout
    done = await bench.run(*MAP, *OUT, *flags)
    assert "Asking 3 rows again" in done.stderr and done.asked == ["a", "b", "c"]


async def test_the_answers_of_two_recipes_never_share_a_column(bench):
    bench.write("firms.toml", BRIEF)
    bench.reply = lambda _: "new"
    await bench.run(*MAP, *OUT, "--limit=1")
    assert bench.column("text") == ["new", "", ""]


async def test_going_back_is_free_also_for_rows_that_are_not_chosen(bench):
    bench.write("firms.toml", BRIEF)
    bench.reply = lambda _: "new"
    await bench.run(*MAP, *OUT)
    bench.write("firms.toml", TEAM)
    done = await bench.run(*MAP, *OUT, "--limit=1")
    assert (done.asked, bench.column("text")) == ([], ["A", "B", "C"]) and "again" not in done.stderr


async def test_stale_answers_are_marked_when_they_are_kept(bench):
    bench.write("firms.toml", BRIEF)
    bench.firms("abcd")
    assert (await bench.run(*MAP, *OUT, "--keep-stale")).asked == ["d"]
    assert (bench.column("text"), bench.column("status")) == (list("ABCD"), ["stale"] * 3 + ["done"])
    assert (await bench.run(*MAP, *OUT)).asked == ["a", "b", "c"]


async def test_a_stale_answer_shows_the_fields_that_it_has(bench):
    bench.write("firms.toml", TEAM + TYPED)
    await bench.run(*MAP, *OUT)
    bench.write("firms.toml", TEAM + 'output = { sector = "string", staff = "integer" }')
    assert not (await bench.run(*MAP, *OUT, "--keep-stale")).asked
    assert (bench.column("sector"), bench.column("staff")) == (["A", "B", "C"], [""] * 3)


async def test_a_new_price_name_or_budget_asks_nothing(bench):
    bench.write("firms.toml", TEAM.replace("1000", "5").replace("agents.a", "agents.b") + "budget = { max_turns = 3 }")
    assert not (await bench.run(*MAP, *OUT)).asked


async def test_overwrite_asks_nothing_and_loses_nothing(bench):
    for flags in ["--limit=1"], []:
        assert not (await bench.run(*MAP, *OUT, "--overwrite", *flags)).asked
        assert bench.column("text") == ["A", "B", "C"]


async def test_a_restart_replaces_an_answer_only_with_a_new_one(bench):
    bench.reply = lambda request: ProviderError("no", status=400) if name_in(request) == "b" else "new"
    assert (await bench.run(*MAP, *OUT, "--restart", code=1)).asked == ["a", "b", "c"]
    assert bench.column("text") == ["new", "B", "new"]
    assert not (await bench.run(*MAP, *OUT)).asked and bench.column("text") == ["new", "B", "new"]


async def test_a_restart_with_a_mistyped_model_leaves_the_answers_in_the_table(bench):
    bench.reply = lambda _: ProviderError("model_not_found", status=404)
    await bench.run(*MAP, *OUT, "--restart", "--model=typo", code=1)
    assert (bench.column("text"), bench.column("status")) == (["A", "B", "C"], ["stale"] * 3)
    assert not (await bench.run(*MAP, *OUT)).asked and bench.column("status") == ["done"] * 3


@pytest.mark.parametrize("key", [[], ["--key=id"]])
async def test_only_the_named_rows_are_asked_again(bench, key):
    bench.reply = lambda _: "new"
    assert (await bench.run(*MAP, *OUT, *key, "--only", "c, a")).asked == ["a", "c"]
    assert bench.column("text") == ["new", "B", "new"]
    assert "--only 'z': no row has that" in (await bench.run(*MAP, *OUT, *key, "--only=a,z", code=2)).stderr


@pytest.mark.parametrize("store", [[], ["--store=runs.db"]])
async def test_another_format_finds_the_same_job(bench, store):
    await bench.run(*MAP, "--out=first.csv", *store)
    assert not (await bench.run(*MAP, "--out=first.jsonl", *store)).asked
    assert [line["text"] for line in json_lines(bench.read("first.jsonl"))] == ["A", "B", "C"]


async def test_the_summary_has_what_the_whole_job_has_spent(bench):
    bench.write("firms.toml", BRIEF)
    done = await bench.run(*MAP, *OUT, "--max-cost-usd=0.08", code=4)
    assert len(done.asked) == 1 and "the job has spent 60 tokens, $0.080" in done.stderr


async def test_the_hidden_copy_is_private(bench):
    assert stat.S_IMODE((bench.folder / ".out.csv.jsonl").stat().st_mode) == 0o600


async def test_show_gives_the_transcript_behind_one_row(bench):
    bench.write("firms.toml", BRIEF)
    bench.reply = lambda request: f"new {name_in(request)}"
    await bench.run(*MAP, *OUT, "--key=id")
    shown = (await bench.run("show", "out.csv", "--key=b")).stdout
    assert "1 agent, 1 model call" in shown and "new b" in shown and "queued" not in shown
    await bench.run("show", "out.csv", "--key=b", "--html=b.html")
    assert "new b" in bench.read("b.html") and "new a" not in bench.read("b.html")
    assert "no result with the key 'z'" in (await bench.run("show", "out.csv", "--key=z", code=2)).stderr


async def test_pending_names_the_row(bench):
    bench.write("firms.toml", TEAM + 'tools = ["bash"]')
    bench.reply = lambda _: tool_call("bash", command="true")
    await bench.run(*MAP, *OUT, "--key=id", "--only=b", code=3)
    assert ", row b\n" in (await bench.run("pending", "--store=out.csv.db")).stdout


async def test_a_limit_that_stopped_rows_is_named_and_they_go_on_once_it_is_raised(bench):
    bench.write("firms.toml", TEAM + 'tools = ["read"]')
    bench.reply = lambda request: "seen" if len(request["messages"]) > 1 else tool_call("read", path="in.csv")
    for asked in ["a", "b", "c"], []:
        done = await bench.run(*MAP, *OUT, "--max-turns=1", code=4)
        assert done.asked == asked and "3 items stopped at the limit maxTurns (--max-turns)" in done.stderr
    assert (await bench.run(*MAP, *OUT, "--max-turns=2")).asked == ["a", "b", "c"]
    assert bench.column("text") == ["seen"] * 3
