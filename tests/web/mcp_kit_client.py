"""The client that the MCP conformance kit starts: it connects to the address that it is given, and calls each tool."""

import sys

import trio

from toolnexus import open_toolkit

ARGUMENTS = {"add_numbers": {"a": 2, "b": 3}}


async def main(url):
    async with open_toolkit(mcp_config={"mcpServers": {"kit": {"url": url}}}) as toolkit:
        for tool in toolkit:
            result = await tool.execute(ARGUMENTS.get(tool.name.removeprefix("kit_"), {}))
            assert not result.is_error, result.output


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
