"""The MCP client. Only `_config` can be imported without the `mcp` extra."""
