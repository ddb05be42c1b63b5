"""The live tree: it carries out what the actors decide, with tasks, timers, budgets, events and a journal."""
