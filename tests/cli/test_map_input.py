"""How `map` reads a file into prompts."""

import datetime
import io
import json

import pytest

from toolnexus import ConfigError
from toolnexus.cli._map._input import Reading, open_input
from toolnexus.cli._map._rows import MAX_CHARS


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        """The prompts, with a pair of its line and the reason in the place of a row that is skipped."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_input(str(tmp_path / name), Reading(**options)) as source:
            entries = [entry for entry in source.all() if entry.index is not None]
        return [entry.prompt or (entry.row.number, entry.skipped) for entry in entries]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcafé, please\r\n\r\n  tea \r\n"),
        ("a", "café, please\rtea"),
        ("a.jsonl", '\ufeff{"Prompt": "café, please", "id": 1}\r\n\n"tea"'),
        ("a.json", '// orders\n["café, please", {"prompt": "tea", "price": NaN}]'),
        ("a.json", '```json\r\n[\r\n  {\r\n    "prompt": "café, please"\r\n  },\r\n  "tea",\r\n]\r\n```'),
        ("a.csv", 'id,prompt\n1,"café, please"\n2,tea\n'),
        ("a.csv", 'Prompt,which to answer\n\n"order\nnumber",prompt,n\n1,"café, please",1\n2,tea,1\n'),
        ("a.CSV", "\ufeffsep=;\r\nID; Prompt \r\n1;café, please\r\n;\r\n2;tea;\r\n"),
        ("a.tsv", "prompt\tid\ncafé, please\t1\nprompt\tid\ntea\n"),
        ("a.csv", 'Orders, March,\n,,\nid,prompt,\n1, "café, please",\n2,tea,\n'),
        ("a.csv", 'Prompt\nid,prompt\n1,"café, please"\n2,tea\n'),
        ("a.csv", "```csv\nprompt\ncafé, please\ntea\n```\n"),
        ("a.csv", 'prompt\ncafé, please\n"tea"\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(read, name, content):
    assert read(name, content) == ["café, please", "tea"]


@pytest.mark.parametrize("header", [",text,kind", "id,text,", ",text"])
def test_a_cell_of_data_that_reads_like_a_column_does_not_make_its_row_the_header(read, header):
    rows = [line.split(",")[: header.count(",") + 1] for line in (header, "0,hello,a", "1,again,text", "2,text,b")]
    assert read("a.csv", "\n".join(map(",".join, rows)), column="text") == ["hello", "again", "text"]
    assert read("a.xlsx", workbook(Data=rows), column="text") == ["hello", "again", "text"]


def test_a_cell_keeps_its_lines_and_quotes(read):
    assert read("a.csv", 'q,n\r\n"say ""hi""\r\n\r\ntwice",2\r\n', column="Q") == ['say "hi"\n\ntwice']


@pytest.mark.parametrize(
    ("cells", "prompts"),
    [
        (['"Big" deal', '"open', '27"'], ['"Big" deal', '"open', '27"']),
        (['"never closed', "b"], ['"never closed', "b"]),
        (['"two\nlines"', '"if a:\n\tb"', '27"'], ["two\nlines", "if a:\n\tb", '27"']),
    ],
)
def test_a_tsv_is_read_with_or_without_quoting(read, cells, prompts):
    assert read("a.tsv", "id\tprompt\n" + "".join(f"1\t{cell}\n" for cell in cells)) == prompts


def test_a_template_fills_fields_once_and_leaves_other_braces(read):
    template = '{First name} ({n}) as {"a": {"b": 1}} or {{n}}'
    expected = ['{n} (3) as {"a": {"b": 1}} or {n}']
    assert read("a.csv", "first_name,n\n{n},3\n", template=template) == expected
    assert read("a.jsonl", '{"first name": "{n}", "n": 3}', template=template) == expected
    assert read("a.txt", "tea", template="make {prompt}") == ["make tea"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "\n \n", {}, "no prompts"),
        ("a.txt", "ok\ncafé".encode("cp1252"), {}, "line 2 is not UTF-8"),
        ("a.csv", "prompt\nok".encode("utf-16"), {}, "line 1 is not UTF-8"),
        pytest.param("a.txt", "x" * (MAX_CHARS + 1), {}, "line 1 has over", id="huge"),
        ("a.dat", "a,b\n1,2", {"column": "a"}, "--format csv"),
        ("a.txt", "a", {"template": "no field"}, "names no field"),
        ("a.csv", "id,question\n1,a", {"column": "qestion"}, "did you mean 'question'"),
        ("a.csv", "id,text\n1,a", {}, "choose from id, text"),
        ("a.csv", "prompt,Prompt \na,b", {"column": "PROMPT"}, "twice"),
        ("a.csv", "id,prompt\n1,a\n2,b, and c", {}, "line 3 has more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', {}, "line 2 is not CSV"),
        ("a.tsv", 'id\tprompt\n1\t"Big\n2\tb\n3\t27"', {}, "lines 2 to 4 look like separate rows"),
        ("a.tsv", 'id\tprompt\n1\t"a" b\n2\t"two\nlines"', {}, "line 2 is not CSV"),
        ("a.csv", "id,prompt\n1,\n2,", {}, "no prompts: line 2: it has nothing under 'prompt'"),
        ("a.csv", "id,prompt\n7,a\n8,b\n 7.0 ,c", {"key": "ID"}, "lines 2 and 4 have the same key, '7'"),
        ("a.csv", "id,prompt\n7,a\n,b", {"key": "id"}, "line 3 has no key under 'id'"),
        ("a.csv", "id,prompt\n7,a", {"key": "uid"}, "no field 'uid'.*did you mean 'id'"),
        ("a.txt", "a", {"encoding": "ansi-ish"}, "--encoding ansi-ish is unknown"),
        ("a.txt", "abc", {"encoding": "utf-16"}, "it is not utf-16"),
        ("a.xls", "anything", {}, "save it as .xlsx"),
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}', {}, "line 2 has no field 'prompt'"),
        ("a.json", '["a",\n["b"]]', {}, "line 2 is neither an object nor a string"),
        ("a.json", '["a",\n"b"', {}, "line 2 is not JSON"),
        pytest.param("a.json", json.dumps(["x" * 3 * MAX_CHARS]), {}, "line 1 has over", id="huge record"),
        pytest.param("a.jsonl", "[" * 100_000, {}, "line 1 is not JSON", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_surely_is_refused_with_the_cause(read, name, content, options, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content, **options)


def test_a_json_array_on_one_line_may_be_longer_than_any_record(read):
    prompts = [f"{number}{'x' * 2**20}" for number in range(12)]
    assert read("a.json", json.dumps(prompts)) == prompts


FIRMS = "name,city,staff\n(text),-,(people)\nTotal,Paris,100\nAcme,,5\nBolt,#N/A,7\nDune,Rome,8\nTotal,,120\n"


def test_rows_that_nobody_would_pay_for_are_skipped_with_the_reason(read):
    units, totals = (2, "it looks like a row of units"), (7, "it looks like a row of totals")
    assert read("a.csv", FIRMS, column="name") == [units, "Total", "Acme", "Bolt", "Dune", totals]
    empty = "it has nothing under 'city'"
    assert read("a.csv", FIRMS, template="{name}/{city}")[1:5] == ["Total/Paris", (4, empty), (5, empty), "Dune/Rome"]
    assert read("a.csv", FIRMS, template="{name}/{city}", skip=False)[::2] == ["(text)/-", "Acme/", "Dune/Rome"]


@pytest.mark.parametrize("units", ["text,text,USD millions", ",,EUR m", "Unit,n/a,$M", "-,-,kg/m2", ",,in '000"])
def test_units_are_skipped_however_they_are_spelled(read, units):
    rows = f"prompt,city,sales\n{units}\nA,x,$5M\nB,y,6\n"
    assert read("a.csv", rows) == [(2, "it looks like a row of units"), "A", "B"]


def test_a_row_of_dashes_is_skipped_and_needs_no_key(read):
    dashes = "it has nothing but placeholders such as - or n/a"
    assert read("a.csv", "id,prompt,n\n,,-\n1,A,5\n--,--,--\n", key="id") == [(2, dashes), "A", (4, dashes)]


@pytest.mark.parametrize(
    "foot", ["TOTAL,-,11", "Total,,$11M", "Sum:,n/a,EUR 11 bn", "Total sales,,11", "Total (2),,11\nAll firms,,11"]
)
def test_totals_are_skipped_however_they_are_spelled(read, foot):
    skipped = [(number, "it looks like a row of totals") for number, _ in enumerate(foot.splitlines(), 4)]
    assert read("a.csv", f"prompt,city,sales\nA,x,$5M\nB,y,6\n{foot}") == ["A", "B", *skipped]


@pytest.mark.parametrize(
    "content",
    [
        "prompt\nShell\nTotal",
        "prompt,n\nShell,1\nTotal,2\nEni,3",
        "prompt,n\nm,none\nShell,1",
        "prompt,n\ntext,-\nShell,1",
        "prompt,n\nShell,1\nEni,2\nTotal Energies,4",
    ],
)
def test_a_row_of_data_is_not_taken_for_totals_or_units(read, content):
    assert read("a.csv", content) == [line.split(",")[0] for line in content.splitlines()[1:]]


def workbook(formats=(), edit=lambda sheet: None, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
        edit(sheet)
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_workbook_gives_what_a_person_sees_in_its_cells(read):
    rows = [["Firms"], [], ["zip", "share", "since", "n"], [150, 0.075, datetime.datetime(2001, 3, 4), 0.1 + 0.2]]
    book = workbook([("A4", "00000"), ("B4", "0.0%")], Notes=[["Read me"]], Data=rows)
    assert read("a.xlsx", book, template="{zip} {share} {since} {n}") == ["00150 7.5% 2001-03-04 0.3"]


def test_of_two_sheets_that_fit_the_user_names_one(read):
    book = workbook(March=[["prompt"], ["a"]], April=[["prompt"], ["b"]])
    with pytest.raises(ConfigError, match="'March' and 'April' all fit: name one with --sheet"):
        read("a.xlsx", book)
    assert read("a.xlsx", book, sheet="april") == ["b"]
    with pytest.raises(ConfigError, match=r"is no \.xlsx workbook, or is damaged"):
        read("a.xlsx", book[:-100])


@pytest.mark.parametrize(
    ("number_format", "seen"),
    [
        ("[$€-407]#,##0", "€1200.5"),
        ('"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$1200.5"),
        ('_-* #,##0\\ "kr"_-;\\-* #,##0\\ "kr"_-', "1200.5 kr"),
        ("[$USD]\\ #,##0", "USD 1200.5"),
        ("#,##0 £", "1200.5 £"),
        ('General" kg"', "1200.5 kg"),
        ('$0.0,"k"', "$1200.5"),
        ("[$-409]#,##0.00", "1200.5"),
        ("0.00E+00", "1200.5"),
    ],
)
def test_an_amount_keeps_its_currency_or_unit(read, number_format, seen):
    assert read("a.xlsx", workbook([("A2", number_format)], Data=[["prompt"], [1200.5]])) == [seen]


def test_a_hidden_row_is_skipped_unless_all_are_wanted(read):
    def hide(sheet):
        sheet.row_dimensions[2].hidden = True

    book = workbook(edit=hide, Data=[["prompt"], ["a"], ["b"]])
    assert read("a.xlsx", book) == [(2, "it is hidden, as by a filter"), "b"]
    assert read("a.xlsx", book, skip=False) == ["a", "b"]


def test_a_merged_cell_counts_for_each_row_that_has_data_of_its_own(read):
    rows = [["name", "city"], ["A", "Oslo"], ["B"], [], ["C"]]
    book = workbook(edit=lambda sheet: sheet.merge_cells("B2:B4"), Data=rows)
    assert read("a.xlsx", book, template="{name} {city}") == ["A Oslo", "B Oslo", (5, "it has nothing under 'city'")]


def test_a_row_that_needs_a_formula_with_no_saved_result_is_skipped(read):
    book = workbook(Data=[["prompt", "n"], ["a", "=1+1"], ['="b"']])
    sent, (row, reason) = read("a.xlsx", book, skip=False)
    assert (sent, row) == ("a", 3) and "formula under 'prompt' has no saved result" in reason


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "id;prompt\r\n1;Köln €\r\n"), ("a.json", '["Köln €"]'), ("a.txt", "Köln €")]
)
def test_text_in_another_encoding_is_read_once_that_is_named(read, name, text, encoding):
    with pytest.raises(ConfigError, match=f"--encoding {encoding}"):
        read(name, text.encode(encoding))
    assert read(name, text.encode(encoding), encoding=encoding) == ["Köln €"]
