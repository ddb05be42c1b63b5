"""Stopping, approving and editing a line, in a real pseudo-terminal."""

import os
import signal

import pytest
import trio
from cli.chat.kit import CTRL_C, CTRL_D, said
from cli.kit import in_process, terminal

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


def delegate(*prompts):
    return [tool_call("task", agent="worker", prompt=prompt) for prompt in prompts]


def by_prompt(replies):
    """A model that looks at the last prompt only, for transcripts that an interrupt has cut short."""
    return lambda request: replies[said(request)[-1]]


def restored(screen):
    return screen.settings() == screen.first_settings and screen.raw.rfind("\x1b[?25h") > screen.raw.rfind("\x1b[?25l")


async def test_ctrl_c_mid_stream_closes_the_socket_and_keeps_the_conversation(folder):
    model = ScriptedModel(["Noted.", "a line\n" * 10_000, "Still here."])
    async with (
        open_endpoint(model, chunk_delay_ms=5) as endpoint,
        terminal(folder, "chat", "solo.toml", endpoint=endpoint) as screen,
    ):
        await screen.say("my name is Ada")
        await screen.say("talk")
        await screen.expect("a line")
        await screen.type(CTRL_C)
        await screen.expect("Interrupted.")
        await endpoint.wait_until_disconnected()
        await screen.say("who am I?")
        await screen.expect("Still here.")
        await screen.prompt()
        await screen.type(CTRL_D)
        assert await screen.exit_code() == 0
        assert restored(screen)
    assert said(model.requests[-1]) == ["my name is Ada", "talk", "who am I?"]


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm"])
async def test_a_childs_subprocesses_are_gone_when_the_turn_is_stopped(folder, how):
    os.mkfifo(folder / "alive")
    command = "exec 3>alive; sleep 600 & echo started >&3; wait"
    model = ScriptedModel({"lead": [delegate("go")], "worker": [tool_call("bash", command=command)]})
    async with (
        trio.lowlevel.FdStream(os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK)) as alive,
        open_endpoint(model) as endpoint,
        terminal(folder, "chat", "team.toml", endpoint=endpoint) as screen,
    ):
        with open(folder / "alive", "wb"):  # noqa: ASYNC230 - a pipe with no writer reads as ended
            await screen.say("work")
            await screen.expect("Allow?")
            await screen.type("y\r")
            assert await alive.receive_some() == b"started\n"
        await screen.expect("bash exec 3>alive")  # the live tree
        if how == "ctrl-c":
            await screen.type(CTRL_C)
            await screen.prompt()
        else:
            screen.process.terminate()
            assert await screen.exit_code() == 143
            assert restored(screen)
        assert os.read(alive.fileno(), 1) == b""  # at once: no process holds the pipe


async def test_ctrl_c_at_an_approval_runs_nothing_and_withdraws_the_other_request(folder):
    touch = tool_call("bash", command="touch ran")
    model = ScriptedModel([by_prompt({"work": delegate("a", "b"), "a": touch, "b": touch, "never mind": "Fine."})] * 3)
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", "team.toml", endpoint=endpoint) as screen:
        await screen.say("work")
        await screen.expect("Allow?")
        await screen.type(CTRL_C)
        await screen.expect("Interrupted.")
        await screen.say("never mind")
        await screen.expect("Fine.")
    assert screen.text.count("asks (approval)") == 1
    assert not (folder / "ran").exists()


async def test_approvals_come_one_at_a_time_with_the_asker_and_all_arguments(folder):
    long = "x" * 60 + "\n# \x1b[2K\u200bend"

    def touch(request):
        return tool_call("bash", command=f"touch {said(request)[0]} # {long}")

    model = ScriptedModel({"lead": [delegate("one", "two"), "Both answered."], "worker": [touch, "ok"]})
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", "team.toml", endpoint=endpoint) as screen:
        await screen.say("work")
        await screen.expect("Allow?")
        assert screen.text.count("asks (approval): bash") == 1
        assert "lead.1/worker." in screen.text and "x" * 60 in screen.text and r"\x1b[2K\u200bend" in screen.text
        first, second = ("one", "two") if "command = touch one" in screen.text else ("two", "one")
        await screen.type("y\r")
        await screen.expect(f"command = touch {second}")
        await screen.expect("Allow?")
        await screen.type("too risky\r")
        await screen.expect("Both answered.")
    assert (folder / first).exists() and not (folder / second).exists()
    assert "declined: too risky" in [request["messages"][-1]["content"] for request in model.requests]


@pytest.mark.parametrize("with_the_prompt", [True, False])
async def test_a_yes_typed_before_the_question_approves_nothing(folder, with_the_prompt):
    asked, typed = trio.Event(), trio.Event()

    async def slowly(_):
        asked.set()
        await typed.wait()
        return tool_call("bash", command="touch ran")

    async with (
        open_endpoint(ScriptedModel([slowly, "Over."])) as endpoint,
        terminal(folder, "chat", "solo.toml", endpoint=endpoint) as screen,
    ):
        await screen.say("work\ry" if with_the_prompt else "work")
        await asked.wait()
        await screen.type("" if with_the_prompt else "y\r")
        typed.set()
        await screen.expect("Allow?")
        await screen.type("\r")
        await screen.expect("Over.")
    assert not (folder / "ran").exists()


async def test_a_question_gets_the_typed_answer(folder):
    script = {"lead": [delegate("go"), "Thanks."], "worker": [tool_call("question", question="Colour?"), "ok"]}
    model = ScriptedModel(script)
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", "team.toml", endpoint=endpoint) as screen:
        await screen.say("work")
        await screen.expect("Answer:")
        await screen.type("teal\r")
        await screen.expect("Thanks.")
    assert model.requests[-2]["messages"][-1]["content"] == "teal"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_at_the_prompt_restores_the_terminal(folder, number):
    async with terminal(folder, "chat", "team.toml") as screen:
        await screen.prompt()
        assert screen.settings() != screen.first_settings
        screen.process.send_signal(number)
        assert await screen.exit_code() == 128 + number
        assert restored(screen)


async def test_editing_has_history_and_several_lines_and_ctrl_c_drops_the_line(folder):
    model = ScriptedModel(["First.", "Second."])
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", endpoint=endpoint) as screen:
        await screen.prompt()
        await screen.type(f"dropped{CTRL_C}")
        await screen.say("one\\\rtwo\x1b\rthree")
        await screen.expect("First.")
        await screen.prompt()
        await screen.type("\x1b[A")
        await screen.expect("three")
        await screen.type("\r")
        await screen.expect("Second.")
    assert said(model.requests[-1]) == ["one\ntwo\nthree"] * 2


async def test_model_text_is_neither_escapes_nor_markup_and_no_color_holds(folder):
    model = ScriptedModel([tool_call("nope", x="\x1b]0;tool\x07"), "[red]hi[/red] :smile: \x1b]0;title\x07 \x9b2J end"])
    async with (
        open_endpoint(model) as endpoint,
        terminal(folder, "chat", "solo.toml", endpoint=endpoint, NO_COLOR="1") as screen,
    ):
        await screen.say("go")
        await screen.prompt()
    assert r"[red]hi[/red] :smile: \x1b]0;title\x07 \x9b2J end" in screen.text
    assert not any(each in screen.raw for each in ("\x1b]", "\x07", "\x9b", "[32m", "[36m"))


async def test_a_spent_budget_can_be_raised_and_the_turn_carried_on(folder):
    model = ScriptedModel({"lead": [delegate("go"), "Finished."], "worker": ["ok"]})
    typed = "work\n/budget\n/budget max_token 5\n/budget max_tokens 900\n/continue\n/agents\n/nope\n/help\n"
    async with open_endpoint(model) as endpoint:
        done = await in_process(folder, "chat", "team.toml", "--max-tokens", "20", endpoint=endpoint, stdin=typed)
    assert "stopped at the limit maxTokens" in done.stderr
    for expected in ("Spent: 30 tokens", "did you mean 'max_tokens'?", "max_tokens 920", "Finished.", "└─ worker.1"):
        assert expected in done.stdout
    assert "Unknown command /nope" in done.stdout and "Alt-Enter" in done.stdout
    assert done.returncode == 0 and "\x1b" not in done.stdout + done.stderr


async def test_a_stored_conversation_continues_even_after_a_kill(folder):
    replies = {"I am Ada": "Noted.", "work": tool_call("bash", command="touch ran"), "/etc/hosts is whose?": "Ada."}
    model = ScriptedModel([by_prompt(replies)] * 4)
    args = "chat", "solo.toml", "--store", "runs.db", "--run-id", "talk"
    async with open_endpoint(model) as endpoint:
        async with terminal(folder, *args, endpoint=endpoint) as screen:
            await screen.say("I am Ada")
            await screen.say("work")
            await screen.expect("Allow?")
        done = await in_process(folder, *args, endpoint=endpoint, stdin="/etc/hosts is whose?\n")
    assert done.stdout == "Ada.\n" and "cut off" in done.stderr
    assert said(model.requests[-1]) == ["I am Ada", "work", "/etc/hosts is whose?"]
    assert not (folder / "ran").exists()


async def test_a_run_that_is_no_conversation_is_left_as_it_is(folder):
    flags = "--store", "runs.db", "--run-id", "job"
    async with open_endpoint(ScriptedModel([tool_call("bash", command="true")])) as endpoint:
        await in_process(folder, "run", "solo.toml", "go", *flags, endpoint=endpoint)
        done = await in_process(folder, "chat", "solo.toml", *flags, endpoint=endpoint)
    assert done.returncode == 2 and "not an open conversation" in done.stderr
    assert "command = true" in (await in_process(folder, "pending", *flags)).stdout


async def test_on_a_dumb_terminal_steps_are_lines_that_wait_for_an_open_question(folder):
    asking, answered = trio.Event(), trio.Event()

    async def worker(request):
        if said(request) == ["asks"]:
            return tool_call("bash", command="true")
        await asking.wait()
        return tool_call("missing")

    def after(request):
        answered.set()
        return "ok"

    model = ScriptedModel({"lead": [delegate("asks", "works"), "Over."], "worker": [worker, after]})
    async with (
        open_endpoint(model) as endpoint,
        terminal(folder, "chat", "team.toml", endpoint=endpoint, TERM="dumb") as screen,
    ):
        await screen.expect("> ")
        await screen.type("work\r")
        await screen.expect("Allow?")
        asking.set()
        await answered.wait()
        await screen.type("y\r")
        await screen.expect("] y")
        await screen.expect("worker.2: missing failed")
        await screen.expect("Over.")
