"""The books of the caps on tokens, dollars, time and concurrency. `_runtime/_supervisor.py` acts on them."""
