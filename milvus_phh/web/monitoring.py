"""Prometheus metrics and the access log. Both hold only a request's method, route, status and duration."""

import logging
import sys
import time
from collections.abc import Collection
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from milvus_phh.web.middleware import get_route_path

access_logger = logging.getLogger("milvus_phh.access")

LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)
OTHER = "other"
"""It replaces an unknown path or method, which is the client's own text."""
POLLED_ROUTE = "/library"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.request_seconds = Histogram(
            "milvus_phh_request_duration_seconds",
            "The time to answer an HTTP request.",
            ("method", "route", "status"),
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )


class MonitoringMiddleware:
    """Records each request. `routes` are the known paths; a path below one of them counts as that."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started_at, status, path = time.perf_counter(), 500, get_route_path(scope)
        route = next((prefix for prefix in (path, path.rpartition("/")[0]) if prefix in self.routes), OTHER)
        method = scope["method"] if scope["method"] in HTTPMethod else OTHER

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self.app(scope, receive, send_and_record_status)
        finally:
            seconds = time.perf_counter() - started_at
            self.metrics.request_seconds.labels(method, route, status).observe(seconds)
            if (route, status) != (POLLED_ROUTE, 200):  # an open page asks for it every few seconds
                access_logger.info("%s %s %d %.1f ms", method, route, status, 1000 * seconds)


def enable_access_log() -> None:
    """Write it to standard output, each line with its time."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    access_logger.addHandler(handler)
    access_logger.setLevel(logging.INFO)
    access_logger.propagate = False
