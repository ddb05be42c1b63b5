"""`toolnexus serve` and `toolnexus serve-mcp`."""

import logging
import os
from typing import Any

import attrs
import click

from .. import ConfigError
from ._exit import run_to_exit
from ._flags import Flags, grace_option, shared_flags
from ._team import load_team, store_schedules
from ._text import clean

DEFAULT_STORE = "toolnexus.sqlite"


@click.command()
@click.argument("team")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where to listen.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, metavar="N", show_default=True, help="0 picks a free one."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name by which clients reach the server.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="A site whose pages may call the server.")
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=1000,
    metavar="N",
    show_default=True,
    help="Requests that may be open at once. Ten times as many may come in a minute.",
)
@grace_option
@shared_flags
def serve(
    team: str,
    host: str,
    port: int,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    max_requests: int,
    grace_ms: int,
    flags: Flags,
) -> None:
    """Serve TEAM over AG-UI, A2A and MCP, with a console, and run its schedules. The caps apply to each message.

    Clients send the bearer token in TOOLNEXUS_SERVE_TOKEN. If that is not set, one is made and printed in the address.
    Without --store, conversations are kept in toolnexus.sqlite, in the current folder.
    """
    if flags.run_id:
        raise click.UsageError("serve takes no --run-id: each conversation is a run of its own.")
    try:
        from ._http_server import CALLER, serve_until_signal
    except ImportError as error:
        raise ConfigError("serve needs an extra: pip install 'toolnexus-trio[serve]'") from error
    loaded = load_team(team)
    flags = attrs.evolve(flags, store=flags.store or os.path.abspath(DEFAULT_STORE))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            await store_schedules(agent, options["store"], loaded.schedules, f"{CALLER}/")

            def announce(address: str) -> None:
                click.echo(f"Serving {agent.name} at {address}")
                where = "the database" if "://" in str(flags.store) else clean(str(flags.store))
                click.echo(f"AG-UI is at /ag-ui, A2A at /a2a and MCP at /mcp. Conversations are in {where}", err=True)

            settings: dict[str, Any] = {
                **options,
                "run_id": None,
                "shutdown_ms": grace_ms,
                "max_requests": max_requests,
            }
            settings |= {"message_budget": flags.budget, "allowed_hosts": allow_host, "allowed_origins": allow_origin}
            return await serve_until_signal(agent, host=host, port=port, on_ready=announce, **settings)

    run_to_exit(work)


@click.command("serve-mcp")
@click.argument("team")
@shared_flags
def serve_mcp(team: str, flags: Flags) -> None:
    """Offer TEAM's first agent as the one tool of an MCP server on stdin and stdout. The caps apply to each call."""
    if flags.run_id:
        raise click.UsageError("serve-mcp takes no --run-id: each call is a run of its own.")
    loaded = load_team(team)
    try:
        from ..integrations.mcp import serve_stdio
    except ImportError as error:
        raise ConfigError(str(error)) from error

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            options.update({"run_id": None, "budget": flags.budget})
            await serve_stdio(agent, name=agent.name, **options)
        return 0

    run_to_exit(work)
