"""The endpoint refused the form of a request: write it another way, ask again, and remember what worked.

`_wire/_quirks.py` lists the ways. Each is switched at most once in a call, and only if that changes the request, so
adapting ends. It costs no retry.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from .._util._callbacks import logger
from .._values._errors import describe
from .._values._model import Reply
from ._endpoint import Endpoint
from ._exchange import Post
from ._failure import REFUSALS, Failure
from ._refused_media import NEW, suspects
from ._wire import CODECS
from ._wire._json import encode
from ._wire._quirks import (
    ALTERNATING_ROLES,
    BEARER_TOKEN,
    NO_NEW_MEDIA,
    NO_OLD_MEDIA,
    QUIRKS,
    TOOLS_AS_RESPONSES,
    TOOLS_WITHOUT_REASONING,
    Quirk,
)
from ._wire._responses import from_chat_params
from ._wire._transcript import Ask, note_left_out

Switches = dict[Quirk, bool]


class Draft:
    """The request of one model call to one endpoint, in the form that is to be tried next."""

    def __init__(self, endpoint: Endpoint, ask: Ask, known: Switches) -> None:
        """`known` is what earlier calls have learned of this model there. This call adds to it if it succeeds."""
        self._endpoint, self._ask, self._known = endpoint, ask, known
        self._switched: Switches = {}

    def post(self, limit: int = 0) -> Post:
        """`limit` is the budget's output limit. Raises `Failure` if the transcript makes no request."""
        if (most := limit or self._endpoint.llm.max_output_tokens) != self._ask.max_output_tokens:
            self._ask = attrs.evolve(self._ask, max_output_tokens=most)
        return self._post(self._switched)

    def adapt(self, refused: Post, failure: Failure) -> bool:
        """Change the request as the refusal suggests. Returns false if there is nothing left to change."""
        for change in self._changes(refused, failure):
            post = self._post(self._switched | change)
            if (post.endpoint.url, post.body) != (refused.endpoint.url, refused.body):
                self._switched |= change
                for quirk, on in change.items():
                    logger.info("asking %s again, %s: %s", self._ask.model, "with" if on else "without", quirk.what)
                return True
        return False

    def move_key(self, refused: Post) -> bool:
        """Try the other header for the key of an `api_key` function. Returns false if there is none left to try."""
        if refused.endpoint.style != "anthropic" or BEARER_TOKEN in self._switched:
            return False
        self._switched[BEARER_TOKEN] = not refused.bearer
        return True

    def accepted(self, post: Post, reply: Reply) -> None:
        """Remember what worked: for the model in `known`, and for the conversation in the reply."""
        self._known.update((quirk, on) for quirk, on in self._switched.items() if quirk.lasting)
        note_left_out(reply.message, post.endpoint.shown, self._switched)
        if self._switched.get(NO_NEW_MEDIA) or self._switched.get(NO_OLD_MEDIA):
            logger.warning("%s refused an image or a document, and has answered without it", self._ask.model)

    def _changes(self, refused: Post, failure: Failure) -> Iterator[Switches]:
        if failure.status in REFUSALS:
            text = f"{failure.said} {failure.code}"
            for quirk in QUIRKS:
                if quirk not in self._switched:
                    if quirk.on.search(text):
                        yield {quirk: True}
                    if quirk.off.search(text):
                        yield {quirk: False}
        elif failure.status == 500 and ALTERNATING_ROLES.on.search(failure.said):  # llama.cpp, when a template raises
            yield {ALTERNATING_ROLES: True}
        # A gateway may pass on the advice to use the Responses API, and yet not have it, or not for these parameters.
        moved = refused.endpoint.style != self._endpoint.style
        unserved = failure.status in (400, 401, 403, 404, 405, 422, 501) and not failure.too_long
        if moved and unserved and TOOLS_AS_RESPONSES not in self._known and "reasoning_effort" not in self._ask.params:
            yield {TOOLS_AS_RESPONSES: False, TOOLS_WITHOUT_REASONING: True}
        for media in suspects(failure, self._ask.messages):
            if (quirk := NO_NEW_MEDIA if media == NEW else NO_OLD_MEDIA) not in self._switched:
                yield {quirk: True}

    def _post(self, switched: Switches) -> Post:
        endpoint, ask = self._endpoint, self._ask
        try:
            if self._known or switched:
                changes: dict[str, Any] = {"quirks": self._known | switched}
                if changes["quirks"].get(TOOLS_AS_RESPONSES) and ask.tools and endpoint.style == "openai":
                    endpoint = endpoint.as_responses()
                    changes |= {"provider": endpoint.shown, "params": from_chat_params(ask.params)}
                ask = attrs.evolve(ask, **changes)
            bearer = endpoint.style != "anthropic" or ask.has(BEARER_TOKEN)
            return Post(endpoint, encode(CODECS[endpoint.style].request(ask)), ask.stream, bearer)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Failure(f"the messages and tools make no valid request: {describe(error)}") from error
