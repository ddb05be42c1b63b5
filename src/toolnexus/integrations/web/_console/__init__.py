"""The console: the page at `/`, and its routes under `/console/`.

The server draws and the browser only patches. A `LiveBoard` keeps a board of one conversation up to date, from the
events of the turns that this process runs and otherwise from the store. Each open page has an event stream, which
sends the fragments of HTML that differ from what that page has. So a new stream starts with everything, nothing waits
in a queue for a slow reader, and a page that reconnects has missed nothing.
"""

from ._routes import ROUTES

__all__ = ["ROUTES"]
