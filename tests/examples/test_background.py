from support.example_processes import read_until, running


async def test_the_lead_redirects_one_researcher_stops_another_and_answers():
    async with running("background.py") as process:
        log, answer = await read_until(process.stderr), await read_until(process.stdout)
        assert await process.wait() == 0, log
    assert answer == "A new version of the cache went out at 09:02. The cache ran out of memory at 09:04.\n"
    assert log.count("lead.1 calls start_task") == 5
    steps = ["researcher.1 is done", "calls message_task", '"cache logs"}', "researcher.5 is interrupted"]
    assert sorted(steps, key=log.index) == steps
