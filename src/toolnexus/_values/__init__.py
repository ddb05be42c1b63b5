"""The values that every package shares: errors, budgets, media, messages, results and their JSON."""
