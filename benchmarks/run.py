"""toolnexus beside its peers and the bare actor floor, on the same scripted work (Linux).

    python benchmarks/run.py                             everything, about 15 minutes
    python benchmarks/run.py floor product --cells w1    some of it
    python benchmarks/run.py --chart docs/speed.svg      also draw the chart

Each peer gets an environment of its own under PEERS_DIR (default: a temporary folder), made on first use. Every
sample is a new process. Subjects take turns, so that a busy moment on the machine falls on all of them alike.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from chart import draw

HERE = Path(__file__).resolve().parent / "compare"
PEERS = Path(os.environ.get("PEERS_DIR") or Path(tempfile.gettempdir(), "toolnexus-peers"))
# Bytecode caching stays on, or the import workload would time the compiler.
ENV = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(PEERS / "pycache")}

AGENT = "from toolnexus.agents import agent"
SUBJECTS = {  # name: (module[:variant], the import that is timed, what to install; nothing for this environment)
    "floor": ("floor", "import trio", []),
    "product": ("product", AGENT, []),
    "toolnexus 0.21": ("peer_toolnexus", AGENT, ["toolnexus==0.21.0"]),
    "toolnexus 0.21, 1024 threads": ("peer_toolnexus:threads", AGENT, ["toolnexus==0.21.0"]),
    "agno": ("peer_agno", "from agno.agent import Agent", ["agno==3.1.10", "openai==3.76.1"]),
    "autogen": (
        "peer_autogen",
        "from autogen_agentchat.agents import AssistantAgent",
        ["autogen-agentchat==0.7.5", "autogen-ext[openai]==0.7.5"],
    ),
    "openai-agents": ("peer_openai_agents", "from agents import Agent, Runner", ["openai-agents==0.30.0"]),
    "langgraph": (
        "peer_langgraph",
        "from langchain.agents import create_agent",
        ["langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11"],
    ),
    "pydantic-ai": ("peer_pydantic_ai", "from pydantic_ai import Agent", ["pydantic-ai-slim[openai]==2.84.0"]),
}
COLUMNS = [  # (cell, figure, heading)
    ("w1", "cpu_us", "One run, CPU µs"),
    ("w2:1000", "cpu", "1,000 children, CPU s"),
    ("w2:10000", "cpu", "10,000 children, CPU s"),
    ("held:10000", "cpu", "10,000 held alive, CPU s"),
    ("held:10000", "kib", "KiB per live child"),
    ("w3:100", "cpu", "100 over HTTP, CPU s"),
    ("w3:1000", "cpu", "1,000 over HTTP, CPU s"),
    ("w3:1000", "wall", "1,000 over HTTP, wall s"),
    ("w4:200", "return_ms", "Cancel 200, ms"),
    ("w4:200", "left", "Requests, tasks and threads left"),
    ("w5", "wall_ms", "Import, ms"),
    ("first", "wall_ms", "Import and first run, ms"),
]
CELLS = list(dict.fromkeys(cell for cell, _, _ in COLUMNS))
TOO_SLOW = 5  # CPU seconds for 1,000 children. Ten times as many would take most of a sample's 60 s, or more


def interpreter(packages):
    if not packages:
        return sys.executable
    home = PEERS / "+".join(packages)
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "--quiet", *packages], check=True)
        (home / "ready").touch()
    return home / "bin/python"


@contextlib.contextmanager
def mock_endpoint():
    command = [sys.executable, HERE / "mock_llm.py"]
    with subprocess.Popen(command, env=ENV, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def sample(name, cell):
    """One measurement's figures, or why there are none."""
    module, statement, packages = SUBJECTS[name]
    workload, _, size = cell.partition(":")
    with mock_endpoint() if workload in ("w3", "w4") else contextlib.nullcontext("") as port:
        arguments = ["cell.py", module, workload, size or ("300" if packages else "5000"), port]
        if workload == "w5":
            report = "print('{\"wall_ms\": %f}' % ((time.perf_counter() - start) * 1e3))"
            arguments = ["-c", f"import time; start = time.perf_counter(); {statement}; {report}"]
        done = subprocess.run([interpreter(packages), *arguments], cwd=HERE, env=ENV, capture_output=True, text=True)
    if done.returncode == -signal.SIGALRM:
        return "over 60 s"
    if done.returncode:
        print(done.stderr[-1500:], file=sys.stderr)
        return "failed"
    figures = json.loads(done.stdout.splitlines()[-1])
    if workload == "w4":
        figures["left"] = figures["in_flight"] + figures["tasks"] + figures["threads"]
    return figures


def measure(names, cell, repeat, patience):
    """Samples by subject. A peer that has used up its patience is not repeated."""
    samples, spent = defaultdict(list), defaultdict(float)
    for name in names if cell in ("w5", "first") else ():
        sample(name, cell)  # fills the bytecode cache
    for _ in range(repeat):
        for name in [name for name in names if spent[name] < patience or not SUBJECTS[name][2]]:
            start = time.monotonic()
            samples[name].append(sample(name, cell))
            spent[name] += time.monotonic() - start
            print(cell, name, samples[name][-1], file=sys.stderr)
    return samples


def median(samples, figure):
    values = [one[figure] for one in samples if isinstance(one, dict)]
    return statistics.median(values) if values else samples[0]


def show(value):
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(a, b):
    return f"{a / b:.2f}x" if isinstance(a, int | float) and isinstance(b, int | float) and a and b else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(map(repr, SUBJECTS)))
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--repeat", type=int, default=7)
    parser.add_argument("--patience", type=float, default=15, help="seconds after which a cell is not repeated")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    args = parser.parse_args()
    names = args.subjects or list(SUBJECTS)
    if unknown := set(names) - set(SUBJECTS):
        parser.error(f"unknown subject {unknown.pop()!r}")
    for name in names:
        interpreter(SUBJECTS[name][2])

    samples = {}
    for cell in args.cells:
        tenth = samples.get("w2:1000", {}) if cell.endswith(":10000") else {}
        slow = [name for name in tenth if isinstance(cpu := median(tenth[name], "cpu"), str) or cpu > TOO_SLOW]
        samples[cell] = measure([name for name in names if name not in slow], cell, args.repeat, args.patience)
        samples[cell] |= {name: ["not run"] for name in slow}
    table = {
        heading: {name: median(samples[cell][name], figure) for name in names}
        for cell, figure, heading in COLUMNS
        if cell in samples
    }
    print("| |", " | ".join(names), "| product / floor | best peer / product |")
    print("|---" * (len(names) + 3) + "|")
    for heading, row in table.items():
        peers = [value for name, value in row.items() if SUBJECTS[name][2] and not isinstance(value, str)]
        ratios = ratio(row.get("product"), row.get("floor")), ratio(min(peers, default=None), row.get("product"))
        print(f"| {heading} |", " | ".join([*map(show, row.values()), *ratios]), "|")
    if args.chart:
        args.chart.write_text(draw(table, show), encoding="utf-8")


if __name__ == "__main__":
    main()
