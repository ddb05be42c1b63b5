"""Who the shell talks with: the default assistant, and what the shell changes about any team."""

import copy
import inspect
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from ... import ConfigError, Tool, builtin_tools, compactor
from ...agents import Agent, Budget
from .._team import COMPACTS_AT
from .._terminal import note
from ._cuts import telling_of_cuts
from ._mentions import read_text
from ._undo import Edits

MAX_TURNS = 200  # the library's default of 20 model calls is too few for a coding turn

_SOUL = """\
You help a person with the work in their terminal. Your tools work in their folder, {folder}, on {system}.
Read a file before you edit it, change files with edit and write, and check your work where you can. Be brief. \
Your answers are shown as Markdown."""


def assistant(folder: Path) -> Agent[Any]:
    soul = _SOUL.format(folder=folder, system=platform.system())
    for path in _instruction_files(folder):
        try:
            soul += f"\n\nThe project's instructions, from {path}:\n\n{read_text(path, str(path))}"
        except ConfigError as error:
            note(f"{error}, so the assistant does not read it.", "yellow")
    tools = builtin_tools(folder)
    return Agent("assistant", does="helps in a terminal", soul=soul, uses={"tools": tools})


def _instruction_files(folder: Path) -> list[Path]:
    """Each AGENTS.md, or else CLAUDE.md, from the top of the git repository down to the folder."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    found = []
    for each in [each for each in (*reversed(folder.parents), folder) if each.is_relative_to(top)]:
        if not (path := next(filter(Path.exists, (each / "AGENTS.md", each / "CLAUDE.md")), None)):
            continue
        if path.resolve().is_relative_to(top):
            found.append(path)
        else:  # a repository that one has only cloned must not get a private file sent to a provider
            note(f"{path} is a link to a file outside {top}, so the assistant does not read it.", "yellow")
    return found


@attrs.frozen
class ShellTeam:
    """Copies of a team's agents, fitted to the shell. `roots` has the folder of each built-in that changes files."""

    first: Agent[Any]
    roots: dict[tuple[str, str], Path]  # by the names of the agent and the tool
    guardrails: list[Callable[[dict[str, Any]], str | None]]
    is_sandboxed: bool
    compacts_at: int | None  # if the shell gave the first agent its compactor


def fit_to_shell(first: Agent[Any], edits: Edits, caps: Budget, *, sandbox: bool, compacts: bool) -> ShellTeam:
    """Record edits for `/undo`, apply `--sandbox`, and give the first agent the shell's caps.

    With `compacts`, an agent that has no `before_llm` hook gets the compactor. A team file sees to that itself.
    """
    registry = first.registry()
    agents: dict[str, Any] = {name: copy.copy(each.source) for name, each in registry.items()}
    roots: dict[tuple[str, str], Path] = {}
    if sandbox:
        builtin_tools(".", ["bash"], sandbox=True)  # raises if there is no sandbox, also for a team with no bash

    def fit(name: str, tool: Tool) -> Tool:
        root: Path | None = getattr(tool, "root", None) if tool.source == "builtin" else None
        if root is None or tool.name not in ("bash", "edit", "write"):
            return tool
        roots[name, tool.name] = root
        was_sandboxed = getattr(tool, "sandbox", False)
        [fitted] = builtin_tools(root, [tool.name], sandbox=sandbox or was_sandboxed, watch=edits.recording)
        if tool.name != "bash" or was_sandboxed or not sandbox:  # else the sandbox takes the place of approval
            fitted.approval = tool.approval
        fitted.description = tool.description if was_sandboxed or not sandbox else fitted.description
        fitted.timeout_ms = tool.timeout_ms
        return fitted

    def no_other_bash(call: dict[str, Any]) -> str | None:
        """Guard against a `bash` that the shell cannot sandbox: the user's own, or that of an agent used as a tool."""
        is_loose = call["name"] == "bash" and (call["agent"], "bash") not in roots
        return "--sandbox is on, and this bash cannot be put in the sandbox" if is_loose else None

    for name, agent in agents.items():
        agent.team = [agents[each.name] for each in agent.team]
        agent.handoffs = [agents[each.name] for each in agent.handoffs]
        agent.uses = {"tools": [fit(name, tool) for tool in agent.uses.get("tools", ())]}
        hooks = registry[name].hooks
        before_llm = getattr(hooks, "before_llm", None) or (compactor(summarize=True) if compacts else None)
        if inspect.iscoroutinefunction(before_llm):  # as every compactor is
            others = {hook: getattr(hooks, hook, None) for hook in ("after_llm", "before_tool", "after_tool")}
            agent.hooks = others | {"before_llm": telling_of_cuts(before_llm, name)}
    has_ours = compacts and not getattr(registry[first.name].hooks, "before_llm", None)
    first = agents[first.name]
    first.budget = _tighter(first.budget or Budget(), caps)
    return ShellTeam(first, roots, [no_other_bash] * sandbox, sandbox, COMPACTS_AT if has_ours else None)


def _tighter(*budgets: Budget) -> Budget:
    caps: dict[str, Any] = {"max_turns": MAX_TURNS}
    for name in attrs.fields_dict(Budget):
        if values := [cap for budget in budgets if (cap := getattr(budget, name)) is not None]:
            caps[name] = min(values)
    return Budget(**caps)
