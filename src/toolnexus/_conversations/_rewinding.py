"""Takes a conversation back to a checkpoint, or starts a new one from there."""

from collections.abc import Awaitable, Callable, Iterable

import msgspec

from .._actor import _messages as m
from .._journal._changes import late_result, say_results
from .._journal._dialogue import Checkpoint, first_said, transcript_at
from .._journal._records import NestedWork, Timed
from .._journal._records._edits import Forked, Rewound
from .._journal._state import AgentState, Call, Outcome, Receipt
from .._journal._state_parts import Letter
from .._runtime._approved import approved_calls
from .._runtime._lifetime import wait_until_quiet
from .._runtime._supervisor import extend
from .._runtime._tree import Cell
from .._turn._hooks import as_parts
from .._util._tasks import uninterrupted
from .._values._budget import NO_BUDGET
from .._values._errors import ConfigError, ConversationBusy
from .._values._model import Message
from .._values._results import ToolResult
from ._conversation import Conversation
from ._directory import Directory
from ._log import Log, taken_up, without_ids
from ._reading import log_of, read_log
from ._repeats import given_id
from ._storage import new_root
from ._turns import make_way

ForgetMail = Callable[[str, Iterable[str]], Awaitable[None]]  # of a key, and the stored ids of its messages

NOT_IN_FORK = ToolResult("no result: this conversation is a copy, and the call belongs to the original", True)


async def end_unfinished_turn(cell: Cell) -> None:
    """Do to a parked or cut turn what a new message would, except that no tool may run."""
    if any(approved_calls(cell)) or any(approved_calls(cell, cell.agent.detached)):
        raise ConversationBusy(f"{cell.tree.run_id!r} has an approved call that has yet to run: call resume first")
    if cell.agent.is_active:
        make_way(cell, "defer")
        await wait_until_quiet(cell.tree)


async def rewind(conversation: Conversation, before: str, forget_mail: ForgetMail) -> None:
    cell = conversation.agent()
    agent, log = await log_of(conversation)
    at = _index_of(log, conversation.key, before)
    assert cell and agent
    await uninterrupted(_go_back, cell, _said(agent), log.checkpoints, at, forget_mail)


async def _go_back(
    cell: Cell, said: list[Message], checkpoints: list[Checkpoint], at: int, forget_mail: ForgetMail
) -> None:
    agent, checkpoint, forgotten = cell.agent, checkpoints[at], _ids(checkpoints[at:])
    # The checkpoint's own calls may be those of a replay, which do not see the turn end.
    live = {call.number: call for call in (*agent.detached, *taken_up(agent))}
    earlier = [live.get(call.number, call) for call in checkpoint.deferred]
    await end_unfinished_turn(cell)
    # The mail goes first. After a crash in between, the journal still knows these ids, and so none runs twice.
    await forget_mail(cell.tree.run_id, forgotten)

    dropped = [call for call in agent.detached if call not in earlier]
    for child in [child for call in dropped for child in call.children if not child.closed]:
        cell.tree.cells[child.id].send(m.Close())
    await wait_until_quiet(cell.tree)
    transcript, soul = transcript_at(checkpoints[: at + 1], said)
    record = Rewound(
        before=checkpoint.message_id or "",
        place=checkpoint.place,
        transcript=as_parts(agent.transcript.messages, agent.transcript.messages, transcript),
        forgotten=forgotten,
        soul=soul,
        outcome=checkpoint.outcome,
        inbox=[*checkpoint.inbox, *_results_of(call for call in earlier if call not in agent.detached)],
        dropped=[call.number for call in dropped],
        speaker=checkpoint.speaker,
    )
    cell.record(record)


async def check_can_rewind(directory: Directory, key: str, before: str, *, may_be_missing: bool) -> None:
    _, log = await read_log(directory, key)
    if not (may_be_missing and log.index_of(before) is None):
        _index_of(log, key, before)


async def fork(directory: Directory, key: str, new_key: str, before: str | None) -> None:
    directory.check_open(new_key)
    original, log = await read_log(directory, key)
    if original is None or original.kind != "spawned":
        raise ConfigError(f"there is no conversation {key!r} to fork")
    record = _copy_of(original, log, None if before is None else _index_of(log, key, before))
    spend = _spend_of(original)
    async with directory.holding(new_key) as conversation:
        if conversation.agent():
            raise ConfigError(f"there is a conversation {new_key!r} already: fork to a new key, or delete it first")
        cell = conversation.agent_or_new()
        if original.budgets.given is not NO_BUDGET:
            extend(cell, original.budgets.given, replace=True)
        if original.budgets.extra is not NO_BUDGET:
            extend(cell, original.budgets.extra)
        cell.record(spend)
        if original.spend.wall_ms:
            cell.record(Timed(original.spend.wall_ms))
        cell.record(record)


def _copy_of(agent: AgentState, log: Log, at: int | None) -> Forked:
    said, receipts = _said(agent), agent.run.receipts or {}
    if at is None:
        missing = _missing_results(agent)
        last = log.checkpoint_of(agent, agent.transcript.messages, len(agent.transcript.messages), len(said))
        last.deferred = [*last.deferred, *taken_up(agent)]
        end = msgspec.structs.replace(last, place=len(said) + len(missing), parts=None)
        checkpoints, said = [*log.checkpoints, last, end], said + missing
    else:
        checkpoints = without_ids(log.checkpoints[: at + 1], _ids(log.checkpoints[at:]))
        said = said[: checkpoints[-1].place]
    unfinished = msgspec.structs.replace(agent.receipt(agent.origin.digest), outcome=Outcome("interrupted"))
    return Forked(
        said=said,
        lines=[line for line in log.lines if line.place < len(said)],
        checkpoints=[_without_calls(each) for each in checkpoints],
        receipts={id: _ended(receipts.get(id) or unfinished) for id in _ids(checkpoints)},
        turns=agent.spend.turns,
        own_tokens=agent.spend.own_tokens,
        prompt=agent.transcript.first_prompt if said else None,
    )


def _ended(receipt: Receipt) -> Receipt:
    """Nothing that waited goes on in a fork."""
    if receipt.outcome.status != "pending":
        return receipt
    return msgspec.structs.replace(receipt, outcome=msgspec.structs.replace(receipt.outcome, status="interrupted"))


def _spend_of(agent: AgentState) -> NestedWork:
    """A fork counts what its original has spent, or it would be a way round the caps."""
    billed = msgspec.structs.replace(agent.spend.usage(), cost=agent.spend.priced_usd)
    return NestedWork(
        billed, agent.spend.estimated_tokens, agent.spend.estimated_usd, agent.spend.unpriced, agent.spend.tool_calls
    )


def _missing_results(agent: AgentState) -> list[Message]:
    """What makes the transcript of an unfinished turn valid to send."""
    scratch, turn = new_root(), agent.turn
    if turn and not (turn.late or agent.plan):
        say_results(scratch, turn, turn.calls, otherwise=NOT_IN_FORK)
    return scratch.transcript.messages


def _without_calls(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.deferred:
        return checkpoint
    inbox = [*checkpoint.inbox, *_results_of(checkpoint.deferred)]
    return msgspec.structs.replace(checkpoint, inbox=inbox, deferred=())


def _results_of(deferred: Iterable[Call]) -> list[Letter]:
    """The transcript says that these calls wait, and that their results will come as mail. This is that mail."""
    return [(late_result(call, call.result or NOT_IN_FORK), False) for call in deferred]


def _said(agent: AgentState) -> list[Message]:
    history = agent.transcript.history or []
    return history[first_said(history) :]


def _ids(checkpoints: Iterable[Checkpoint]) -> list[str]:
    return [each.message_id for each in checkpoints if each.message_id is not None]


def _index_of(log: Log, key: str, message_id: str) -> int:
    if (at := log.index_of(message_id)) is None:
        raise ConfigError(f"the conversation {key!r} has no message with the id {given_id(message_id)!r}")
    if log.checkpoints[at].is_in_turn:
        raise ConfigError(
            f"the message {given_id(message_id)!r} came while the workflow of {key!r} was under way: "
            "go back to before the message that started it"
        )
    return at
