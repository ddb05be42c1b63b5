"""The mailbox: messages that a caller hands over, and that run with no caller present.

The store is the queue, and the conversation's lock is the claim on its mail. A worker takes that lock, runs the oldest
due message exactly as `send` or `resume` would, stores that it has ended, and lets go. If the worker dies, the lock
goes with it and the row is still due. So another worker sends the same `message_id` again, which carries the turn on.

    _mailbox.py     the calls: submit, cancel, scheduled
    _listing.py     the call `submitted`
    _timing.py      `at` and `cron`
    _worker.py      finds the conversations that have due mail, and gives each a task
    _running.py     runs one message
    _delivery.py    calls `on_result`
    _attach.py      follows a message's events: live from a `_feed.py`, or else from the journal by `_replay.py`

`stores/_mail.py` has the rows and their states.
"""
