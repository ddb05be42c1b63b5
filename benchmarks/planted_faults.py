"""Does the state machine notice a broken promise? Plant one fault at a time, and run it on the first 400 seeds.

A fault replaces one function by name. The first run has none, and must pass.
"""

import os
import subprocess
import sys
from pathlib import Path

from toolnexus import Answer
from toolnexus._actor import _messages as messages
from toolnexus._actor._machine import Actor
from toolnexus._budgets import _ledger
from toolnexus._budgets._clock import WallClock
from toolnexus._journal import _records as records
from toolnexus._runtime import _runner, _supervisor, _turn_context
from toolnexus._runtime._writer import Writer
from toolnexus._turn import _approval


def gives(value):
    return lambda real: lambda *args, **kwargs: value


def changed(change):
    """The real function runs, and its result is changed."""
    return lambda real: lambda *args: change(real(*args))


def plant(harm, *args):
    """A fault that fails by itself would pass for one that was caught."""
    try:
        harm(*args)
    except AttributeError as error:
        print(f"it no longer fits the source: {error}", flush=True)
        os._exit(0)


def followed_by(then):
    return lambda real: lambda self, *args: (real(self, *args), plant(then, self, *args))[0]


def preceded_by(first):
    return lambda real: lambda self, *args: (plant(first, self, *args), real(self, *args))[1]


def without(kind):
    """An actor's effects of this kind are lost."""
    return changed(lambda effects: [effect for effect in effects if not isinstance(effect, kind)])


async def nothing(*args, **kwargs):
    pass


def forget_the_start(record, agent):
    agent.turn.calls[record.call].started = False


def forget_what_is_held(claim, *_):
    claim._is_held = False


def give_a_call_back(record, agent):
    agent.spend.tool_calls = max(agent.spend.tool_calls - 1, 0)


def spare_the_parent(record, agent):
    agent.parent.spend.total_tokens -= record.usage.total_tokens if record.usage else 0


def approve_at_once(real):
    def open_request(context, call, *args, **kwargs):
        real(context, call, *args, **kwargs)
        context.record(records.Answered(Answer(call.request.id, True)))

    return open_request


FAULTS = {  # what goes wrong: (the function's owner, its name, what makes the faulty one from the real one)
    "An interrupt cancels nothing": (Actor, "receive", without(messages.CancelTurn)),
    "A close leaves the children": (Actor, "_send_to_children", gives(None)),
    "on_close is skipped": (_runner, "invoke", lambda real: lambda *a: real(*a) if len(a) < 3 else nothing()),
    "A dropped wake gets no result": (Actor, "_drop_wakes", preceded_by(lambda actor, _: drop_all_but_one(actor))),
    "A state changes with no event": (Actor, "receive", without(messages.StateChanged)),
    "A stopped turn leaves its children": (Actor, "_dismiss_delegates", gives(None)),
    "max_concurrent admits any number": (_ledger.Slots, "_has_room", gives(True)),
    "A call reserves no tokens": (_ledger.Quote, "reservation", gives(0)),
    "A reservation is never given back": (_ledger.Claim, "release", preceded_by(forget_what_is_held)),
    "No limit is looked at before a model call": (_turn_context.CellContext, "admit_model_call", lambda real: nothing),
    "max_tool_calls allows more": (records.Admitted, "apply", followed_by(give_a_call_back)),
    "The wall clock's timer is late": (WallClock, "left_ms", changed(lambda left: left * 2)),
    "Time stops no hung call": (_supervisor, "watch", lambda real: nothing),
    "Tokens are not charged to the parent": (records.Spent, "apply", followed_by(spare_the_parent)),
    "A stopped turn leaves calls unanswered": (
        records.Ended,
        "apply",
        preceded_by(lambda _, agent: setattr(agent.turn, "calls", ())),
    ),
    "An early interrupt loses the inbox": (
        records.Ended,
        "apply",
        preceded_by(lambda _, agent: setattr(agent.turn.undo, "letters", ())),
    ),
    "Steering loses the other items": (
        records.Steered,
        "apply",
        followed_by(lambda _, agent: setattr(agent, "inbox", ())),
    ),
    "A declined call runs": (_approval, "refusal", gives(None)),
    "A request is not waited for": (_approval, "open_request", approve_at_once),
    "A late yes counts": (_approval, "is_expired", gives(False)),
    "A call that was cut off runs again": (records.Started, "apply", followed_by(forget_the_start)),
    "A call runs before its start is stored": (_turn_context.CellContext, "flush", lambda real: nothing),
    "A begun close is not stored": (records.Closing, "apply", gives(None)),
    "A write is lost in silence": (
        Writer,
        "flush",
        lambda real: lambda writer, report=True: real(writer, report=False),
    ),
}


def drop_all_but_one(actor):
    actor.waiting = [*actor.waiting[:-1], messages.Wake()] if actor.waiting else ()


def run_with(title):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from promises.machine import abuse

    if title:
        owner, name, fault = FAULTS[title]
        setattr(owner, name, fault(getattr(owner, name)))
    steps = 0
    try:
        for seed in range(400):
            steps += abuse([seed])["step"]
        print(f"passed {steps:,} steps", flush=True)
    except Exception as failure:
        print(f"caught at seed {seed}:", (str(failure) or repr(failure)).splitlines()[0][:100], flush=True)
    os._exit(0)  # a fault may have left tasks that never end


def verdict(title=""):
    done = subprocess.run([sys.executable, __file__, title], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1]


if __name__ == "__main__":
    if sys.argv[1:]:
        run_with(sys.argv[1])
    print("No fault:", control := verdict(), flush=True)
    assert control.startswith("passed")
    caught = 0
    for title in FAULTS:
        print(f"{title}:", said := verdict(title), flush=True)
        caught += said.startswith("caught")
    print(f"{caught} of {len(FAULTS)} caught")
    sys.exit(caught < len(FAULTS))
