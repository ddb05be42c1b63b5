"""`Agent.resume` for a conversation, which makes its caller a replica for that one call."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._definitions._options import Options
from .._definitions._result import OutputT, TaskResult
from .._runtime._verbs import AgentLike
from .._util._tasks import ki_protected
from .._values._budget import NO_BUDGET
from .._values._results import Answer
from ._conversations import Conversations
from ._directory import LOCK_WAIT_MS
from ._turns import Attach


@ki_protected
async def answer_once(
    agent: AgentLike[OutputT], answers: Sequence[Answer], checked: Mapping[str, Any], outer_call: Any, attach: Attach
) -> TaskResult[OutputT]:
    """Of the run's `checked` options, `deps` and `allowances` become those of the call. No submitted mail runs."""
    options = {**checked, "keep_closed": 0}
    key, own = options.pop("run_id"), {name: options.pop(name) for name in ("deps", "allowances") if name in options}
    chats = Conversations(agent, Options(**options), NO_BUDGET, limits=(1, LOCK_WAIT_MS), mail=(None, None, False))
    chats._shared.pool.outer_call = outer_call
    async with chats._directory.opened():
        return await chats._answers(key, answers, **own)(attach)
