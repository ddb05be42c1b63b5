"""Install the project as a user would, from a wheel and from a git URL, and use it outside the checkout.

The wheel is made from the working tree, by way of a source distribution. The git URL gives the last commit.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import trio

from toolnexus.testing import open_endpoint

ROOT = Path(__file__).resolve().parents[1]
CONSOLE_FILES = [*(path.name for path in ROOT.glob("src/toolnexus/integrations/web/_console/static/*")), "run.css"]
SCRIPT_SAYS = "Of 300 reviews, 100 are about delivery.\n"
PATIENCE = 600  # seconds for one way of installing


async def run(*command, folder, env=None):
    return (await trio.run_process(command, cwd=folder, env=env, capture_stdout=True)).stdout.decode()


async def uv(*args, folder):
    await run(sys.executable, "-m", "uv", "--quiet", *args, folder=folder)


def shout(request):
    return {"content": request["messages"][-1]["content"].upper()}


async def check(source, folder, endpoint):
    """First with no extra, which is all that the demo, `map` and `show` may need."""
    foreign = "TOOLNEXUS_", "OPENAI_", "ANTHROPIC_", "PYTHONPATH"
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    toolnexus, model = folder / "env/bin/toolnexus", ("--model", "test", "--base-url", endpoint.base_url)
    (folder / "notes.md").write_text("Roses are pruned in February.\n")
    (folder / "team.toml").write_text('[agents.crier]\ndoes = "shouts"\n')
    (folder / "in.csv").write_text("prompt\none\ntwo\n")
    await uv("venv", "--python", sys.executable, "env", folder=folder)
    await uv("pip", "install", "--python", "env", f"toolnexus-trio @ {source}", folder=folder)

    store = "--store", "runs.db"
    answer = await run(toolnexus, "demo", "When are roses pruned?", *store, "--run-id", "r", folder=folder, env=env)
    assert "notes.md:1\n    Roses are pruned in February." in answer, answer
    page = await run(toolnexus, "show", "r", *store, "--html", "-", folder=folder, env=env)
    assert "reader.1" in page and ".timeline" in page, page
    await run(toolnexus, "map", "team.toml", "in.csv", "--out", "out.csv", *model, folder=folder, env=env)
    rows = list(csv.reader((folder / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 3 and "ONE" in rows[1] and "TWO" in rows[2], rows

    await uv("pip", "install", "--python", "env", f"toolnexus-trio[scripts,serve] @ {source}", folder=folder)
    assert await run(folder / "env/bin/python", ROOT / "examples/script.py", folder=folder, env=env) == SCRIPT_SAYS
    command = [toolnexus, "serve", "team.toml", "--port", "0", *model]
    server = await trio.lowlevel.open_process(command, cwd=folder, env=env, stdout=subprocess.PIPE)
    try:
        printed = b""
        while b"\n" not in printed:
            printed += (more := await server.stdout.receive_some())
            assert more, "serve ended before it printed its address"
        await use_server(*re.search(r"(http://\S+)\?token=(\S+)", printed.decode()).groups())
    finally:
        server.terminate()
        with trio.CancelScope(shield=True):
            await server.wait()
            await server.stdout.aclose()


async def use_server(address, token):
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(base_url=address, headers=headers, timeout=60, trust_env=False) as client:
        assert "console/static/main.js" in (await client.get("")).text
        for name in CONSOLE_FILES:
            assert (await client.get(f"console/static/{name}")).raise_for_status().content
        message = {"id": "m", "role": "user", "content": "hello"}
        events = await client.post("ag-ui", json={"threadId": "t", "runId": "r", "messages": [message]})
        assert "HELLO" in events.text, events.text
        assert [each["title"] for each in (await client.get("console/conversations")).json()] == ["hello"]


async def main(scratch):
    await uv("build", "--out-dir", scratch / "dist", folder=ROOT)
    [wheel] = scratch.glob("dist/*.whl")
    commit = (await run("git", "rev-parse", "HEAD", folder=ROOT)).strip()
    async with open_endpoint(shout) as endpoint:
        for name, source in {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}@{commit}"}.items():
            (scratch / name).mkdir()
            with trio.fail_after(PATIENCE):
                await check(source, scratch / name, endpoint)
            print(f"{name}: demo, show, map, a script and serve run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(main, Path(scratch))
