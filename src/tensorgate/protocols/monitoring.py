"""The Prometheus page."""

import asyncio
import re
from functools import partial

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Endpoints, Request, Response, Route


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    wanted = settings.metrics
    if wanted.path is None:
        return Endpoints()

    def render() -> Response:
        from tensorgate.core.metrics import prometheus

        spellings: list[prometheus.Families] = []
        if wanted.own:
            spellings += [prometheus.own_families, lambda _: engine.process_metrics()]
        if wanted.ovms:
            from tensorgate.core.metrics import ovms

            spellings.append(partial(ovms.families, names=wanted.ovms))
        if wanted.tfserving:
            from tensorgate.core.metrics import tfserving

            spellings.append(tfserving.families)
        page = prometheus.render(engine.stats(), spellings)
        return Response(page, 200, ((b"content-type", prometheus.CONTENT_TYPE),))

    async def page(request: Request) -> Response:
        return await asyncio.to_thread(render)

    return Endpoints([Route("GET", re.escape(wanted.path), page)])
