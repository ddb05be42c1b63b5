"""Optional bridges, each behind an extra: `mcp`, `otel`, `prometheus` and `temporal`."""
