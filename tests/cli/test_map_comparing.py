"""`map` with several models, several samples, and right answers to score against."""

import itertools
import shutil
from pathlib import Path

import pytest
from cli.kit import json_lines
from cli.map_kit import MAP, OUT, TEAM, TYPED, Bench, name_in

from toolnexus import ProviderError
from toolnexus.cli._map._scores import is_right
from toolnexus.testing import tool_call

BOTH = "--model=small", "--model=large"


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.write("firms.toml", TEAM + TYPED)
    bench.write("in.csv", "name,sector\na,Oil\nb,gas\nc,\n")
    bench.reply = lambda request: tool_call(
        "final_result", sector="gas" if (request["model"], name_in(request)) == ("large", "b") else "oil"
    )
    return bench


async def test_each_model_has_its_columns_and_its_score(bench):
    done = await bench.run(*MAP, *OUT, *BOTH, "--expect=sector=sector")
    assert (bench.column("sector (small)"), bench.column("sector (large)")) == (["oil"] * 3, ["oil", "gas", "oil"])
    assert [line.split() for line in done.stdout.splitlines()[2:]] == [
        ["small", "50%", "(1/2)", "0", "45", "$0.060"],
        ["large", "100%", "(2/2)", "0", "45", "$0.060"],
    ]


async def test_a_model_that_is_new_to_the_job_is_not_said_to_be_asked_again(bench):
    bench.firms("abc")
    await bench.run(*MAP, *OUT, "--model=small")
    said = (await bench.run(*MAP, *OUT, *BOTH)).stderr
    assert "Asking large about 3 rows" in said and "again" not in said


async def test_show_says_which_model_gave_which_transcript(bench):
    await bench.run(*MAP, *OUT, *BOTH, "--key=name", "--only=b")
    said = (await bench.run("show", "out.csv", "--key=b")).stderr
    assert ".1 ran on small." in said and ".2 ran on large." in said


async def test_the_chosen_model_keeps_its_answers_from_the_comparison(bench):
    await bench.run(*MAP, *OUT, *BOTH, "--limit=2")
    assert (await bench.run(*MAP, *OUT, "--model=large", "--expect=sector=sector")).asked == ["c"]
    assert bench.column("result_sector") == ["oil", "gas", "oil"]


async def test_an_answer_that_was_stored_with_no_recipe_is_credited_to_neither_model(bench):
    shutil.copy(Path(__file__).with_name("job_0_1.sqlite"), bench.folder / "runs.db")
    bench.write("firms.toml", TEAM)
    bench.firms("a")
    bench.reply = lambda request: request["model"]
    for asked in 2, 0:
        assert len((await bench.run(*MAP, *OUT, *BOTH, "--store=runs.db", "--job=firms")).asked) == asked
        assert (bench.column("text (small)"), bench.column("text (large)")) == (["small"], ["large"])


async def test_the_models_share_one_cap(bench):
    assert len((await bench.run(*MAP, *OUT, *BOTH, "--max-cost-usd=0.08", code=4)).asked) == 4


@pytest.mark.parametrize("key", [[], ["--key=id"]])
async def test_a_sample_is_the_same_each_time_and_part_of_a_larger_one(bench, key):
    bench.firms(f"n{number:02}" for number in range(40))
    first = (await bench.run(*MAP, *OUT, *key, "--sample=4")).asked
    assert len(first) == 4 and first != ["n00", "n01", "n02", "n03"]
    assert len((await bench.run(*MAP, *OUT, *key, "--sample=6")).asked) == 2


@pytest.mark.parametrize("key", [[], ["--key=id"]])
async def test_samples_vote_field_by_field_and_more_of_them_pay_only_for_the_new(bench, key):
    bench.firms("a")
    answers = iter([("gas", 1), ("Oil", 1), ("oil ", 1)])
    bench.reply = lambda _: tool_call("final_result", **dict(zip(["sector", "founded"], next(answers), strict=True)))
    await bench.run(*MAP, *OUT, *key)
    for asked in 2, 0:
        assert len((await bench.run(*MAP, *OUT, *key, "--samples=3", "--concurrency=1")).asked) == asked
        assert bench.read().splitlines() == [
            "id,name,sector,founded,sector_agreement,founded_agreement,status,error,tokens,cost_usd",
            "a,a,Oil,1,0.667,1.0,done,,45,0.06",
        ]


async def test_a_row_with_a_failed_sample_has_no_answer_until_that_is_made_up(bench):
    bench.write("firms.toml", TEAM)
    bench.firms("a")
    calls = itertools.count()
    bench.reply = lambda _: ProviderError("no", status=400) if next(calls) == 1 else "yes"
    await bench.run(*MAP, "--out=out.jsonl", "--samples=3", code=1)
    assert len((await bench.run(*MAP, "--out=out.jsonl", "--samples=3")).asked) == 1
    [line] = json_lines(bench.read("out.jsonl"))
    assert (line["text"], line["agreement"], line["samples"]) == ("yes", 1, ["yes"] * 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--expect=sector"], "FIELD=COLUMN"),
        (["--expect=sectr=sector"], "no field 'sectr': did you mean 'sector'"),
        (["--expect=sector=gold"], "no column 'gold'"),
        ([*BOTH, "--keep-stale"], "give one --model"),
        (["--limit=1", "--sample=1"], "give one"),
    ],
)
async def test_a_mistake_is_refused_before_the_first_call(bench, flags, message):
    done = await bench.run(*MAP, *OUT, *flags, code=2)
    assert message in done.stderr and not done.asked


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Oil  and gas", ["oil and GAS"], ["oil"]),
        (1234.5, ["1,234.50", "1.234,5", "$1234.5", "1 234,5 kr"], ["12345", "-1234.5", "none"]),
        (-2, ["-2.0", "-€2", "\u22122"], ["2"]),
        (True, ["TRUE", "yes", "1"], ["no", "maybe"]),
        (["a", "B"], ["b; a", '["a", "b"]'], ["a"]),
        (None, [], ["a"]),
    ],
)
def test_an_answer_is_right_however_the_cell_spells_it(answer, right, wrong):
    assert [cell for cell in right + wrong if is_right(answer, cell)] == right
