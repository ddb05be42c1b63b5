import shutil
import subprocess

import pytest

from toolnexus import builtin_tools

IGNORE_FILES = {
    ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/top.txt\r\nbuild/\r\ncache/*\r\n!cache/kept\r\n.env\r\n!\r\nbad\\\r\n",
    "src/.gitignore": "!debug.log\n/local.py\n**/gen\n",
    "env/.gitignore": "*\n",
    "only/.gitignore": "*\n!*/\n!*.py\n",
}
FILES = """a.py a.log keep.log top.txt .env mine.txt build/out.js build/deep/x.log cache/junk cache/kept src/top.txt
src/debug.log src/other.log src/local.py src/sub/local.py src/sub/gen/x.py src/build/y.js env/lib/z.py
only/a.txt only/sub/b.py only/sub/c.txt"""


@pytest.fixture
def root(tmp_path):
    files = dict.fromkeys(FILES.split(), "needle\n") | IGNORE_FILES | {".git/info/exclude": "mine.txt\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


async def found(root, tool="glob", options=None, **args):
    result = await builtin_tools(root, [tool], **options or {})[0].execute(args)
    assert not result.is_error, result.output
    return {line.partition(":")[0] for line in result.output.splitlines()}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("folder", [".", "src"])
async def test_the_files_are_those_that_git_shows(root, folder):
    git = "git init -q && git -c core.excludesFile= -C $0 ls-files --others --exclude-standard"
    shown = subprocess.check_output(["sh", "-c", git, folder], cwd=root, text=True).split()  # noqa: ASYNC221
    assert await found(root / folder, pattern="**") == set(shown)
    assert await found(root / folder, "grep", pattern="needle") == {name for name in shown if "gitignore" not in name}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"pattern": "**", "path": "build"}, "build/out.js build/deep/x.log"),
        ({"pattern": "build/deep/*"}, "build/deep/x.log"),
        ({"pattern": "**/build/*.js"}, "build/out.js src/build/y.js"),
        ({"pattern": "*", "path": "cache"}, "cache/junk cache/kept"),
        ({"pattern": "env/**/*.py"}, "env/lib/z.py"),
        ({"pattern": "a.log"}, "a.log"),
        ({"pattern": "src/*.log"}, "src/debug.log"),
    ],
)
async def test_an_ignored_place_is_searched_if_it_is_named(root, args, expected):
    assert await found(root, **args) == set(expected.split())


@pytest.mark.parametrize("name", [".config/git/ignore", "my ignore"])
async def test_the_users_own_ignore_file_counts(root, tmp_path_factory, monkeypatch, name):
    (home := tmp_path_factory.mktemp("home")).joinpath(".config/git").mkdir(parents=True)
    (home / name).write_text("private.txt\n")
    (home / ".gitconfig").write_text(f"[core]\n\texcludesFile = ~/{name}\n" if name == "my ignore" else "")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (root / "private.txt").write_text("needle")
    assert "private.txt" not in await found(root, "grep", pattern="needle")


async def test_grep_reads_an_ignored_file_that_is_named(root):
    assert await found(root, "grep", pattern="needle", path="a.log") == {"a.log"}


async def test_it_can_be_turned_off_and_needs_no_repository(root):
    shutil.rmtree(root / ".git")
    assert await found(root, pattern="*.log", options={"gitignore": False}) == {"a.log", "keep.log"}
    assert await found(root, pattern="*.log") == {"keep.log"}
