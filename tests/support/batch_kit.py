"""OpenAI's and Anthropic's batch APIs as one mock, whose requests and replies are checked with the vendors' types."""

import contextlib
import email
import functools
import http.server
import json
import re
import threading
import time
from datetime import UTC, datetime

import httpx
import pydantic
from support.model_wires import whole

PAGE = 2  # batches in a page of the list, so that a search has to turn pages


@functools.cache
def vendor_types():
    import anthropic.types.messages as anthropic
    import openai.types

    return {
        "openai batch": openai.types.Batch,
        "openai create": openai.types.BatchCreateParams,
        "anthropic batch": anthropic.MessageBatch,
        "anthropic request": anthropic.batch_create_params.Request,
        "anthropic result": anthropic.MessageBatchIndividualResponse,
    }


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(vendor_types()[kind])


def echo(style, body):
    """Answers with the prompt in capitals."""
    content = (body.get("messages") or body["input"])[-1]["content"]
    return whole(style, (content if isinstance(content, str) else content[0]["text"]).upper())


class Batches:
    """`answer(style, body)` gives a reply's body, a status and a message, or "expired". Results come in reverse.

    A batch ends at its `polls`-th poll. One that is cancelled before has finished only its first request.
    """

    def __init__(self, answer=echo, *, polls=2, max_queued=None, max_bytes=None, checks=True):
        self.answer, self.polls, self.max_queued, self.max_bytes = answer, polls, max_queued, max_bytes
        self.checks = checks
        self.files, self.batches = {}, {}

    @property
    def accepted(self):
        return [batch for batch in self.batches.values() if batch["state"] != "failed"]

    @property
    def sizes(self):
        return [len(batch["requests"]) for batch in self.accepted]

    def client(self):
        return httpx.AsyncClient(transport=httpx.MockTransport(self))

    def __call__(self, request):
        path = request.url.path.removeprefix("/v1")
        is_anthropic = path.startswith("/messages/")
        if self.max_bytes and len(request.content) > self.max_bytes:
            return httpx.Response(413, json={"error": {"type": "request_too_large", "message": "Too large."}})
        match request.method, path.removeprefix("/messages").split("/")[1:]:
            case "POST", ["files"]:
                return httpx.Response(200, json={"id": self._upload(request)})
            case "GET", ["files", file, "content"]:
                return httpx.Response(200, content=self.files[file])
            case "POST", ["batches"]:
                batch = self._create(json.loads(request.content), is_anthropic)
            case "GET", ["batches"]:
                return httpx.Response(
                    200, json=self._page(request.url.params.get("after_id" if is_anthropic else "after"))
                )
            case "GET", ["batches", id] if id in self.batches:
                batch = self.batches[id]
                batch["polls"] += 1
                if batch["state"] == "cancelling" or (batch["state"] == "running" and batch["polls"] >= self.polls):
                    self._end(batch)
            case "POST", ["batches", id, "cancel"]:
                batch = self.batches[id]
                batch["state"] = "cancelling"
            case "GET", ["batches", id, "results"]:
                return httpx.Response(200, content=self.files[f"{id}-output"])
            case _:
                return httpx.Response(404, json={"error": {"message": "No such thing."}})
        return httpx.Response(200, json=self._shown(batch))

    def _checked(self, kind, value):
        if self.checks:
            _adapter(kind).validate_python(value)
        return value

    def _upload(self, request):
        form = email.message_from_bytes(
            f"content-type: {request.headers['content-type']}\r\n\r\n".encode() + request.content
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
        assert parts["purpose"].get_payload() == "batch" and parts["file"].get_filename().endswith(".jsonl")
        self.files[id := f"file-{len(self.files)}"] = parts["file"].get_payload(decode=True)
        return id

    def _create(self, body, is_anthropic):
        if is_anthropic:
            style, lines = "anthropic", [self._checked("anthropic request", line) for line in body["requests"]]
        else:
            self._checked("openai create", body)
            style = {"/v1/chat/completions": "openai", "/v1/responses": "openai-responses"}[body["endpoint"]]
            lines = list(map(json.loads, self.files[body["input_file_id"]].splitlines()))
            assert all((line["method"], line["url"]) == ("POST", body["endpoint"]) for line in lines)
        requests = {line["custom_id"]: line.get("params") or line["body"] for line in lines}
        assert len(requests) == len(lines) and all(re.fullmatch(r"[\w-]{1,64}", id) for id in requests)
        assert not any(request.get("stream") for request in requests.values())
        queued = sum(len(batch["requests"]) for batch in self.batches.values() if batch["state"] == "running")
        state = "failed" if self.max_queued is not None and queued + len(requests) > self.max_queued else "running"
        batch = {"id": f"batch_{len(self.batches)}", "style": style, "requests": requests, "state": state, "polls": 0}
        self.batches[batch["id"]] = batch | {"asked": {} if is_anthropic else body, "at": time.time()}
        return self.batches[batch["id"]]

    def _page(self, after):
        ids = list(reversed(self.batches))
        rest = ids[ids.index(after) + 1 :] if after else ids
        return {"data": [self._shown(self.batches[id]) for id in rest[:PAGE]], "has_more": len(rest) > PAGE}

    def _end(self, batch):
        style, is_cancelled = batch["style"], batch["state"] == "cancelling"
        outcomes = {
            id: "canceled" if is_cancelled and at else self.answer(style, body)
            for at, (id, body) in enumerate(batch["requests"].items())
        }
        batch["state"] = "cancelled" if is_cancelled else "expired" if "expired" in outcomes.values() else "completed"
        files = {"output": [], "errors": []}
        for id, outcome in reversed(outcomes.items()):
            line = self._anthropics_line(id, outcome) if style == "anthropic" else _openais_line(id, outcome)
            files["output" if style == "anthropic" or isinstance(outcome, dict) else "errors"].append(json.dumps(line))
        self.files |= {f"{batch['id']}-{name}": "\n".join(lines).encode() for name, lines in files.items() if lines}

    def _anthropics_line(self, id, outcome):
        match outcome:
            case str():
                result = {"type": outcome}
            case status, message:
                error = {"type": "invalid_request_error" if status == 400 else "api_error", "message": message}
                result = {"type": "errored", "error": {"type": "error", "error": error}}
            case _:
                result = {"type": "succeeded", "message": {"id": "msg_1", "role": "assistant", "model": "m"} | outcome}
        return self._checked("anthropic result", {"custom_id": id, "result": result})

    def _shown(self, batch):
        id, state, size = batch["id"], batch["state"], len(batch["requests"])
        left = size * (state in ("running", "cancelling"))
        if batch["style"] == "anthropic":
            at = datetime.fromtimestamp(batch["at"], UTC).isoformat()
            word = {"running": "in_progress", "cancelling": "canceling"}.get(state, "ended")
            counts = {"processing": left, "succeeded": size - left, "errored": 0, "canceled": 0, "expired": 0}
            shown = {"type": "message_batch", "processing_status": word, "created_at": at, "expires_at": at}
            return self._checked("anthropic batch", {"id": id, "request_counts": counts, **shown})
        shown = {"id": id, "object": "batch", "created_at": int(batch["at"]), **batch["asked"]}
        shown["status"] = "in_progress" if state == "running" else state
        shown["request_counts"] = {"total": size, "completed": size - left, "failed": 0}
        for field, file in ("output_file_id", f"{id}-output"), ("error_file_id", f"{id}-errors"):
            shown[field] = file if file in self.files else None
        if state == "failed":
            shown["errors"] = {"data": [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}]}
        return self._checked("openai batch", shown)


def _openais_line(id, outcome):
    match outcome:
        case str():
            code = "batch_expired" if outcome == "expired" else "batch_cancelled"
            return {"custom_id": id, "response": None, "error": {"code": code, "message": "It did not run."}}
        case status, message:
            response = {"status_code": status, "body": {"error": {"message": message}}}
        case _:
            response = {"status_code": 200, "body": outcome}
    return {"custom_id": id, "response": response, "error": None}


@contextlib.contextmanager
def on_loopback(provider):
    """Serve the mock over HTTP in a thread, and give its base URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = f"http://127.0.0.1{self.path}"
            response = provider(httpx.Request(self.command, url, headers=self.headers.items(), content=content))
            with contextlib.suppress(ConnectionError):  # the client was killed
                self.send_response(response.status_code)
                self.send_header("content-length", str(len(response.content)))
                self.end_headers()
                self.wfile.write(response.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()
