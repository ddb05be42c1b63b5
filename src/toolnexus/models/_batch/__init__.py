"""Model calls through a provider's batch API.

A batch is only a slow way to send a request. Each call waits in its own task, with its reservation, as any call does;
retries, quirks, fallbacks and tools work as ever. Calls that come at about the same time share a batch.

Before a batch is sent, each of its calls records a `Ticket` in its turn. A turn that is carried on after a kill makes
the same call, finds the ticket, and waits for that batch in place of sending anything.

| File | Job |
|---|---|
| `_gate.py` | One model call's side: its ticket, and what it is charged when it leaves early |
| `_queue.py` | Which batch a request joins |
| `_batch.py` | One batch, from gathering requests to handing out results |
| `_apis.py` | The HTTP requests of the two vendors |
"""
