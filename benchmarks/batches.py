"""`toolnexus map --batch` on a large CSV file: `python benchmarks/batches.py [ROWS]`, on Linux.

It runs a job on a fifth of the rows and on all of them, under a cap of twice what they cost, against a mock of OpenAI's
batch API. Each is killed while it waits for its second batch, and started again. It checks that each row was sent once
and has its own answer, and compares the peak memory of any start.
"""

import csv
import http.server
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TEAM = """
llm = { model = "m", price = { input = 3, output = 15 } }
agents.analyst = { does = "describes a company", output = { echo = "string" } }
"""
USAGE = {"prompt_tokens": 150, "completion_tokens": 40}
USD_PER_ROW = (150 * 3 + 40 * 15) / 2 / 10**6


class BatchApi(http.server.BaseHTTPRequestHandler):
    """A file, its batch and its results share a number. Results are kept on disk, since a child inherits our peak."""

    def do_POST(self):
        sizes, left = self.server.sizes, int(self.headers["content-length"])
        if self.path.endswith("/batches"):
            return self.reply({"id": json.loads(self.rfile.read(left))["input_file_id"]})
        sizes.append(0)
        with (self.server.folder / str(len(sizes))).open("w") as results:
            while left:
                left -= len(line := self.rfile.readline(left))
                if line.startswith(b"{"):
                    sizes[-1] += 1
                    print(json.dumps(result_of(json.loads(line))), file=results)
        self.reply({"id": str(len(sizes))})

    def do_GET(self):
        _, _, kind, number, *_ = self.path.split("/")
        if kind == "files":
            self.reply((self.server.folder / number).read_bytes())
        elif number == "2" and self.server.victim:
            os.kill(self.server.victim, signal.SIGKILL)
        else:
            counts = {"completed": self.server.sizes[int(number) - 1]}
            self.reply({"id": number, "status": "completed", "output_file_id": number, "request_counts": counts})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def result_of(request):
    function = {"name": "final_result", "arguments": json.dumps({"echo": request["body"]["messages"][-1]["content"]})}
    message = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    body = {"choices": [{"message": message}], "usage": USAGE}
    return {"custom_id": request["custom_id"], "response": {"status_code": 200, "body": body}}


def peak_of_job(server, rows):
    """In MiB."""
    with tempfile.TemporaryDirectory() as name:
        server.folder, server.sizes = (folder := Path(name)), []
        (folder / "team.toml").write_text(TEAM)
        (folder / "in.csv").write_text("id,name\n" + "".join(f"{n},Firm {n}\n" for n in range(rows)))
        command = [sys.executable, "-m", "toolnexus", "map", "team.toml", "in.csv", "--out=out.csv", "--key=id"]
        command += ["--column=name", "--batch", f"--max-cost-usd={2 * rows * USD_PER_ROW:.2f}"]
        command += [f"--base-url=http://127.0.0.1:{server.server_port}/v1"]
        peak = 0
        for expected in -signal.SIGKILL, 0:
            process = subprocess.Popen(command, cwd=folder)
            server.victim = process.pid if expected else None
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode, peak = os.waitstatus_to_exitcode(status), max(peak, usage.ru_maxrss / 1024)
            assert process.returncode == expected, process.returncode
        with (folder / "out.csv").open(newline="") as file:
            for n, row in zip(range(rows), csv.DictReader(file), strict=True):
                assert (row["echo"], row["status"]) == (f"Firm {n}", "done"), row
    assert sum(server.sizes) == rows
    print(f"{rows:,} rows were each sent once, in {len(server.sizes)} batches: {server.sizes}")
    return peak


def main(rows):
    with http.server.HTTPServer(("127.0.0.1", 0), BatchApi) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        small, large = peak_of_job(server, rows // 5), peak_of_job(server, rows)
        print(f"Peak memory: {large / small:.2f}x ({large:.0f} MiB / {small:.0f} MiB)")
        server.shutdown()


if __name__ == "__main__":
    main(max(int(sys.argv[1]), 1000) if sys.argv[1:] else 100_000)
