"""The argument TEAM."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import attrs

from ... import LLM, ConfigError
from ...agents import Agent
from ._file import COMPACTS_AT as COMPACTS_AT
from ._file import TeamFile
from ._imports import import_object
from ._schedules import Schedule
from ._schedules import store_schedules as store_schedules

INVALID_OUTPUTS = 3


@attrs.frozen
class Team:
    """`open()` gives the first agent, with its MCP servers running for the length of the block.

    `ask_before_bash` has the agents whose `ask` lists `bash`. `compacts_at` is the first agent's `compact`.
    """

    open: Callable[[], AbstractAsyncContextManager[Agent[Any]]]
    llm: LLM = attrs.Factory(LLM)
    ask_before_bash: frozenset[str] = frozenset()
    compacts_at: int | None = None
    schedules: Sequence[Schedule] = ()

    @classmethod
    def of(cls, agent: Agent[Any]) -> "Team":
        return cls(lambda: contextlib.nullcontext(agent))


def load_team(spec: str, *, sandbox: bool = False, attended: bool = False) -> Team:
    """Read a TOML file or import `module:attr`; a mistake raises `ConfigError`. Call it before trio runs.

    Importing runs the user's code, which may start a loop of its own. What it prints is kept out of stdout.
    `sandbox` turns that setting on for every agent of a file. `attended` says that a person is there to answer, so
    each MCP tool asks unless its server marks it as read-only.
    """
    path = Path(spec)
    with contextlib.redirect_stdout(sys.stderr):
        if ":" in spec and not path.exists() and path.suffix.lower() != ".toml":
            agent = import_object(spec, Path())
            if not isinstance(agent, Agent):
                raise ConfigError(f"{spec} is a {type(agent).__name__}, not an Agent")
            return Team.of(agent)
        if path.suffix == ".py" or Path(f"{spec}.py").is_file():
            raise ConfigError(f"name the agent too, as in {spec}:lead")
        file = TeamFile(path, always_sandbox=sandbox, attended=attended)
    return Team(file.open, file.llm, file.ask_before_bash, file.compacts_at, file.schedules)


def cap_invalid_outputs(first: Agent[Any]) -> None:
    """In a job, an agent that cannot give a valid typed answer must not use up all its turns on every row."""
    for definition in first.registry().values():
        if isinstance(agent := definition.source, Agent) and agent.output is not None:
            agent.max_invalid_outputs = agent.max_invalid_outputs or INVALID_OUTPUTS
