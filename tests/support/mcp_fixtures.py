"""What the tests of the MCP client share."""

import sys
from pathlib import Path

from toolnexus import open_toolkit


def scripted(log, **env):
    script = Path(__file__).parents[1] / "tools" / "scripted_mcp_server.py"
    return {"command": sys.executable, "args": [str(script), str(log)], "env": env}


def opened(**servers):
    return open_toolkit(mcp_config={"mcpServers": servers})
