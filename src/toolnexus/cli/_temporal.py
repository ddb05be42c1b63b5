"""The flags `--temporal` and `--task-queue`, and the cluster that they name."""

import functools
import shlex
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, cast

import attrs
import click

from .. import ConfigError
from ..agents import RunOptions
from ._flags import Command, Flags

if TYPE_CHECKING:
    from ..integrations.temporal import Cluster
    from ..stores import PostgresStore, SqliteStore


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
