"""Workflows: a user's async function as the body of a handle. `_execution.py` explains how one runs and replays."""
