"""Does the state machine notice a broken promise? Plant one fault at a time in a copy of the source, and run it.

It runs as in `make test`, on the fixed seeds. The first run has no fault, and must pass.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORDS, CALLS = "_base/_records.py", "_turn/_calls.py"
LEDGER, SUPERVISOR = "_runtime/_ledger.py", "_runtime/_supervisor.py"
SCHEDULING, STOPPING = "_runtime/_scheduling.py", "_runtime/_stopping.py"
FAULTS = {  # what goes wrong: (file, its text, the text in its place)
    "An interrupt cancels nothing": (
        STOPPING,
        "Stopped(outcome))\n        node.job.scope.cancel()",
        "Stopped(outcome))",
    ),
    "A close leaves the children": (STOPPING, "for node in top.subtree() if not node.closed]", "for node in [top]]"),
    "on_close is skipped": (STOPPING, "if node.setup and node.setup.definition.on_close:", "if False:"),
    "A dropped wake gets no result": (STOPPING, "deliver(node, job, node.make_result(outcome))", "pass"),
    "A queued wake shows as suspended": (SCHEDULING, 'move(node, "queued")', 'node.state = "suspended"'),
    "max_concurrent admits one more": (SCHEDULING, "parent.running < most", "parent.running <= most"),
    "A call reserves no tokens": (LEDGER, "return max(self.estimate, self.price.dearest or 0)", "return 0"),
    "A reservation is never given back": (LEDGER, "pool.reserved -= self.held", "pass"),
    "max_turns allows one more": (SUPERVISOR, "while turn.steps >= (most", "while turn.steps > (most"),
    "max_tool_calls allows one more": (SUPERVISOR, "- owner.tool_calls) < room", "- owner.tool_calls + 1) < room"),
    "The wall clock's timer is late": (SUPERVISOR, "trio.sleep(left / 1000)", "trio.sleep(left / 500)"),
    "Tokens are charged to the caller alone": (
        RECORDS,
        "self.estimated\n            payer = payer.parent",
        "self.estimated\n            payer = None",
    ),
    "A stopped turn leaves calls unanswered": (
        RECORDS,
        "_finish(agent, turn, call, UNKNOWN if call.started else not_run)",
        "agent.run.set_request(agent, call, None)",
    ),
    "An early interrupt loses the inbox": (RECORDS, "= agent.inbox, turn.letters", "= agent.inbox, ()"),
    "Steering loses the other items": (RECORDS, "[letter for letter in agent.inbox if not letter[1]]", "[]"),
    "A declined call runs": ("_turn/_approval.py", "if answer and not answer.ok:", "if False:"),
    "A tool's approval is not asked for": (CALLS, "if (question or tool.approval) and", "if question and"),
    "A call that was cut off runs again": (CALLS, "if call.started and not (tool", "if False and not (tool"),
    "A call runs before its start is stored": (CALLS, "if seat.durable and not tool._delegates:", "if False:"),
}
MACHINE = """
from collections import Counter
import hypothesis, hypothesis.stateful
hypothesis.settings.register_profile("no shrinking", phases=["generate"])
hypothesis.settings.load_profile("no shrinking")
import os, sys, toolnexus
from promises.test_machine import Abuse, SIZE
assert toolnexus.__file__.startswith(os.getcwd())
seen = Counter()
try:
    hypothesis.stateful.run_state_machine_as_test(lambda: Abuse(seen), settings=SIZE)
    print(f"passed {seen['step']:,} steps", flush=True)
except Exception as failure:
    while isinstance(failure, ExceptionGroup):
        failure = failure.exceptions[0]
    print("caught:", (str(failure) or repr(failure)).splitlines()[0][:100], flush=True)
os._exit(0)
"""


def planted(file, text, fault):
    source = (ROOT / "src/toolnexus" / file).read_text(encoding="utf-8")
    assert source.count(text) == 1, f"{file} no longer has exactly one {text!r}"
    return source.replace(text, fault)


def verdict(fault=None):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT / "src/toolnexus", Path(folder, "toolnexus"))
        if fault:
            (copy / fault[0]).write_text(planted(*fault), encoding="utf-8")
        env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "TOOLNEXUS_ABUSE": "1"}
        done = subprocess.run([sys.executable, "-c", MACHINE], cwd=folder, env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.splitlines()[-1]


if __name__ == "__main__":
    print("No fault:", control := verdict(), flush=True)
    assert control.startswith("passed")
    caught = 0
    for title, fault in FAULTS.items():
        print(f"{title}:", said := verdict(fault), flush=True)
        caught += said.startswith("caught")
    print(f"{caught} of {len(FAULTS)} caught")
    sys.exit(caught < len(FAULTS))
