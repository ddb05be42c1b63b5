import pytest
from cli.kit import cli, in_process

from toolnexus import Answer
from toolnexus.agents import open_conversations
from toolnexus.cli._demo import _folder, _rules, _web
from toolnexus.cli._demo._command import _team
from toolnexus.cli._demo._folder import Folder
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

FILES = {
    "README.md": "# Garden\n\n![badge](x.svg)\n\nNotes on the allotment by the river, kept since 2019.\n",
    "plants/tomato.md": "# Tomatoes\n\nSow them in March.\n\nWater every second day,\nand never at noon.\n",
    "plants/my roses.txt": "Roses are pruned in February.\r\n",
    "costs.csv": "item,price\nspade,25\nhose,12\n",
    "東京.txt": "温室の鍵は青い箱の中です。\n",
    ".env": "shed code 1111\n",
    "node_modules/x/index.js": "// shed code 2222\n",
    ".gitignore": "private/\n",
    "private/notes.md": "The shed code is 3333.\n",
    "secrets.yaml": "shed code: 4444\n",
    "env/pyvenv.cfg": "shed code 3333\n",
    "photo.jpg": "\0shed code 4444\n",
    "huge.log": "shed code 5555\n" * 100_000,
}


@pytest.fixture
def garden(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


async def test_with_no_arguments_it_shows_the_tree_and_quotes_the_folder(garden):
    done = await cli(garden, "demo")
    assert done.returncode == 0 and "\x1b" not in done.stdout
    for part in ("5 text files", "no language model was used", "coordinator.1", "└─ reader.2", "tokens of 200,000"):
        assert part in done.stdout
    assert "Answer\nREADME.md:5\n    Notes on the allotment by the river, kept since 2019.\n" in done.stdout


@pytest.mark.parametrize(
    ("question", "start"),
    [
        ("How often should tomatoes be watered?", "plants/tomato.md:5-6\n    Water every second day,\n    and never"),
        ("when do I prune the roses", "plants/my roses.txt:1\n    Roses are pruned in February."),
        ("How much was the HOSE?", "costs.csv:3\n    hose,12"),
        ("温室の鍵はどこ？", "東京.txt:1"),  # noqa: RUF001
        ("What is the shed code?", "Nothing found"),
        ("(.*[", "README.md:5"),
    ],
)
async def test_the_rules_answer_from_the_files(garden, question, start):
    result = await _team(Folder(garden)).run(question, in_process=_rules.reply)
    assert result.text.startswith(start)


async def test_the_answer_says_which_words_no_file_has(garden):
    result = await _team(Folder(garden)).run("When are cucumbers sown or watered?", in_process=_rules.reply)
    assert "No file mentions: cucumbers" in result.text


async def test_a_configured_model_drives_the_same_team_and_cannot_read_hidden_files(garden):
    def step(request):
        if any(tool["function"]["name"] == "task" for tool in request["tools"]):
            return tool_call("task", agent="reader", prompt="look")
        return [tool_call("read", path="costs.csv", first=2, last=2), tool_call("read", path=".env")]

    def relay(request):
        return " | ".join(message["content"] for message in request["messages"] if message["role"] == "tool")

    async with open_endpoint(ScriptedModel([step, relay])) as endpoint:
        done = await in_process(garden.parent, "demo", "spade?", "--dir", garden.name, endpoint=endpoint)
    assert "2: spade,25 | there is no text file '.env'" in done.stdout
    assert "60 tokens of" in done.stdout and "no language model" not in done.stdout


async def test_its_budget_holds(garden):
    done = await in_process(garden, "demo", "--max-tool-calls", "2")
    assert done.returncode == 4 and "maxToolCalls" in done.stdout


async def test_a_folder_with_no_text_is_refused(tmp_path):
    done = await in_process(tmp_path, "demo")
    assert done.returncode == 2 and "no text files" in done.stderr


def test_of_a_vast_folder_the_nearest_files_are_read_and_it_says_so(garden, monkeypatch):
    assert Folder(garden).whole
    monkeypatch.setattr(_folder, "MAX_ENTRIES", 2)
    folder = Folder(garden)
    assert (list(folder.files), folder.whole) == (["README.md", "costs.csv"], False)


async def test_on_the_web_it_answers_each_question_and_saves_only_new_files_in_the_folder(garden, monkeypatch):
    monkeypatch.setattr(_web, "STEP_SECONDS", (0, 0))
    lead = _web._with_saving(_team(Folder(garden)), garden, "answers")
    async with open_conversations(lead, in_process=_web._reply) as chats:
        assert "nothing to save" in (await chats.send("k", "Save that")).text
        assert (await chats.send("k", "How much was the hose?")).text == "`costs.csv:3`\n\n    hose,12"
        assert "> Roses are pruned in February." in (await chats.send("k", "When do I prune roses?")).text
        for name, said in ("../out.md", "not a plain file name"), ("README.md", "exists"), ("new.md", "wrote new.md"):
            request = (await chats.send("k", "save that")).pending
            assert said in (await chats.resume("k", Answer(request.id, True, args=request.args | {"name": name}))).text
    assert (garden / "README.md").read_text() == FILES["README.md"] and not (garden.parent / "out.md").exists()
    assert "Roses are pruned" in (garden / "new.md").read_text()
