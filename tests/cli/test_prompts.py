import pytest

from toolnexus import ConfigError
from toolnexus.cli._prompts import MAX_CHARS, open_prompts
from toolnexus.cli._results import open_results


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_prompts(str(tmp_path / name), **options) as prompts:
            return list(prompts)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcafé, please\r\n\r\n  tea \r\n"),
        ("a", "café, please\rtea"),
        ("a.jsonl", '\ufeff{"Prompt": "café, please", "id": 1}\r\n\n"tea"'),
        ("a.csv", 'id,prompt\n1,"café, please"\n2,tea\n'),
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


def test_a_cell_keeps_its_lines_and_quotes(read):
    assert read("a.csv", 'q,n\r\n"say ""hi""\r\n\r\ntwice",2\r\n', column="Q") == ['say "hi"\n\ntwice']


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
        ("a.txt", "a,b\n1,2", {"column": "a"}, "--format csv"),
        ("a.txt", "a", {"template": "no field"}, "names no field"),
        ("a.csv", "id,question\n1,a", {"column": "qestion"}, "did you mean 'question'"),
        ("a.csv", "id,text\n1,a", {}, "choose from id, text"),
        ("a.csv", "prompt,Prompt \na,b", {"column": "PROMPT"}, "twice"),
        ("a.csv", "id,prompt\n1,a\n2,b, and c", {}, "line 3 has more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', {}, "line 2 is not CSV"),
        ("a.csv", "id,prompt\n1,a\n2,", {}, "line 3 has nothing under 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}', {}, "line 2 has no field 'prompt'"),
        ("a.json", '["a", "b"]', {}, "neither an object nor a string"),
        pytest.param("a.jsonl", "[" * 100_000, {}, "line 1 is not JSON", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_surely_is_refused_with_the_cause(read, name, content, options, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content, **options)


def test_two_jobs_cannot_write_one_results_file(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    out = str(tmp_path / "out.jsonl")
    with (
        open_prompts(str(tmp_path / "a.txt")) as prompts,
        open_results(out, prompts, agent="a"),
        pytest.raises(ConfigError, match="another job"),
        open_results(out, prompts, agent="a", overwrite=True),
    ):
        pass
