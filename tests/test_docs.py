"""The manual's examples run, and its links lead somewhere."""

import os
import re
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


@pytest.mark.parametrize(("code", "printed"), EXAMPLES)
async def test_an_example_runs_and_prints_what_the_page_says(code, printed, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "ANTHROPIC"))}
    async with open_endpoint(lambda request: {"content": "ok"}) as endpoint:
        environment |= {"TOOLNEXUS_MODEL": "test", "OPENAI_BASE_URL": endpoint.base_url}
        with trio.fail_after(120):
            done = await trio.run_process(
                [sys.executable, "example.py"],
                cwd=tmp_path,
                env=environment,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
    assert done.returncode == 0, done.stderr.decode()
    assert not printed or done.stdout.decode() == printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?ms)^```.*?^```", "", PAGES[page]))
    assert [link for link in links if not (page.parent / link).exists()] == []
