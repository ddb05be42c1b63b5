"""What a handle belongs to. Each difference between the lifecycles of two handles is a field here."""

from msgspec import Struct

from .._journal._state import AgentState, RunKind


class Owner(Struct, frozen=True):
    # The host spawns under it, wakes it and closes it.
    is_host: bool = False
    # It has one wake, and closes when that wake has ended and its children have closed.
    is_call: bool = False
    # It is a step of its parent's turn. It runs only inside that turn, parks with it, and closes before it ends.
    is_turn: bool = False
    # If its caller is cancelled, its work is kept to be continued later.
    keeps_work: bool = False


HOST = Owner(is_host=True)
CALL = Owner(is_call=True)
KEPT_CALL = Owner(is_call=True, keeps_work=True)
CALLS = Owner()  # one caller after another wakes it
STEP = Owner(is_call=True, is_turn=True)
KEPT_STEP = Owner(is_call=True, is_turn=True, keeps_work=True)  # if the parent's turn ends, that closes it
DETACHED_STEP = Owner(is_turn=True)  # its parent may wake it again
KEPT_DETACHED_STEP = Owner(is_turn=True, keeps_work=True)


def owner_of(agent: AgentState, run: RunKind, is_stored: bool) -> Owner:
    keeps_work, one_call = is_stored or run == "conversation", run == "call"  # whether the run outlasts its callers
    match agent.kind:
        case "delegated" if agent.call and agent.call.keeps_child:
            return KEPT_DETACHED_STEP if keeps_work else DETACHED_STEP
        case "delegated":
            return KEPT_STEP if keeps_work else STEP
        case "called":
            return (
                KEPT_CALL
                if keeps_work and (one_call or (agent.parent and agent.parent.spawn.key is not None))
                else CALL
            )
        case "map":
            return CALL if agent.spawn.key is None else CALLS
    return HOST
