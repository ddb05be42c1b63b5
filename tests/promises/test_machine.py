"""The four promises under random abuse, on fixed seeds. `machine.py` runs it for longer, on new ones."""

import runpy
from pathlib import Path

import pytest
from promises.machine import abuse

MUST_HAPPEN = ["done", "pending", "interrupted", "closed", "error", "maxTurns", "maxTokens", "maxToolCalls"]
MUST_HAPPEN += ["maxWallMs", "tool", "answer", "inline request", "more budget", "item", "meddling", "on_close"]
MUST_HAPPEN += ["ctrl-c", "set_deps", "expired", "typed output", "maxCost", "allowance", "background result"]
MUST_HAPPEN += ["acknowledged", "deferred", "from a snapshot", "repeat", "rewound", "forked", "append", "handoff"]


def test_the_promises_hold_under_random_abuse():
    assert abuse(range(20))["step"]


@pytest.mark.slow
def test_they_hold_on_enough_seeds_to_reach_every_kind_of_event():
    seen = abuse(range(20, 120))
    assert [kind for kind in MUST_HAPPEN if not seen[kind]] == [], "the abuse no longer reaches these"


def test_the_faults_to_plant_still_fit_the_source():
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/planted_faults.py")
    for owner, name, fault in script["FAULTS"].values():
        assert callable(fault(getattr(owner, name)))
