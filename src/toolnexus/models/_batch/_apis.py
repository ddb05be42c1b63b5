"""OpenAI's and Anthropic's batch APIs, behind one interface. Every method raises `Failure`."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

import httpx

from .._endpoint import PATHS
from .._exchange import Exchange, Post, fresh_key
from .._failure import Failure, refused, reported
from .._wire._json import Json, count, decode, encode, obj, objects, string

Result = Json | Failure  # the body of one request's reply, or why there is none

QUEUE_IS_FULL = "token_limit_exceeded"  # OpenAI's code for an account's limit on queued tokens
_CLOCK_SKEW = 6 * 3600  # how far our clock may be from the provider's, in seconds


class Status(NamedTuple):
    word: str  # the provider's own
    has_ended: bool
    is_cancelling: bool
    finished: int  # requests
    results: list[str]  # the paths to read them from
    otherwise: Failure  # for a request that has no result


def expired() -> Failure:
    return Failure("the batch expired before this request had its turn", retry=True)


def cancelled() -> Failure:
    return Failure("the batch was cancelled before this request had its turn")


def _missing() -> Failure:
    return Failure("the batch ended with no result for this request")


class BatchApi(ABC):
    """`post` is any request to the model: it tells the address and the key."""

    keeps_names: ClassVar[bool]  # whether `find` is sure of what it finds
    _path: ClassVar[str]
    _cursor: ClassVar[str]

    def __init__(self, exchange: Exchange, post: Post) -> None:
        self._exchange, self._post = exchange, post

    @abstractmethod
    async def prepare(self, name: str, bodies: Mapping[str, bytes]) -> bytes:
        """What `create` takes for these requests, by id. Nothing is billed yet."""

    async def create(self, prepared: bytes) -> str:
        """Start the batch, and return its id."""
        batch = obj(decode(await self._fetch("POST", self._path, content=prepared)))
        if not (batch_id := string(batch.get("id"))):
            raise reported(batch, "the new batch has no id")
        return batch_id

    async def status(self, batch_id: str) -> Status:
        return self._status(obj(decode(await self._fetch("GET", self._path_of(batch_id)))))

    async def cancel(self, batch_id: str) -> None:
        await self._fetch("POST", f"{self._path_of(batch_id)}/cancel")

    async def results(self, status: Status) -> dict[str, Result]:
        """By the ids of their requests."""
        results = {}
        for path in status.results:
            for line in io.BytesIO(await self._fetch("GET", path)):
                with suppress(Failure):  # a damaged line costs only its own request
                    entry = obj(decode(line))
                    results[string(entry.get("custom_id"))] = self._result(entry)
        return results

    async def find(self, name: str, size: int, sent_at: float) -> list[str]:
        """The ids of the batches that may be this one, whose creation was cut. The likeliest is first."""
        found: list[Json] = []
        query: dict[str, Any] = {"limit": 100}
        while True:
            page = obj(decode(await self._fetch("GET", self._path, query)))
            batches = objects(page.get("data"))  # the newest first
            recent = [batch for batch in batches if self._created_at(batch) >= sent_at - _CLOCK_SKEW]
            found += [batch for batch in recent if self._may_be(batch, name, size)]
            if not (page.get("has_more") and batches and len(recent) == len(batches)):
                found.sort(key=lambda batch: abs(self._created_at(batch) - sent_at))
                return [string(batch.get("id")) for batch in found]
            query[self._cursor] = string(batches[-1].get("id"))

    def _path_of(self, batch_id: str) -> str:
        return f"{self._path}/{quote(batch_id, safe='')}"

    async def _fetch(self, method: str, path: str, query: Mapping[str, Any] = {}, **body: Any) -> bytes:
        key = await fresh_key(self._post)
        endpoint = self._post.with_key(key).endpoint
        url = httpx.URL(endpoint.url)
        url = url.copy_with(path=url.path.removesuffix(PATHS[endpoint.style]) + path).copy_merge_params(query)
        headers = {name: text for name, text in endpoint.headers.items() if name != "content-type" or "content" in body}
        response = await self._exchange.fetch(httpx.Request(method, url, headers=headers, **body), self._post)
        if not response.is_success:
            failure = refused(response.status_code, response.headers, response.text)
            failure.key = key
            raise failure
        return response.content

    @abstractmethod
    def _status(self, batch: Json) -> Status: ...

    @abstractmethod
    def _result(self, entry: Json) -> Result: ...

    @abstractmethod
    def _created_at(self, batch: Json) -> float: ...

    @abstractmethod
    def _may_be(self, batch: Json, name: str, size: int) -> bool: ...


class OpenAIBatches(BatchApi):
    keeps_names, _path, _cursor = True, "/batches", "after"

    async def prepare(self, name: str, bodies: Mapping[str, bytes]) -> bytes:
        url = f"/v1{PATHS[self._post.endpoint.style]}"
        lines = b"\n".join(_wrapped(bodies, f'"method":"POST","url":"{url}","body"'))
        files = {"file": (f"{name}.jsonl", lines, "application/jsonl")}
        file = obj(decode(await self._fetch("POST", "/files", data={"purpose": "batch"}, files=files)))
        batch = {"input_file_id": string(file.get("id")), "endpoint": url, "completion_window": "24h"}
        return encode(batch | {"metadata": {"toolnexus": name}})

    def _status(self, batch: Json) -> Status:
        word, counts = string(batch.get("status")), obj(batch.get("request_counts"))
        otherwise = expired() if word == "expired" else cancelled() if word == "cancelled" else _missing()
        if word == "failed":
            otherwise = reported(objects(obj(batch.get("errors")).get("data")), "the batch was refused")
        files = filter(None, (string(batch.get(name)) for name in ("error_file_id", "output_file_id")))
        return Status(
            word,
            has_ended=word in ("completed", "failed", "expired", "cancelled"),
            is_cancelling=word == "cancelling",
            finished=count(counts.get("completed")) + count(counts.get("failed")),
            results=[f"/files/{quote(file, safe='')}/content" for file in files],
            otherwise=otherwise,
        )

    def _result(self, entry: Json) -> Result:
        response = obj(entry.get("response"))
        if status := count(response.get("status_code")):
            return obj(response.get("body")) if status == 200 else refused(status, {}, response.get("body"))
        code = obj(entry.get("error")).get("code")
        return expired() if code == "batch_expired" else cancelled() if code == "batch_cancelled" else reported(entry)

    def _created_at(self, batch: Json) -> float:
        return count(batch.get("created_at"))

    def _may_be(self, batch: Json, name: str, size: int) -> bool:
        return obj(batch.get("metadata")).get("toolnexus") == name


class AnthropicBatches(BatchApi):
    keeps_names, _path, _cursor = False, "/v1/messages/batches", "after_id"
    # A result has no HTTP status. Those of the errors that pass by themselves are known to `reported`.
    _STATUS_OF: ClassVar = {"invalid_request_error": 400, "not_found_error": 404, "request_too_large": 413}

    async def prepare(self, name: str, bodies: Mapping[str, bytes]) -> bytes:
        return b'{"requests":[%b]}' % b",".join(_wrapped(bodies, '"params"'))

    def _status(self, batch: Json) -> Status:
        word, counts = string(batch.get("processing_status")), obj(batch.get("request_counts"))
        return Status(
            word,
            has_ended=word == "ended",
            is_cancelling=word == "canceling",
            finished=sum(map(count, counts.values())) - count(counts.get("processing")),
            results=[f"{self._path_of(string(batch.get('id')))}/results"],  # `results_url` could name any host
            otherwise=_missing(),
        )

    def _result(self, entry: Json) -> Result:
        result = obj(entry.get("result"))
        match result.get("type"):
            case "succeeded":
                return obj(result.get("message"))
            case "expired":
                return expired()
            case "canceled":
                return cancelled()
        failure = reported(result.get("error"))
        failure.status = failure.status or self._STATUS_OF.get(failure.code)
        return failure

    def _created_at(self, batch: Json) -> float:
        try:
            return datetime.fromisoformat(string(batch.get("created_at"))).timestamp()
        except ValueError as error:
            raise Failure(f"the list of batches is malformed: {error}") from None

    def _may_be(self, batch: Json, name: str, size: int) -> bool:
        return sum(map(count, obj(batch.get("request_counts")).values())) == size


def _wrapped(bodies: Mapping[str, bytes], fields: str) -> Iterator[bytes]:
    """Each request as a JSON object. `fields` are those after its id, and end with the name for its body."""
    for request_id, body in bodies.items():
        yield b'{"custom_id":"%b",%b:%b}' % (request_id.encode(), fields.encode(), body)


def batch_api(exchange: Exchange, post: Post) -> BatchApi:
    return (AnthropicBatches if post.endpoint.style == "anthropic" else OpenAIBatches)(exchange, post)
