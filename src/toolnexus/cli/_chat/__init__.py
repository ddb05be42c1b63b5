"""`toolnexus chat`. Start reading at `_shell.py`, which has the main loop.

keys          _prompt.py and _editor.py on a terminal, _keyboard.py on a pipe
drawing       _view.py, _markdown.py, _calls.py
approvals     _approvals.py, _commands.py, _diff.py
/undo         _undo.py, which _agents.py gives to the tools
commands      _slash.py, _conversation.py

docs/shell.md says how to build a shell of your own.
"""

from ._command import chat

__all__ = ["chat"]
