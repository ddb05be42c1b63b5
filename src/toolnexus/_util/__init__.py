"""Plumbing that knows nothing of agents: tasks, Ctrl-C, users' callbacks and the bridge to asyncio."""
