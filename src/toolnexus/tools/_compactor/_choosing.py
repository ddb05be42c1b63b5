"""Chooses which steps of a transcript to keep."""

from ..._values._inbox import is_untrusted_mail
from ..._values._model import Message
from ._cutting import Step, shorten, size
from ._notes import is_note

_FOR_USER = 0.25
_FOR_OUTCOME = 0.2
_MIN_FOR_OUTCOME = 400


def steps_of(messages: list[Message]) -> list[Step]:
    steps: list[Step] = []
    for message in messages:
        if steps and message["role"] == "tool":
            steps[-1].append(message)
        else:
            steps.append([message])
    return steps


def never_cut(messages: list[Message], prompt: object) -> set[int]:
    """The places of the system messages, of the prompt that is being answered, and of the user's remarks on it.

    An answer to a part of those would pass for an answer to the whole. If a hook has changed the prompt, it is taken to
    be the last message that the user wrote.
    """
    users = [at for at, message in enumerate(messages) if message["role"] == "user" and not is_note(message)]
    written = [at for at in users if not is_untrusted_mail(messages[at].get("content"))]
    task = [at for at in users if messages[at].get("content") == prompt][-1:] or written[-1:]
    system = {at for at, message in enumerate(messages) if message["role"] == "system"}
    return system.union(task, (at for at in written if task and at > task[0]))


def choose(steps: list[Step], prompt: object, room: int, *, with_first: bool) -> dict[int, Step]:
    """Return the steps to keep, by their index."""
    older = [index for index, step in enumerate(steps) if not is_note(step[0])]
    users = [index for index in older if steps[index][0]["role"] == "user"]
    system = [index for index in older if steps[index][0]["role"] == "system"]
    task = [index for index in users if steps[index][0].get("content") == prompt][-1:]
    outcomes = _outcomes(steps, current=min(task + users[-1:], default=0))
    keep = {index: steps[index] for index in (*system, *task, *users[-1:], len(steps) - 1)}

    # The task stays, and the first request unless it is large, so their outcomes are cut to fit.
    share = max(int(room * _FOR_OUTCOME), _MIN_FOR_OUTCOME)
    for request in (*task, *users[: 1 if with_first else 0]):
        missing = [index for index in outcomes[request] if index not in keep]
        short = {index: shorten(steps[index], share // len(missing)) for index in missing}
        if request in keep or (sum(map(size, short.values())) <= share and size(steps[request]) <= 2 * share):
            keep |= {request: steps[request], **short}
    room -= sum(map(size, keep.values()))

    # What the user said comes before what was done: the task in hand may be followed by remarks on it.
    for candidates, reserved in ((users, room * (1 - _FOR_USER)), (older, 0)):
        for index in reversed(candidates):
            if candidates is users and index in keep:
                continue
            whole = {at: steps[at] for at in (index, *outcomes.get(index, ())) if keep.get(at) is not steps[at]}
            more = sum(size(step) - (size(keep[at]) if at in keep else 0) for at, step in whole.items())
            if room - more >= max(reserved, 0):
                keep |= whole
                room -= more
            elif index not in keep:
                break
    return keep


def _outcomes(steps: list[Step], current: int) -> dict[int, set[int]]:
    """For each user message, the steps that show what came of it. Without them a model would do it again.

    That is the next answer, with the message that it replies to. A request from before the `current` one that got no
    answer of its own, because its turn was stopped or steered, also needs the last step that was taken for it.
    """
    outcomes: dict[int, set[int]] = {}
    answered: set[int] = set()
    answer = last = None
    gap = False
    for index in reversed(range(len(steps))):
        head = steps[index][0]
        if is_note(head):
            gap = True
        elif head["role"] == "assistant":
            if gap:  # the steps after a note may belong to a request that is gone
                answered = answered if answer is None else {answer}
                answer, last, gap = None, None, False
            last = index if last is None else last
            calls = head.get("tool_calls") or ()
            if not calls or any(call["function"]["name"] == "final_result" for call in calls):
                answer = index
        elif head["role"] == "user":
            if answer is not None:
                answered = {index, answer}
            unanswered = {last} if answer is None and last is not None and index < current else set()
            outcomes[index] = (answered | unanswered) - {index}
            answer, last, gap = None, None, False
    return outcomes
