"""The shell runs the reminders of its own conversation, and nobody else's mail."""

from datetime import timedelta

from cli.chat.kit import CTRL_D, Model, open_shell
from support.cast import member

from toolnexus.agents import InboxItem, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import tool_call


async def test_a_reminder_runs_at_the_prompt_and_other_conversations_are_left_alone(folder):
    (folder / "solo.toml").write_text('[agents.solo]\ndoes = "answers"\nreminders = true\n')
    store, model = SqliteStore(folder / "runs.db"), Model(remind=tool_call("set_reminder", text="Tea.", in_minutes=90))
    async with open_conversations(member("solo"), store=store, work=False) as chats:
        await chats.submit("another", "Not for the shell.")
        async with open_shell(folder, model, "solo.toml", "--store=runs.db", "--run-id=mine") as shell:
            await shell.send("remind me")
            await shell.see("Over.")
            await chats.submit("mine", InboxItem("Coffee."), at=timedelta(0))
            await shell.see("Reminder: Coffee.")
            await shell.see("Noted.")
            await shell.type(CTRL_D)
            assert await shell.terminal.exit_code() == 0
    assert "waits until you reopen this conversation" in shell.text
    assert [each.text for each in await store.scheduled()] == ["Not for the shell.", "Tea."]
    assert len(model.requests) == 3 and "Coffee." in model.requests[-1]["messages"][-1]["content"]
