"""The state machine of one handle, and its messages. It does no I/O. Start reading at `_machine.py`."""
