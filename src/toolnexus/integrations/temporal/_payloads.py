"""All that goes through Temporal: names and numbers, never a prompt or a result.

Running workflows have these in their histories, so a field may be added, with a default, but not changed.
"""

import itertools
from dataclasses import dataclass, field


@dataclass
class Assignment:
    """A run for a worker to continue."""

    run_id: str


@dataclass
class Report:
    status: str
    expires_in: float | None = None  # seconds until the first of its open requests does


@dataclass
class Plan:
    """A job, as its caller asked for it."""

    job: str
    count: int
    concurrency: int
    retries: int
    caps: dict[str, int]  # `max_tokens` is for the whole job, and the others bind each item
    max_cost_usd: str | None = None
    keep_stale: bool = False


@dataclass
class Progress:
    """How far a job has come. Its size follows the concurrency, and not the number of items.

    Every item before `next` has a result, except those in `waiting` and `batches`. A range of items is
    `[start, stop]`, without `stop` itself.
    """

    plan: Plan
    spent: int  # tokens that the job's items have spent and its allowance does not know of
    next: int = 0
    spent_usd: str = "0"  # as `spent`
    waiting: list[list[int]] = field(default_factory=list)
    batches: dict[str, list[int]] = field(default_factory=dict)  # by key, what each has left
    limit: str | None = None  # the cap that has stopped the job
    recipe: str | None = None  # of the agent on the workers, which alone know its model
    unchecked: list[str] = field(default_factory=list)  # batches from before a caller joined, which go round again

    def unfinished(self) -> set[int]:
        ranges = itertools.starmap(range, [*self.waiting, *self.batches.values()])
        return set().union(*ranges)


@dataclass
class Batch:
    """Run the items from `start` up to `stop`, one after another. `spent` and `spent_usd` are the job's."""

    job_workflow: str
    key: str
    start: int
    stop: int
    plan: Plan
    spent: int
    spent_usd: str


@dataclass
class BatchReport:
    """The batch's items before `next` have results, and it will start none from `stop` on."""

    key: str
    next: int
    stop: int
    limit: str | None = None
    error: str | None = None
    error_type: str | None = None
    recipe: str | None = None


def item_id(job: str, index: int) -> str:
    return f"{job}/{index}"
