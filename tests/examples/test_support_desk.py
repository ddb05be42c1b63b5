import runpy

from support.example_processes import EXAMPLES, read_until, running
from support.tool_fixtures import WebServer

from toolnexus import ToolContext
from toolnexus.stores import open_store

DIALOGUES = """\
(withheld: the answer made a promise that only a person may make)
(replayed: billing says 'Acme has refunded 40.')
customer: Card [card] was charged twice.
billing: Acme has refunded 40.
customer: Get me a human.
person: A colleague will be here shortly.
customer: It is the card [card].
sam: I have blocked it.
customer: Thanks.
triage: Welcome to Acme.
customer: Hello.
triage: Welcome to Bolt.
"""


async def test_a_customer_goes_from_triage_to_billing_to_a_person_and_back(where):
    async with running("support_desk.py", where) as process:
        printed, log = await read_until(process.stdout), await read_until(process.stderr)
        assert (await process.wait(), printed) == (0, DIALOGUES), log
    async with open_store(where) as store:
        tops = [(await store.read(run.run_id)).root.children[0] for run in await store.runs()]
    assert sorted(top.speaker for top in tops) == ["billing", "triage", "triage"]
    assert not any(word in str([top.history for top in tops]) for word in ("4111 1111", "41111111", "guarantee"))


async def test_each_shop_looks_orders_up_with_its_own_key(nursery, monkeypatch):
    desk, server = runpy.run_path(EXAMPLES / "support_desk.py"), await WebServer().start(nursery)
    monkeypatch.setenv("ORDERS_URL", server.url)
    monkeypatch.setenv("no_proxy", "*")
    await desk["get_order"].execute({"order": 7}, ToolContext(deps=desk["Shop"]("Acme", {}, "acme-key")))
    assert [(path, headers["authorization"]) for path, headers, _ in server.requests] == [
        ("/orders/7", "Bearer acme-key")
    ]
