"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from toolnexus.testing import open_endpoint

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = [
    pytest.param(code, printed, id=f"{page.stem}-{number}")
    for page, text in PAGES.items()
    for number, (code, printed) in enumerate(
        re.findall(r"(?ms)^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", text)
    )
]


def environment_for(endpoint):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "ANTHROPIC"))}
    return inherited | {"TOOLNEXUS_MODEL": "test", "OPENAI_BASE_URL": endpoint.base_url}


async def run_example(folder, endpoint):
    with trio.fail_after(120):
        done = await trio.run_process(
            [sys.executable, "example.py"],
            cwd=folder,
            env=environment_for(endpoint),
            stdin=b"y\n",
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize(("code", "printed"), EXAMPLES)
async def test_an_example_runs_and_prints_what_the_page_says(code, printed, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    async with open_endpoint(lambda request: {"content": "ok"}) as endpoint:
        output = await run_example(tmp_path, endpoint)
    assert not printed or output == printed


async def test_the_readmes_workflow_survives_a_kill(tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[0].values[0], encoding="utf-8")
    asked, killed, stuck = [], trio.Event(), trio.Event()

    async def model(request):
        prompt = request["messages"][-1]["content"]
        asked.append(prompt)
        if len(asked) > 60 and not killed.is_set():
            stuck.set()
            await killed.wait()
        return {"content": prompt, "usage": {"prompt_tokens": 20, "completion_tokens": 10}}

    async with open_endpoint(model) as endpoint:
        command = [sys.executable, "example.py"]
        first = await trio.lowlevel.open_process(
            command, cwd=tmp_path, env=environment_for(endpoint), stdin=subprocess.DEVNULL
        )
        with trio.move_on_after(120):
            await stuck.wait()
        first.kill()
        await first.wait()
        killed.set()
        assert stuck.is_set() and not (tmp_path / "elements.txt").exists()
        output = await run_example(tmp_path, endpoint)

    assert output.startswith("Publish 100 answers? [y/n] done Published. 0.00")
    assert (tmp_path / "elements.txt").read_text().splitlines() == [
        f"What is element {n} used for?" for n in range(1, 101)
    ]
    assert [prompt for prompt in asked[:10] if asked.count(prompt) > 1] == []


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose(page))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[[^]]+\]\(([^)]+)\)", PAGES[ROOT / "README.md"])
    assert {ROOT / each for each in listed} == PAGES.keys() - {ROOT / "README.md"}


def test_the_source_names_only_pages_that_exist():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/**/*.py"))
    assert {ROOT / name for name in re.findall(r"docs/[\w-]+\.md", source)} <= PAGES.keys()
