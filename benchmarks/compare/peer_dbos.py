"""peer_dbos.py N: the CPU seconds of a DBOS step that does nothing, on a new SQLite file. Prints JSON."""

import asyncio
import json
import sys
import tempfile
import time

from dbos import DBOS


@DBOS.step()
async def double(n):
    return 2 * n


@DBOS.workflow()
async def in_turn(n):
    return sum([await double(each) for each in range(n)])


@DBOS.workflow()
async def at_once(n):
    return sum(await asyncio.gather(*map(double, range(n))))


async def measure(n):
    await in_turn(10)
    found = {}
    for run in in_turn, at_once:
        began = time.process_time()
        assert await run(n) == n * (n - 1)
        found[run.__name__] = (time.process_time() - began) / n
    return found


with tempfile.TemporaryDirectory() as folder:
    DBOS(config={"name": "steps", "system_database_url": f"sqlite:///{folder}/steps.db", "log_level": "ERROR"})
    DBOS.launch()
    try:
        print(json.dumps(asyncio.run(measure(int(sys.argv[1])))))
    finally:
        DBOS.destroy()
