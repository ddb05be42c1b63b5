# The MCP conformance kit, which checks the server and the client in the slow tests. It needs Node 22 or later.
mcp_kit=$(mktemp -d)
at_exit+=("rm -rf '$mcp_kit'")
micromamba create --quiet --yes --prefix "$mcp_kit/node" --channel conda-forge 'nodejs>=22'
PATH="$mcp_kit/node/bin:$PATH" npm install --prefix "$mcp_kit" --no-audit --no-fund --loglevel=error \
  @modelcontextprotocol/conformance@0.1.16
export TOOLNEXUS_TEST_MCP_KIT="$mcp_kit"
