"""`map` with a file for each row."""

import pytest
from cli.map_kit import OUT, Bench

FOLDER = "map", "firms.toml", "docs", "--template=Read.", "--attach={path}", *OUT


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    (tmp_path / "docs/old").mkdir(parents=True)
    for name in "b.txt", "old/a.txt", ".hidden", "~$b.txt":
        bench.write(f"docs/{name}", f"text of {name}")
    bench.reply = lambda request: request["messages"][-1]["content"].splitlines()[-1]
    return bench


async def test_each_file_is_a_row_with_its_content_attached(bench):
    await bench.run(*FOLDER)
    assert bench.column("path") == ["docs/b.txt", "docs/old/a.txt"]
    assert bench.column("text") == ["text of b.txt", "text of old/a.txt"]


async def test_only_a_file_that_has_changed_is_asked_again(bench):
    await bench.run(*FOLDER)
    bench.write("docs/old/a.txt", "edited")
    assert len((await bench.run(*FOLDER)).asked) == 1 and bench.column("text") == ["text of b.txt", "edited"]


@pytest.mark.parametrize(("name", "text"), [("a.pdf", "no PDF"), ("a.txt", "")])
async def test_a_file_that_cannot_be_read_fails_only_its_own_row(bench, name, text):
    bench.write(f"docs/{name}", text)
    await bench.run(*FOLDER, code=1)
    assert bench.column("text") == ["", "text of b.txt", "text of old/a.txt"] and name in bench.column("error")[0]


async def test_the_jobs_own_files_are_no_rows(bench):
    for _ in range(2):
        await bench.run("map", "firms.toml", ".", "--column=name", *OUT)
        assert bench.column("name") == ["b.txt", "a.txt"]


async def test_a_column_names_each_rows_file(bench):
    bench.write("in.csv", "file\nb\ngone\n")
    await bench.run("map", "firms.toml", "in.csv", "--template=Read.", "--attach=docs/{file}.txt", *OUT, code=1)
    assert bench.column("text") == ["text of b.txt", ""] and "no such file" in bench.column("error")[1]
