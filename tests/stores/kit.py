"""What the tests of the stores share."""

import contextlib
import sqlite3
import subprocess
import sys
import textwrap

from toolnexus import Request
from toolnexus._journal._codec import encode, encode_request
from toolnexus._journal._records import Spawned

SPAWN = encode("root", Spawned("clerk", "spawned"))


def request(id):
    return encode_request(Request(id=id, tool="pay", args={"to": id}))


async def write(store, run_id, *batches, status="done", requests=None):
    async with contextlib.aclosing(await store.open(run_id)) as journal:
        for batch in batches or [[SPAWN]]:
            await journal.append(batch, status=status, requests=requests or {})


async def journal_of(store, run_id):
    async with contextlib.aclosing(await store.open(run_id)) as journal:
        return list(await journal.read())


def sql(where, statement, *parameters):
    """Go behind the store's back."""
    if "://" in str(where):
        import psycopg

        db, statement = psycopg.connect(where, autocommit=True), statement.replace("?", "%s")
    else:
        db = sqlite3.connect(where, isolation_level=None)
    with contextlib.closing(db):
        cursor = db.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def process(body, *arguments):
    """Another process that runs `body` under trio, with `store` open on the first argument. It is killed at the end."""
    code = (
        "import sys, trio\n"
        "from toolnexus.stores import *\n"
        "async def main():\n"
        "    async with open_store(sys.argv[1]) as store:\n"
        f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
        "trio.run(main)"
    )
    command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
        try:
            yield child
        finally:
            child.kill()


def model(**scripts):
    """An in-process model. An agent's soul names its script, and each reply so far moves it one step on.

    A step is a text, or a list of `(tool, arguments)`. Past the end, the agent answers with what it was last told.
    """

    async def generate(request):
        messages = request["messages"]
        generate.asked.append(messages)
        script = next(steps for name, steps in scripts.items() if messages[0]["content"].startswith(name))
        step = sum(message["role"] == "assistant" for message in messages)
        reply = script[step] if step < len(script) else messages[-1]["content"]
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        if isinstance(reply, str):
            return {"content": reply, "usage": usage}
        return {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in reply], "usage": usage}

    generate.asked = []
    return generate
