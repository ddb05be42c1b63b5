"""`/metrics`, for Prometheus."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..prometheus import Metrics
from ._access import Access


class ServerMetrics:
    """The runtime's metrics and the process's, in a registry of this app's own. No label names a caller.

    It is the conversations' `on_metric`, and passes everything on to the host's own.
    """

    def __init__(self, on_metric: Callable[[dict[str, Any]], Any] | None) -> None:
        self._registry, self._on_metric = CollectorRegistry(), on_metric
        self.span = getattr(on_metric, "span", None)  # as `Tracing` has it
        self._metrics = Metrics(registry=self._registry)
        self._turns = Gauge("toolnexus_server_turns", "Turns that run or wait to.", registry=self._registry)
        ProcessCollector(registry=self._registry)

    def __call__(self, metric: dict[str, Any]) -> Any:
        self._metrics(metric)
        return self._on_metric(metric) if self._on_metric else None

    async def endpoint(self, request: Request) -> Response:
        access = Access.of(request)
        if not access.caller.operator:
            raise HTTPException(403, "the metrics are for operators: see Caller(operator=True)")
        self._turns.set(sum(map(len, access.service.turns.values())))
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
