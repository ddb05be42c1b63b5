"""Chat messages for a template that wants the user and the assistant strictly in turn, as Mistral's and Gemma's do.

A failed turn, a compaction or mail leaves two user messages in a row. Tool calls and their results take no turn.
"""

from ._json import Json


def alternating(messages: list[Json]) -> list[Json]:
    """One system message at most, then the user's first. Neighbours are joined, or given a message in between."""
    done: list[Json] = []
    for message in messages:
        role, before = message["role"], done[-1] if done else {"role": "system"}
        if role == "system" and before["role"] != "system":
            role, message = "user", message | {"role": "user"}
        if done and role == before["role"] and role in ("system", "user"):
            done[-1] = before | {"content": _joined(before["content"], message["content"])}
            continue
        if role == "assistant" and before["role"] in ("system", "assistant"):
            done.append({"role": "user", "content": "Continue."})
        done.append(message)
    return done


def _joined(first: str | list[Json], second: str | list[Json]) -> str | list[Json]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_parts(first), *_parts(second)]


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
