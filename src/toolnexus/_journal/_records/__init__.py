"""Every change to a run's state, as a record that applies itself to one agent.

The live runtime and a restore make the same `apply` calls in the same order, so a journal is just these records
written down. Their tags and fields are the stored format (docs/store-format.md): a change to those needs a new format
version. The names here are those of the core. A feature's records are imported from their own module.
"""

from ._calls import UNKNOWN, Admitted, Answered, Asked, Finished, Started
from ._handles import Adopted, Claimed, Closed, Closing, JobProgress, OnSpawnDone, Posted, Redefined, Spawned
from ._record import Record
from ._spending import AllowancesSet, Budgeted, Extended, InFlight, NestedWork, OutOfCalls, Spent, Submitted, Timed
from ._transcripts import AskedAgain, Delivered, InvalidOutput, Refused, Rejected, Replied, Rewrote, Steered
from ._turns import (
    STILL_WAITS,
    Abandoned,
    Began,
    CarriedOn,
    Detached,
    Dropped,
    Ended,
    Parked,
    Reopened,
    Resumed,
    SetAside,
    Stopped,
    Woken,
)

__all__ = [
    "STILL_WAITS",
    "UNKNOWN",
    "Abandoned",
    "Admitted",
    "Adopted",
    "AllowancesSet",
    "Answered",
    "Asked",
    "AskedAgain",
    "Began",
    "Budgeted",
    "CarriedOn",
    "Claimed",
    "Closed",
    "Closing",
    "Delivered",
    "Detached",
    "Dropped",
    "Ended",
    "Extended",
    "Finished",
    "InFlight",
    "InvalidOutput",
    "JobProgress",
    "NestedWork",
    "OnSpawnDone",
    "OutOfCalls",
    "Parked",
    "Posted",
    "Record",
    "Redefined",
    "Refused",
    "Rejected",
    "Reopened",
    "Replied",
    "Resumed",
    "Rewrote",
    "SetAside",
    "Spawned",
    "Spent",
    "Started",
    "Steered",
    "Stopped",
    "Submitted",
    "Timed",
    "Woken",
]
