"""As much of S3 as the server uses, on loopback. It costs no CPU to speak of, and it can go away."""

import asyncio
import hashlib
import re
from contextlib import closing, suppress
from urllib.parse import parse_qs, urlsplit

from soak.wire import HOST

BUCKET = "models"


class Store:
    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.listed_sizes: dict[str, int] = {}
        """For objects that are to seem larger than they are."""
        self.away = False
        """While set, connections are dropped unanswered."""

    async def start(self) -> asyncio.Server:
        listener = await asyncio.start_server(self._serve, HOST, 0)
        self.port = listener.sockets[0].getsockname()[1]
        return listener

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            request = (await reader.readuntil(b"\r\n\r\n")).decode()
            if not self.away:
                status, headers, body = self._reply(request)
                lines = [f"HTTP/1.1 {status}", "connection: close", f"content-length: {len(body)}", *headers]
                writer.write("\r\n".join([*lines, "", ""]).encode() + body)
                await writer.drain()

    def _reply(self, request: str) -> tuple[str, list[str], bytes]:
        url = urlsplit(request.split()[1])
        if "list-type" in (query := parse_qs(url.query)):
            keys = sorted(key for key in self.objects if key.startswith(query.get("prefix", [""])[0]))
            return (
                "200 OK",
                [],
                f"<ListBucketResult>{''.join(map(self._entry, keys))}</ListBucketResult>".encode(),
            )
        content = self.objects.get(url.path.removeprefix(f"/{BUCKET}/"))
        span = re.search(r"range: bytes=(\d+)-(\d+)", request, re.IGNORECASE)
        if content is None or span is None:
            return "404 Not Found", [], b""
        headers = [
            f"content-range: bytes {span[1]}-{span[2]}/{len(content)}",
            f"etag: {_etag(content)}",
            "last-modified: Thu, 01 Jan 2026 00:00:00 GMT",
        ]
        return "206 Partial Content", headers, content[int(span[1]) : int(span[2]) + 1]

    def _entry(self, key: str) -> str:
        content = self.objects[key]
        return (
            f"<Contents><Key>{key}</Key><Size>{self.listed_sizes.get(key, len(content))}</Size>"
            f"<ETag>{_etag(content)}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        )


def _etag(content: bytes) -> str:
    return f'"{hashlib.sha256(content).hexdigest()}"'
