# Two MCP servers by the protocol's authors, as peers for the client's tests.
mcp_servers=$(mktemp -d)
at_exit+=("rm -rf '$mcp_servers'")
command -v npm >/dev/null || { apt-get update -qq && apt-get install -y -qq nodejs npm; }
npm install --prefix "$mcp_servers" --no-audit --no-fund --loglevel=error \
  @modelcontextprotocol/server-everything@2026.8.31 @modelcontextprotocol/server-filesystem@2026.8.31
export TOOLNEXUS_TEST_MCP_SERVERS="$mcp_servers/node_modules/.bin"
