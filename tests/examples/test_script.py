from support.example_processes import read_until, running


async def test_the_script_sorts_every_review(tmp_path):
    async with running("script.py", cwd=tmp_path) as job:
        assert await read_until(job.stdout) == "Of 300 reviews, 100 are about delivery.\n"
        assert "asyncio.gather" in await read_until(job.stderr)
