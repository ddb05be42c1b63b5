"""`map` from a spreadsheet to the same spreadsheet."""

import itertools
import json
import random
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import trio
from cli.kit import PIPES, cli, json_lines, started, terminal
from cli.map_kit import MAP, OUT, TEAM, TYPED, Bench, answer, name_in

from toolnexus import ProviderError
from toolnexus.testing import open_endpoint, tool_call


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


async def test_the_job_that_the_manual_opens_with(bench):
    page = (Path(__file__).parents[2] / "docs/spreadsheets.md").read_text(encoding="utf-8")
    companies, team, commands, results = re.findall(r"(?ms)^```\w+\n(.*?)^```", page)[:4]
    bench.write("companies.csv", companies)
    bench.write("team.toml", team)
    facts = {"Oslo": ("energy", 1998), "Turin": ("industry", 1921), "Leeds": ("finance", None)}

    def reply(request):
        sector, founded = facts[name_in(request).split()[-1]]
        call = tool_call("final_result", sector=sector, founded=founded)
        return {"tool_calls": [call], "usage": {"prompt_tokens": 120, "completion_tokens": 30}}

    bench.reply = reply
    assert [len((await bench.run(*shlex.split(line)[1:])).asked) for line in commands.splitlines()] == [0, 2, 1]
    assert bench.read("results.csv") == results


async def test_the_table_comes_back_as_it_was_with_the_results_beside_it(bench):
    bench.write("firms.toml", TEAM + TYPED)
    rows = ["\ufeffFirms;;", "zip;name;Status", '"007"; Café ;=1+1', "", '8;"Bolt\r\nAS"', "9;;new", "Total;;24"]
    bench.write("in.csv", "\r\n".join(rows))
    done = await bench.run(*MAP, *OUT)
    assert bench.read().split("\r\n") == [
        "\ufeffFirms;;",
        "zip;name;Status;sector;founded;result_status;error;tokens;cost_usd",
        '"007"; Café ;=1+1;CAFÉ;4;done;;15;0.02',
        "",
        '8;"Bolt',
        'AS";;"BOLT\nAS";7;done;;15;0.02',
        "9;;new;;;skipped;it has nothing under 'name';0;",
        "Total;;24;;;skipped;it looks like a row of totals;0;",
        "",
    ]
    assert "line 7: it has nothing under 'name'" in done.stderr and "2 done. 30 tokens, $0.040" in done.stderr


async def test_rows_above_the_header_that_look_like_data_are_reported(bench):
    bench.write("in.csv", "id,kind\n1,city\n2,name\n3,year\n")
    assert "The header is taken to be line 3" in (await bench.run(*MAP, *OUT, "--dry-run")).stderr


async def test_rows_are_in_the_inputs_order_whatever_order_they_finish_in(bench):
    last_came = trio.Event()

    async def reply(request):
        if name_in(request) == "d":
            last_came.set()
        elif name_in(request) == "b":
            await last_came.wait()
        return answer(request)

    bench.reply = reply
    bench.firms("abcd")
    await bench.run(*MAP, "--out", "out.tsv", "--concurrency=2")
    rows = [line.split("\t")[:3] for line in bench.read("out.tsv").splitlines()]
    assert rows == [["id", "name", "text"], *([name, name, name.upper()] for name in "abcd")]


TEXTS = ["=1+1", " +cmd|x", "-2+3", "@SUM(A1)", "\t=1", "a;=1", "-5", "bell\x07"]


async def test_a_models_text_never_becomes_a_formula(bench):
    openpyxl = pytest.importorskip("openpyxl")
    bench.reply = lambda request: TEXTS[int(name_in(request))]
    bench.firms(map(str, range(len(TEXTS))))
    await bench.run(*MAP, *OUT)
    assert bench.column("text") == [*(f"'{text}" for text in TEXTS[:5]), "a;=1", "-5", "bell\\x07"]
    assert '"a;=1"' in bench.read()
    await bench.run(*MAP, "--out", "out.xlsx")
    cells = openpyxl.load_workbook(bench.folder / "out.xlsx").active["C"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in [*TEXTS[:-1], "bell\\x07"]]


@pytest.mark.parametrize("out", ["out.csv", "out.tsv", "out.xlsx"])
@pytest.mark.parametrize("file", ["in.csv", "in.json", "in.xlsx"])
async def test_the_inputs_cells_come_back_untouched_in_any_format(bench, file, out):
    openpyxl = pytest.importorskip("openpyxl")
    cells = ["a", "+47 22 33", "@acme", "-", "  indented", "\u202bמה", "007", "1234567890123456", 12, -5.5]
    names = ["name", *"bcdefghij"]
    bench.write("in.csv", f"{','.join(names)}\n{','.join(map(str, cells))}\n")
    bench.write("in.json", json.dumps(dict(zip(names, cells, strict=True))))
    book = openpyxl.Workbook()
    for row in names, cells:
        book.active.append(row)
    book.save(bench.folder / "in.xlsx")
    await bench.run("map", "firms.toml", file, "--column=name", "--out", out)
    if out == "out.xlsx":
        assert list(list(openpyxl.load_workbook(bench.folder / out).active.values)[1][:10]) == cells
    else:
        assert re.split("[,\t]", bench.read(out).splitlines()[1])[:10] == list(map(str, cells))


@pytest.mark.parametrize("cell", ["=1+1", " =A1", "@SUM(A1)", "-1+LOG10(A1)", "+cmd|x"])
async def test_text_from_json_does_not_become_a_formula_but_a_csv_keeps_its_own(bench, cell):
    bench.write("in.json", json.dumps({"name": "a", "note": cell, "phone": "+1 (555) 0100"}))
    await bench.run("map", "firms.toml", "in.json", "--column=name", *OUT)
    assert (bench.column("note"), bench.column("phone")) == ([f"'{cell}"], ["+1 (555) 0100"])
    bench.write("in.csv", f"name,note\na,{cell}\n")
    await bench.run(*MAP, "--out=out.tsv")
    assert bench.read("out.tsv").splitlines()[1].split("\t")[1].strip('"') == cell


async def test_a_number_in_a_workbook_shows_the_digits_that_the_csv_had(bench):
    openpyxl = pytest.importorskip("openpyxl")
    bench.write("in.csv", "name;price;staff\na;5,50;1.234\n")
    await bench.run(*MAP, "--out=out.xlsx")
    sheet = openpyxl.load_workbook(bench.folder / "out.xlsx").active
    assert (sheet["B2"].value, sheet["B2"].number_format, sheet["C2"].value) == (5.5, "0.00", "1.234")


async def test_a_workbook_keeps_its_sheets_formulas_and_formats(bench):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Firms")
    for row in ["name", "staff", "twice"], ["acme", 1200, "=B2*2"]:
        sheet.append(row)
    sheet["B2"].number_format, sheet.auto_filter.ref = "#,##0", "A1:C2"
    book.save(bench.folder / "in.xlsx")
    bench.write("firms.toml", TEAM + TYPED)
    await bench.run("map", "firms.toml", "in.xlsx", "--column=name", "--out=out.xlsx")
    book = openpyxl.load_workbook(bench.folder / "out.xlsx")
    sheet = book["Firms"]
    assert (book.sheetnames, sheet["B2"].number_format, sheet.auto_filter.ref) == (["Sheet", "Firms"], "#,##0", "A1:I2")
    assert list(sheet.values) == [
        ("name", "staff", "twice", "sector", "founded", "status", "error", "tokens", "cost_usd"),
        ("acme", 1200, "=B2*2", "ACME", 4, "done", None, 15, 0.02),
    ]


async def test_an_excel_table_grows_to_hold_the_answers(bench):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in ["name", "city"], ["acme", "Oslo", "a note beside the table"]:
        book.active.append(row)
    book.active.add_table(openpyxl.worksheet.table.Table(displayName="Firms", ref="A1:B2"))
    book.save(bench.folder / "in.xlsx")
    await bench.run("map", "firms.toml", "in.xlsx", "--column=name", "--out=out.xlsx")
    sheet = openpyxl.load_workbook(bench.folder / "out.xlsx").active
    table = sheet.tables["Firms"]
    assert table.ref == table.autoFilter.ref == sheet.dimensions == "A1:H2"
    assert table.column_names == list(next(sheet.values)) and table.column_names[2:4] == ["Column3", "text"]


async def test_json_records_become_a_table_or_lines_with_input_and_output(bench):
    bench.write("firms.toml", TEAM + TYPED)
    bench.write("in.json", '[{"name": "a", "tags": [1, 2]}, {"note": "=x", "name": "b"}]')
    await bench.run("map", "firms.toml", "in.json", "--column=name", *OUT)
    assert [line.rsplit(",", 5)[0] for line in bench.read().splitlines()] == [
        "name,tags,note,sector",
        'a,"[1, 2]",,A',
        "b,,'=x,B",
    ]
    await bench.run("map", "firms.toml", "in.json", "--column=name", "--out=out.jsonl")
    line = json_lines(bench.read("out.jsonl"))[0]
    assert (line["input"], line["output"]) == ({"name": "a", "tags": [1, 2]}, {"sector": "A", "founded": 1})


@pytest.mark.parametrize("key", [[], ["--key", "id"]])
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
async def test_sorting_adding_and_deleting_rows_pays_only_for_what_changed(bench, key, out):
    bench.firms("abcd")
    await bench.run(*MAP, "--out", out, *key)
    bench.firms(["e", "d", "c!", "b"])
    assert (await bench.run(*MAP, "--out", out, *key)).asked == ["c!", "e"]
    if out == "out.csv":
        assert bench.column("text") == ["E", "D", "C!", "B"]
    else:
        lines = sorted((line["index"], line["text"]) for line in json_lines(bench.read(out)))
        assert lines == list(enumerate(["E", "D", "C!", "B"]))
    assert (bench.folder / f"{out}.db").read_bytes().startswith(b"SQLite")


async def test_a_dry_run_and_a_limit_lead_up_to_the_whole_job(bench):
    bench.firms(letter * 40 for letter in "abcde")
    dry = await bench.run(*MAP, *OUT, "--dry-run")
    assert (dry.asked, sorted(path.name for path in bench.folder.iterdir())) == ([], ["firms.toml", "in.csv"])
    assert "Line 2:\n    aaaa" in dry.stdout and "5 rows: 5 to run" in dry.stdout
    assert "At least 5 model calls and about 50 input tokens, which cost $0.050" in dry.stdout
    first = await bench.run(*MAP, *OUT, "--limit", "2")
    assert bench.column("status") == ["done", "done", "", "", ""] and "all 5 cost about $0.10" in first.stderr
    assert "3 to run, 2 done before" in (await bench.run(*MAP, *OUT, "--dry-run")).stdout
    assert len((await bench.run(*MAP, *OUT)).asked) == 3
    await bench.run(*MAP, *OUT, "--limit", "1")
    assert bench.column("status") == ["done"] * 5


async def test_a_cap_in_dollars_holds_for_the_whole_job(bench):
    bench.firms("abcdefgh")
    done = await bench.run(*MAP, *OUT, "--max-cost-usd", "0.06", code=4)
    assert len(done.asked) == 3 and "maxCost (--max-cost-usd)" in done.stderr
    assert len((await bench.run(*MAP, *OUT, "--max-cost-usd", "1")).asked) == 5


async def test_a_cap_in_dollars_with_no_price_stops_the_job_before_any_call(bench):
    bench.write("firms.toml", '[agents.a]\ndoes = "classifies"')
    bench.firms("abcdefgh")
    done = await bench.run(*MAP, *OUT, "--max-cost-usd=1", code=1)
    assert re.search("every row would fail like this: .*price", done.stderr)


async def test_the_bar_shows_the_cost_so_far_and_projected(bench):
    async def reply(request):
        return answer(request) if name_in(request) == "a" else await trio.sleep_forever()

    bench.reply = reply
    bench.firms("abc")
    async with open_endpoint(bench.model) as endpoint, terminal(bench.folder, *MAP, *OUT, endpoint=endpoint) as screen:
        await screen.expect("15 tokens, $0.020 of ~$0.060")
        await screen.type("\x03")
        assert await screen.exit_code() == 128 + signal.SIGINT
    assert bench.column("text") == ["A", "", ""] and "Run this again to carry on" in screen.text
    bench.reply = answer
    assert (await bench.run(*MAP, *OUT)).asked == ["b", "c"]


@pytest.mark.parametrize(
    ("status", "said"), [(429, "insufficient_quota"), (401, "Incorrect API key"), (404, "model_not_found")]
)
async def test_a_failure_that_every_row_shares_stops_the_job_and_loses_no_answer(bench, status, said, monkeypatch):
    monkeypatch.setattr("toolnexus.cli._map._brake.HEAD_START_SECONDS", 100)  # the machine may be busy
    bench.firms(["old"])
    await bench.run(*MAP, *OUT)
    bench.firms([*(f"n{number}" for number in range(40)), "old"])
    bench.reply = lambda _: ProviderError(said, status=status)
    done = await bench.run(*MAP, *OUT, code=1)
    assert len(done.asked) == 3 and re.search(f"every row would fail like this: .*{said}", done.stderr)
    assert bench.column("status") == ["error"] * 3 + [""] * 37 + ["done"]
    bench.reply = answer
    assert len((await bench.run(*MAP, *OUT)).asked) == 40


async def test_rows_that_always_fail_stop_the_job_but_not_for_good(bench):
    bench.firms([*(f"bad{number}" for number in range(30)), "good"])
    bench.reply = lambda request: ProviderError("no", status=400) if "bad" in name_in(request) else "ok"
    await bench.run(*MAP, *OUT, "--concurrency=1", code=1)
    assert bench.column("status") == ["error"] * 20 + [""] * 11
    await bench.run(*MAP, *OUT, "--concurrency=1", code=1)
    assert bench.column("status") == ["error"] * 30 + ["done"]


async def test_a_row_with_no_valid_answer_gets_three_calls_and_a_reason(bench):
    bench.write("firms.toml", TEAM + TYPED)
    bench.firms("a")
    bench.reply = lambda _: tool_call("final_result", sector="x", founded="long ago")
    assert len((await bench.run(*MAP, *OUT, code=4)).asked) == 3
    assert bench.column("status") == ["incomplete"] and re.search("limit output.*founded", bench.column("error")[0])
    assert len((await bench.run(*MAP, *OUT, "--retries=1", code=4)).asked) == 6
    bench.reply = answer
    await bench.run(*MAP, *OUT)
    assert (bench.column("sector"), bench.column("tokens")) == (["A"], ["150"])


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("id,name\n1,a\n1,b\n", [*OUT, "--key=id"], "the same key"),
        ("name,Sector\na,b\n", OUT, "'sector' clashes with the input's column 'Sector'"),
        ("name\na\n", ["--out=in.csv", "--overwrite"], "a file that this command reads"),
        ("name\na\n", ["--out=theirs.csv"], "--overwrite"),
        ("name\na\n", ["--out=out.ods"], "not written"),
        ("name\na\n", ["--out=gone/out.csv"], "no folder gone"),
    ],
)
async def test_a_mistake_is_refused_before_the_first_call_and_leaves_nothing_behind(bench, rows, flags, message):
    files = {"firms.toml": TEAM + TYPED, "in.csv": rows, "theirs.csv": "name,sector,status\n"}
    for name, text in files.items():
        bench.write(name, text)
    done = await bench.run(*MAP, *flags, code=2)
    assert message in done.stderr and not done.asked
    assert {path.name: path.read_text() for path in bench.folder.iterdir()} == files


async def test_edits_to_the_results_are_never_lost_unasked(bench):
    bench.firms("a")
    await bench.run(*MAP, *OUT)
    bench.write("out.csv", edited := bench.read().replace(",A,", ",mine,"))
    assert "has changed since" in (await bench.run(*MAP, *OUT, code=2)).stderr and bench.read() == edited
    assert not (await bench.run(*MAP, *OUT, "--overwrite")).asked and bench.column("text") == ["A"]

    bench.firms("ab")
    bench.reply = lambda _: bench.write("out.csv", edited) or "B"
    await bench.run(*MAP, *OUT)
    assert (bench.column("text"), bench.read("out.edited.csv")) == (["A", "B"], edited)


async def test_answers_outlast_the_file_and_the_folder(bench, tmp_path_factory):
    bench.firms("a")
    await bench.run(*MAP, *OUT)
    bench.folder = Path(shutil.move(bench.folder, tmp_path_factory.mktemp("moved")))
    (bench.folder / "out.csv").unlink()
    assert ((await bench.run(*MAP, *OUT)).asked, bench.column("text")) == ([], ["A"])
    assert not (await bench.run(*MAP, *OUT, "--store=out.csv.db")).asked


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
async def test_a_refusal_names_its_cause_and_a_way_to_keep_the_answers(bench, out):
    bench.firms("a")
    await bench.run(*MAP, "--out", out)
    bench.write("moved.toml", TEAM)
    moved = "map", "moved.toml", *MAP[2:], "--out", out
    job = re.search(r"with --job (\S+)", (await bench.run(*moved, code=2)).stderr)[1]
    assert not (await bench.run(*moved, "--job", job)).asked

    (bench.folder / f"{out}.db").unlink()
    for flags in ["--dry-run"], []:
        assert f"not in {out}.db" in (await bench.run(*MAP, "--out", out, *flags, code=2)).stderr


async def test_another_attachment_is_another_prompt(bench):
    bench.firms("a")
    for rules, asked in ("Old", 1), ("Old", 0), ("New", 1):
        bench.write("rules.txt", rules)
        assert len((await bench.run(*MAP, *OUT, "--attach=rules.txt")).asked) == asked
    assert bench.column("text") == ["A\n\n[DOCUMENT RULES.TXT]\nNEW"]


async def test_two_jobs_cannot_write_one_file(bench):
    refusals = []

    async def reply(_):
        flags = "--store=other.db", "--overwrite", "--model=m"
        refusals.append(await cli(bench.folder, *MAP, *OUT, *flags))
        return "ok"

    bench.reply = reply
    bench.firms("a")
    await bench.run(*MAP, *OUT)
    assert refusals[0].returncode == 2 and "another job is writing" in refusals[0].stderr


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
async def test_a_job_that_version_0_1_stored_is_carried_on(bench, out):
    """It ran on the rows a to d with this command. Row b failed, and a kill cut row d."""
    shutil.copy(Path(__file__).with_name("job_0_1.sqlite"), bench.folder / "runs.db")
    shutil.copy(Path(__file__).with_name("job_0_1.jsonl"), bench.folder / "out.jsonl")
    bench.firms("edcba")
    done = await bench.run(*MAP, "--out", out, "--store=runs.db", "--job=firms", "--key=id")
    assert done.asked == ["b", "d", "e"]
    if out == "out.csv":
        assert bench.column("text") == ["E", "D", "old c", "B", "old a"]
    else:
        texts = sorted((line["input"]["name"], line["text"]) for line in json_lines(bench.read(out)))
        assert texts == list(zip("abcde", ["old a", "B", "old c", "D", "E"], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
async def test_killed_at_random_five_times_each_row_is_in_the_file_once(bench, out):
    names, calls = [f"n{number}" for number in range(600)], itertools.count(1)
    kills = set(random.sample(range(1, 550), 5))
    bench.firms(names)

    def reply(request):
        if next(calls) in kills:
            process.kill()
        return answer(request)

    bench.reply, codes = reply, []
    async with open_endpoint(bench.model) as endpoint:
        while 0 not in codes:
            async with started(
                bench.folder, *MAP, "--out", out, "--concurrency=8", endpoint=endpoint, **PIPES
            ) as process:
                codes.append(await process.wait())
            assert codes[-1] in (0, -signal.SIGKILL), kills
    assert len(codes) > 1 and len(bench.model.requests) <= len(names) + 5 * 8, kills
    texts = bench.column("text") if out == "out.csv" else [line["text"] for line in json_lines(bench.read(out))]
    assert sorted(texts) == sorted(map(str.upper, names)), kills


async def test_excels_unicode_text_is_a_table_and_its_csv_has_commas(bench):
    (bench.folder / "in.txt").write_bytes("id\tname\r\n1\tKöln\r\n".encode("utf-16"))
    await bench.run("map", "firms.toml", "in.txt", "--column=name", "--encoding=utf-16", *OUT)
    assert (bench.column("name"), bench.column("text")) == (["Köln"], ["KÖLN"])
