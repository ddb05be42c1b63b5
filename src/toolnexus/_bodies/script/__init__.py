"""Scripts: a program that a model wrote, as the body of a handle. `_body.py` explains how one runs and replays."""
