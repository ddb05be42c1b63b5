import functools
import runpy
from pathlib import Path

import pytest

from toolnexus.agents import Agent

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_team.py"


def model(request):
    tools = {tool["function"]["name"] for tool in request["tools"]}
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    edit = ("edit", {"path": "shop.py", "old_string": "total", "new_string": "subtotal"})
    if "task" in tools:
        plan = [("task", {"agent": name, "prompt": "Rename total."}) for name in ("explorer", "editor")]
    else:
        plan = [("grep", {"pattern": "total"}), edit] if "grep" in tools else [edit]
    if len(results) == len(plan):
        return {"content": "\n".join(results)}
    name, arguments = plan[len(results)]
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


@pytest.mark.parametrize(("reply", "after"), [("y", "subtotal = 1\n"), ("", "total = 1\n")])
async def test_only_the_editor_writes_and_only_on_a_yes(tmp_path, monkeypatch, capsys, reply, after):
    (tmp_path / "shop.py").write_text("total = 1\n")
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or reply)
    monkeypatch.setattr(Agent, "run", functools.partialmethod(Agent.run, in_process=model))
    assert await runpy.run_path(str(EXAMPLE))["main"](str(tmp_path), "Rename total.") == 0
    assert (tmp_path / "shop.py").read_text() == after
    assert len(questions) == 1 and '"new_string": "subtotal"' in questions[0]
    assert "shop.py:1:total = 1" in capsys.readouterr().out


async def test_with_no_model_it_says_what_to_set(tmp_path, monkeypatch):
    monkeypatch.delenv("TOOLNEXUS_MODEL", raising=False)
    assert "TOOLNEXUS_MODEL" in await runpy.run_path(str(EXAMPLE))["main"](str(tmp_path), "Rename total.")
