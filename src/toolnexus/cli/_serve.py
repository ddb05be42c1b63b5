"""`toolnexus serve-mcp`."""

import click

from .. import ConfigError
from ._exit import run_to_exit
from ._flags import Flags, shared_flags
from ._team import load_team


@click.command("serve-mcp")
@click.argument("team")
@shared_flags
def serve_mcp(team: str, flags: Flags) -> None:
    """Offer TEAM's first agent as the one tool of an MCP server on stdin and stdout. The caps bind each call."""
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
