import os
import re

import pytest
import trio

from toolnexus import Answer, ConfigError, builtin_tools, create_toolkit
from toolnexus.agents import agent
from toolnexus.tools._builtins import _search


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def call(root):
    tools = {tool.name: tool for tool in builtin_tools(root)}
    return lambda name, **args: tools[name].execute(args)


async def test_the_built_ins_and_which_of_them_ask(root, monkeypatch):
    monkeypatch.chdir(root)
    toolkit = await create_toolkit(builtins=True)
    assert [tool.name for tool in toolkit] == ["bash", "read", "write", "edit", "glob", "grep", "webfetch", "question"]
    assert [tool.name for tool in toolkit if tool.approval] == ["bash", "write", "edit", "webfetch"]
    await toolkit.execute("write", {"path": "a/b.txt", "content": "one\r\n"})
    assert (root / "a/b.txt").read_bytes() == b"one\r\n"
    assert [(t.name, t.approval) for t in builtin_tools(root, ["read", "bash"], ["read"])] == [
        ("read", True),
        ("bash", False),
    ]
    with pytest.raises(ConfigError, match="did you mean 'write'"):
        builtin_tools(root, approval=["wrte"])
    with pytest.raises(ConfigError, match="not a folder"):
        builtin_tools(root / "missing")


@pytest.mark.parametrize(
    ("option", "value"), [("names", "read"), ("approval", False), ("approval", None), ("allow_private", "wiki.test")]
)
def test_an_option_that_is_no_list_is_named(root, option, value):
    with pytest.raises(ConfigError, match=f"{option} takes a list"):
        builtin_tools(root, **{option: value})


async def test_no_file_tool_leaves_the_root(root, call):
    outside = root.parent / "root-2"
    outside.mkdir()
    (outside / "note").write_text("private")
    (root / "folder").symlink_to(outside)
    (root / "file").symlink_to(outside / "note")
    (root / "dangling").symlink_to(outside / "new")
    for path in ("../root-2/note", str(outside / "note"), "folder/note", "file", "dangling"):
        for name, args in [
            ("read", {}),
            ("write", {"content": "x"}),
            ("edit", {"old_string": "private", "new_string": "x"}),
            ("grep", {"pattern": "."}),
            ("glob", {"pattern": "*"}),
        ]:
            result = await call(name, path=path, **args)
            assert result.is_error and "outside" in result.output
    for pattern in ("../*", "folder/*", f"{outside}/*", "/*"):
        assert "outside" in (await call("glob", pattern=pattern)).output
    assert (await call("glob", pattern="**/*")).output == (await call("grep", pattern=".")).output == "no matches"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("note", "private")]


@pytest.mark.parametrize("text", ["é line\r\n" * 5000, "a\n" + "b" * 120_000 + "\nc", "", "x" * 50_000])
async def test_the_pages_of_a_file_add_up_to_it(root, call, text):
    (root / "f").write_bytes(text.encode())
    whole, where = "", {}
    while True:
        page, _, note = (await call("read", path="f", **where)).output.partition("\n[there is more")
        assert len(page) <= 50_000
        whole += page
        if not note:
            break
        where = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", note)}
    assert whole == text


async def test_what_cannot_be_read_says_why(root, call):
    (root / "binary").write_bytes(b"a\0b")
    (root / "short").write_text("a\nb\n")
    os.mkfifo(root / "pipe")
    for args, message in [
        ({"path": "binary"}, "binary"),
        ({"path": "pipe"}, "not a file"),
        ({"path": "missing"}, "does not exist"),
        ({"path": "short", "offset": 5}, "has 2 lines"),
    ]:
        result = await call("read", **args)
        assert result.is_error and message in result.output


async def test_an_edit_keeps_line_ends_other_bytes_and_the_mode(root, call):
    file = root / "f"
    file.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ncaf\xe9\r\nlast\n")
    file.chmod(0o750)
    assert not (await call("edit", path="f", old_string="one\ntwo", new_string="1\n\\1")).is_error
    assert not (await call("edit", path="f", old_string="caf", new_string="x\ncaf")).is_error
    assert file.read_bytes() == b"\xef\xbb\xbf1\r\n\\1\r\nx\r\ncaf\xe9\r\nlast\n"
    assert file.stat().st_mode & 0o777 == 0o750


async def test_an_edit_needs_exactly_one_match(root, call):
    (root / "f").write_text("a a")
    assert "2 times" in (await call("edit", path="f", old_string="a", new_string="b")).output
    assert "is not in" in (await call("edit", path="f", old_string="c", new_string="b")).output
    assert (await call("edit", path="f", old_string="", new_string="b")).is_error
    assert (root / "f").read_text() == "a a"
    await call("edit", path="f", old_string="a", new_string="b", replace_all=True)
    assert (root / "f").read_text() == "b b"


async def test_concurrent_edits_of_one_file_all_hold(root, call):
    (root / "f").write_text("".join(f"<{n}>" for n in range(20)))
    async with trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(lambda n=n: call("edit", path="f", old_string=f"<{n}>", new_string="."))
    assert (root / "f").read_text() == "." * 20


async def test_a_write_that_fails_leaves_the_old_file_and_no_other(root, call, monkeypatch):
    def full(fd):
        raise OSError("No space left on device")

    (root / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in (await call("write", path="f", content="new")).output
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("f", "old")]


async def test_glob_and_grep(root, call):
    for name in ("a.py", "b.md", "src/c.py", "src/deep/d.txt", "node_modules/e.py"):
        await call("write", path=name, content="first\r\nNeedle é\r\n")
    (root / "binary.txt").write_bytes(b"\0Needle")
    for pattern, found in [
        ("*.py", "a.py"),
        ("**/*.py", "a.py src/c.py"),
        ("./[!a].{py,md}", "b.md"),
        (f"{root}/src/**", "src/c.py src/deep/d.txt"),
        ("node_modules/*", "node_modules/e.py"),
        ("{src/*.{py,md},b.md}", "b.md src/c.py"),
        ("{node_modules,src}/*.py", "node_modules/e.py src/c.py"),
        ("**/src[!x]c.py", "no matches"),
        ("a.py/*", "no matches"),
    ]:
        assert (await call("glob", pattern=pattern)).output.split() == found.split()
    assert (await call("grep", pattern="é$", glob="*.py")).output == "a.py:2:Needle é\nsrc/c.py:2:Needle é"
    assert (await call("grep", pattern="needle", path="b.md", ignore_case=True)).output == "b.md:2:Needle é"
    assert (await call("grep", pattern="Needle", glob="*.txt")).output == "src/deep/d.txt:2:Needle é"


@pytest.mark.parametrize(
    ("name", "pattern", "cause"),
    [("grep", "(", "missing )"), ("grep", "a{99999999999}", "the repetition"), ("glob", "*.{py", "a { is not closed")],
)
async def test_an_invalid_pattern_says_why(call, name, pattern, cause):
    result = await call(name, pattern=pattern)
    assert result.is_error and result.output.startswith(f"invalid pattern: {cause}")


async def test_a_search_says_when_it_shows_only_a_part(root, call):
    (root / "f").write_text("x" * 9000 + "hit\n" * 1000)
    lines = (await call("grep", pattern="hit")).output.splitlines()
    assert len(lines) == 501 and "only the first 500" in lines[-1]
    assert "xhit [part of a long line" in lines[0] and len(lines[0]) < 400


async def test_a_runaway_pattern_is_stopped_by_a_cancel_and_by_its_own_limit(root, call, monkeypatch):
    (root / "f").write_text("a" * 60 + "!")
    started, open_process = [], trio.lowlevel.open_process

    async def recording(*args, **options):
        started.append(await open_process(*args, **options))
        return started[-1]

    monkeypatch.setattr(trio.lowlevel, "open_process", recording)
    with trio.move_on_after(0.3) as scope:
        await call("grep", pattern="(a+)+$")
    assert scope.cancelled_caught
    monkeypatch.setattr(_search, "SECONDS", 0.3)
    assert "timed out" in (await call("grep", pattern="(a+)+$")).output
    assert [process.returncode for process in started] == [-9, -9]


async def test_a_question_parks_the_agent_and_gives_it_the_answer(root):
    async def model(request):
        if (last := request["messages"][-1])["role"] == "tool":
            return {"content": last["content"]}
        return {"tool_calls": [{"name": "question", "arguments": {"question": "Which?", "options": ["a", "b"]}}]}

    asker = agent("asker", does="asks", uses={"tools": builtin_tools(root, ["question"])})
    result = await asker.run("Ask.", in_process=model)
    request = result.pending
    assert (request.kind, request.prompt, request.data) == ("question", "Which?", {"options": ["a", "b"]})
    assert (await result.runtime.resume(Answer(request.id, True, "b"))).text == "b"


@pytest.mark.parametrize("path", ["loop/../folder/note", "innocent"])
async def test_a_loop_of_links_is_no_way_out_of_the_root(root, call, path):
    (note := root.parent / "note").write_text("private")
    (root / "loop").symlink_to("loop")
    (root / "folder").symlink_to(root.parent)
    (root / "innocent").symlink_to("loop/../folder/note")
    for name, args in {
        "read": {},
        "write": {"content": "changed"},
        "edit": {"old_string": "private", "new_string": "changed"},
        "grep": {"pattern": "private"},
        "glob": {"pattern": "*"},
    }.items():
        result = await call(name, path=path, **args)
        assert result.is_error and re.search("loop of symbolic links|outside", result.output)
    assert (await call("glob", pattern="loop/../folder/*")).is_error
    assert (await call("grep", pattern="private")).output == "no matches"
    assert note.read_text() == "private"


@pytest.mark.parametrize(
    ("old", "content", "new"),
    [
        (b"\xef\xbb\xbfa\n", "é\n", b"\xef\xbb\xbf\xc3\xa9\n"),
        (b"\xef\xbb\xbfa\n", "\ufeffb\n", b"\xef\xbb\xbfb\n"),
        (b"\xff\xfea\0\r\0\n\0", "b\n", b"\xff\xfeb\0\r\0\n\0"),
        (b"a\r\n", "b\nc\n", b"b\r\nc\r\n"),
        (b"a\r\n", "b\r\nc\n", b"b\r\nc\n"),
        (b"a\n", "b\r\n", b"b\r\n"),
        ("\ufffd".encode(), "\ufffd!", "\ufffd!".encode()),
    ],
)
async def test_a_write_keeps_the_byte_order_mark_and_line_ends_unless_it_is_exact(root, call, old, content, new):
    (root / "f").write_bytes(old)
    await call("write", path="f", content=content)
    assert (root / "f").read_bytes() == new
    await call("write", path="f", content=content, exact=True)
    assert (root / "f").read_bytes() == content.encode()


async def test_a_change_that_would_garble_another_encoding_is_refused(root, call):
    (root / "latin").write_bytes(b"caf\xe9 4")
    (root / "wide").write_bytes("4".encode("utf-16"))
    text = (await call("read", path="latin")).output
    assert "would lose" in (await call("write", path="latin", content=text.replace("4", "5"))).output
    assert "only ASCII" in (await call("edit", path="latin", old_string="4", new_string="4 €")).output
    assert "UTF-16" in (await call("edit", path="wide", old_string="4", new_string="55")).output
    assert ((root / "latin").read_bytes(), (root / "wide").read_text("utf-16")) == (b"caf\xe9 4", "4")


async def test_a_write_keeps_the_owner_and_the_mode_but_not_the_time(root, call):
    file = root / "f"
    file.write_text("a")
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), [os.getgid(), *os.getgroups()][-1])
    os.chown(file, *owner)
    file.chmod(0o751)
    os.utime(file, (1, 1))
    await call("write", path="f", content="")
    status = file.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777, status.st_size) == (*owner, 0o751, 0)
    assert status.st_mtime > 1


def test_each_tool_names_its_folder(root):
    assert {tool.root for tool in builtin_tools(root / ".." / "root")} == {root}
