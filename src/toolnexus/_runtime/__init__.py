"""Handles, actors and the supervisor. docs/architecture.md says how the files fit together."""
