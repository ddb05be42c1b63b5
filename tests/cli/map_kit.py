"""`toolnexus map` in a folder of its own, against a loopback model."""

import csv
import io

from cli.kit import in_process

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

MAP = "map", "firms.toml", "in.csv", "--template", "{name}"
OUT = "--out", "out.csv"
TEAM = '[llm]\nprice = { input = 1000, output = 2000 }\nretries = 0\n[agents.a]\ndoes = "classifies"\n'
TYPED = 'output = { sector = "string", founded = { type = "integer", optional = true } }\n'


def name_in(request):
    return next(message["content"] for message in request["messages"] if message["role"] == "user")


def answer(request):
    name = name_in(request)
    return tool_call("final_result", sector=name.upper(), founded=len(name)) if request.get("tools") else name.upper()


class Bench:
    """A folder, a model whose behaviour a test may swap, and the command."""

    def __init__(self, folder):
        self.folder, self.reply = folder, answer
        self.model = ScriptedModel([lambda request: self.reply(request)] * 20)
        self.write("firms.toml", TEAM)

    def write(self, name, text):
        (self.folder / name).write_bytes(text.encode())

    def firms(self, names):
        self.write("in.csv", "id,name\n" + "".join(f"{name[0]}{name[1:].strip('!')},{name}\n" for name in names))

    def read(self, name="out.csv"):
        return (self.folder / name).read_bytes().decode()

    def column(self, name):
        return [row[name] for row in csv.DictReader(io.StringIO(self.read()))]

    async def run(self, *args, code=0):
        """The command's output, with the names that the model was asked about."""
        self.model.requests.clear()
        async with open_endpoint(self.model) as endpoint:
            done = await in_process(self.folder, *args, endpoint=endpoint)
        assert done.returncode == code, done.stderr
        done.asked = sorted(map(name_in, self.model.requests))
        return done
