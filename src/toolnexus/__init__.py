"""LLM agents as actors on trio."""
