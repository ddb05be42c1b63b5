"""What is public must keep working, so a change to any name or signature here has to be meant.

After a deliberate addition, write the list again with `python tests/test_public_api.py`.
"""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
INTEGRATIONS = "mcp", "otel", "prometheus", "temporal", "web"
MODULES = ["", ".agents", ".models", ".stores", ".testing", *(f".integrations.{name}" for name in INTEGRATIONS)]
# Only the library makes these, so how it does is not public.
MADE_BY_US = {
    "AgentDef",
    "App",
    "Client",
    "Cluster",
    "Endpoint",
    "Handle",
    "JobResults",
    "MapResults",
    "Stream",
    "Ticket",
}


def parameters(function):
    signature = inspect.signature(function)
    plain = [
        p.replace(annotation=p.empty, default=p.default if isinstance(p.default, str | int | None) else ...)
        if p.default is not p.empty
        else p.replace(annotation=p.empty)
        for p in signature.parameters.values()
        if not p.name.startswith("_")
    ]
    return str(inspect.Signature(plain))


def surface():
    for module in (importlib.import_module(f"toolnexus{name}") for name in MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path + (parameters(value) if inspect.isfunction(value) else "")
                continue
            ours = [base for base in value.__mro__ if base.__module__.startswith("toolnexus")]
            built = any("__init__" in vars(base) for base in ours) and not getattr(value, "_is_protocol", False)
            yield path + (parameters(value) if built and name not in MADE_BY_US else "")
            members = {member for base in ours for member in vars(base) if not member.startswith("_")}
            for member in sorted(members & {"name", "does"} if name == "AgentDef" else members):
                found = inspect.getattr_static(value, member)
                yield f"    .{member}" + (parameters(found) if inspect.isfunction(found) else "")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


def modules_after(program):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_defining_agents_and_tools_imports_neither_the_runtime_nor_trio():
    program = """
from toolnexus import define_tool
from toolnexus.agents import Budget, agent
reader = agent("reader", does="", uses={"tools": [define_tool(lambda path: "", name="read")]}, output=int)
agent("lead", does="", team=[reader], uses={"tools": [reader.as_tool()]}, budget=Budget(max_turns=1)).registry()
"""
    assert not modules_after(program) & {"trio", "toolnexus._host._agent_runtime"}


def test_dir_lists_the_names_that_load_on_first_use_and_loads_none():
    program = """
import toolnexus, toolnexus.agents, toolnexus.stores
assert all(set(module.__all__) <= set(dir(module)) for module in (toolnexus, toolnexus.agents, toolnexus.stores))
"""
    assert "toolnexus._host._agent_runtime" not in modules_after(program)


def test_a_bare_run_imports_nothing_heavy():
    program = """
import trio
from toolnexus.agents import agent
trio.run(lambda: agent("a", does="").run("go", in_process=lambda request: {"content": "ok"}))
"""
    heavy = {"httpx", "jsonschema", "sqlite3", "asyncio", "rich", "click", "yaml", "mcp", "psycopg", "temporalio"}
    assert not modules_after(program) & heavy


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
