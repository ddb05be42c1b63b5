"""Serialisers and documentation tools call `typing.get_type_hints` on whatever is public."""

import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

INTEGRATIONS = [f"integrations.{name}" for name in ("mcp", "otel", "prometheus", "temporal")]


@pytest.mark.parametrize("package", ["stores", *INTEGRATIONS])
def test_the_hints_of_every_public_class_function_and_method_resolve(package):
    module = importlib.import_module(f"toolnexus.{package}")
    exported = [getattr(module, name) for name in module.__all__]
    members = [
        getattr(member, "fget", member)
        for kind in filter(inspect.isclass, exported)
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_")
    ]
    functions = [each for each in exported + members if inspect.isfunction(each)]
    assert all("return" in typing.get_type_hints(function) for function in functions)
    for kind in filter(inspect.isclass, exported):
        assert typing.get_type_hints(kind).keys() >= inspect.get_annotations(kind).keys()


WORKFLOW = """
import dataclasses
from datetime import datetime
from typing import assert_type

from toolnexus import Answer
from toolnexus.agents import Flow, InboxItem, TaskResult, agent, workflow


@dataclasses.dataclass
class Plan:
    steps: list[str]


planner = agent("planner", does="plans", output=Plan)


def count(text: str) -> int:
    return len(text)


async def shout(flow: Flow, text: str) -> bytes:
    return text.encode()


@workflow(name="inner")
async def inner(flow: Flow, plan: Plan) -> float:
    return 1.0


@workflow
async def job(flow: Flow, topic: str) -> Plan:
    assert_type(await flow.run(planner, topic), TaskResult[Plan])
    assert_type((await flow.run(inner, Plan([]))).output, float | None)
    assert_type(await flow.map(planner, [topic]), list[TaskResult[Plan]])
    assert_type(await flow.map(shout, [topic]), list[bytes])
    assert_type(await flow.call(count, topic), int)
    assert_type(await flow.ask("Well?"), Answer)
    assert_type(await flow.receive(), InboxItem | None)
    assert_type(await flow.now(), datetime)
    return Plan([])


async def main() -> None:
    assert_type((await job.run("tides")).output, Plan | None)
    await inner.run(3)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_mypy_knows_what_a_workflow_and_its_steps_give(tmp_path):
    (program := tmp_path / "program.py").write_text(WORKFLOW)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(program)]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
