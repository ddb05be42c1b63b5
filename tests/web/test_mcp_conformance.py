"""The protocol's own conformance kit, against `/mcp` and against the MCP client."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import trio

KIT = os.environ.get("TOOLNEXUS_TEST_MCP_KIT")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not KIT, reason="needs .ci/setup.d/mcp-conformance.sh")]


async def passes(folder, *arguments):
    command = [f"{KIT}/node/bin/node", f"{KIT}/node_modules/.bin/conformance", *arguments]
    done = await trio.run_process(command, cwd=folder, capture_stdout=True, stderr=subprocess.STDOUT, check=False)
    assert done.returncode == 0 and b" 0 failed" in done.stdout, done.stdout.decode()


# The other scenarios need tools of given names, or prompts, resources and logging, which the server does not offer.
@pytest.mark.parametrize(
    "scenario",
    [
        "server-initialize",
        "ping",
        "tools-list",
        "tools-call-error",
        "server-sse-multiple-streams",
        "dns-rebinding-protection",
    ],
)
async def test_the_server_conforms(serve, scenario, tmp_path):
    async with serve(authenticate=None) as client:
        await passes(tmp_path, "server", "--url", f"{client.url}/mcp", "--scenario", scenario)


# The others are about OAuth and elicitation, which the client does not do.
@pytest.mark.parametrize("scenario", ["initialize", "tools_call", "sse-retry"])
async def test_the_client_conforms(scenario, tmp_path):
    client = shlex.join([sys.executable, str(Path(__file__).with_name("mcp_kit_client.py"))])
    await passes(tmp_path, "client", "--command", client, "--scenario", scenario)
