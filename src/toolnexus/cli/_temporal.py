"""`toolnexus worker`, and what `--temporal` means to `map` and `answer`."""

import functools
import logging
import shlex
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, cast

import attrs
import click
import trio

from .. import Answer, ConfigError
from ..agents import Budget, RunOptions, TaskResult
from ..stores import StoreError
from ._flags import Command, Flags, shared_flags
from ._running import run_to_exit
from ._team import Team, load_team
from ._terminal import note

if TYPE_CHECKING:
    from ..integrations.temporal import Cluster
    from ..stores import PostgresStore, SqliteStore

DEFAULT_TREES = 100


@attrs.frozen
class Temporal:
    address: str
    task_queue: str

    def flags(self) -> str:
        return f"--temporal {shlex.quote(self.address)} --task-queue {shlex.quote(self.task_queue)}"

    def open(self, options: RunOptions) -> AbstractAsyncContextManager["Cluster"]:
        """`options` have the store."""
        try:
            from ..integrations.temporal import open_cluster
        except ImportError as error:
            raise ConfigError(str(error)) from error
        from temporalio.envconfig import ClientConfig

        connect: dict[str, Any] = dict(ClientConfig.load_client_connect_config(disable_file=True))
        connect.pop("target_host", None)
        return open_cluster(self.address, store=_store(options), task_queue=self.task_queue, **connect)


def _store(options: RunOptions) -> "PostgresStore | SqliteStore":
    return cast("PostgresStore | SqliteStore", options["store"])


async def has_job(options: RunOptions, job: str) -> bool:
    try:
        return bool(await _store(options).read(f"{job}/0"))
    except StoreError:  # if the store is at fault, the map is about to say so
        return False


def temporal_flags(command: Command) -> Command:
    """Add `--temporal` and `--task-queue` to a command with the shared flags. It gets them as `temporal`, or `None`."""

    @click.option(
        "--temporal",
        metavar="HOST:PORT",
        envvar="TOOLNEXUS_TEMPORAL",
        show_envvar=True,
        help="The Temporal server that hands runs to workers. TEMPORAL_NAMESPACE, _API_KEY and _TLS are read too.",
    )
    @click.option(
        "--task-queue",
        metavar="NAME",
        default="toolnexus",
        show_default=True,
        help="With --temporal: which workers. Give each team its own.",
    )
    @functools.wraps(command)
    def collect(temporal: str | None, task_queue: str, flags: Flags, **given: Any) -> Any:
        if temporal and not flags.store:
            raise click.UsageError("--temporal needs --store, the store that all workers share.")
        return command(temporal=Temporal(temporal, task_queue) if temporal else None, flags=flags, **given)

    return collect


def check_map_flags(flags: Flags) -> None:
    if flags.model or flags.base_url or flags.style:
        raise click.UsageError("With --temporal the workers call the model: give --model, --base-url, --style to them.")
    if flags.run_id:
        raise click.UsageError("With --temporal each item is a run of its own: name the job with --job, not --run-id.")


async def answer_on_workers(
    team: Team, temporal: Temporal, flags: Flags, run_id: str, reply: Answer
) -> TaskResult[Any]:
    if flags.model or flags.base_url or flags.style or flags.budget != Budget():
        raise click.UsageError("With --temporal the run keeps its caps and its workers' model: leave those flags out.")
    async with flags.open(team, needs_model=False) as (agent, options), temporal.open(options) as cluster:
        await cluster.answer(agent, reply, run_id=run_id)
        note(f"{'Approved' if reply.ok else 'Declined'}. A worker carries the run on, even if you stop waiting here.")
        result = await cluster.result(agent, run_id)
    if result.requests:
        note(f"Give the next answer with {temporal.flags()} too.")
    return result


@click.command()
@click.argument("team")
@click.option(
    "--grace-ms",
    type=click.IntRange(0),
    default=10_000,
    metavar="N",
    show_default=True,
    help="How long running trees get after Ctrl-C or SIGTERM.",
)
@shared_flags
@temporal_flags
def worker(team: str, grace_ms: int, temporal: Temporal | None, flags: Flags) -> None:
    """Run TEAM for the jobs and runs that Temporal hands out, until stopped. Start one for each core.

    --concurrency is how many it runs at once, 100 by default.
    """
    if temporal is None:
        raise click.UsageError("Missing option '--temporal': the address of the Temporal server.")
    if flags.run_id or attrs.evolve(flags.budget, max_concurrent=None) != Budget():
        raise click.UsageError("--run-id and the --max-... caps are not for a worker: they come with each job.")
    loaded = load_team(team)
    concurrency = flags.budget.max_concurrent or DEFAULT_TREES
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

    async def work() -> int:
        async with (
            flags.open(loaded) as (agent, options),
            temporal.open(options) as cluster,
            trio.open_nursery() as nursery,
        ):
            del options["store"], options["run_id"]
            serve = functools.partial(cluster.serve, concurrency=concurrency, grace_ms=grace_ms, **options)
            await nursery.start(serve, agent)
            note(f"Working as {agent.name} on the task queue {temporal.task_queue}.")
        return 0

    run_to_exit(work)
