"""Gets the files of a chat's pictures: from data URLs, and from the hosts and the folder that are allowed.

They are decoded in the model's process, never here.
"""

import asyncio
import ipaddress
import os
import re
import socket
import ssl
import stat
from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tensorgate.config.server import Media
from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import from_base64
from tensorgate.errors import InvalidArgument, brief
from tensorgate.protocols.endpoints import sized
from tensorgate.protocols.openai.calls import BadField

MAX_PICTURES = 64
MAX_PICTURE_BYTES = 20 * 2**20
MAX_TOTAL_BYTES = 48 * 2**20
MAX_ADDRESS = 8192
MAX_REDIRECTS = 3
DOWNLOAD_S = 20.0
"""For all of a request's pictures together."""
DOWNLOADS = 4
"""That one request has open at once."""

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)


async def load(urls: Sequence[str], media: Media, field: str, earlier: Sequence[bytes] = ()) -> list[bytes]:
    """The `earlier` pictures of the conversation, and then the files at `urls`."""
    if (count := len(earlier) + len(urls)) > MAX_PICTURES:
        raise BadField(f"the request has {count} pictures; the limit is {MAX_PICTURES}", field)
    if not urls:
        return list(earlier)
    loader = _Loader(media, sum(map(len, earlier)))

    async def one(number: int, url: str) -> bytes:
        try:
            return await loader.read(url)
        except InvalidArgument as error:
            raise BadField(f"picture {number} {error}", field) from None

    tasks = [asyncio.create_task(one(*each)) for each in enumerate(urls, len(earlier) + 1)]
    try:
        return [*earlier, *await asyncio.gather(*tasks)]
    finally:
        for task in tasks:
            task.cancel()


class _Loader:
    """Reads the pictures of one request, within its limits. A refusal's text follows "picture N"."""

    def __init__(self, media: Media, total: int) -> None:
        self._media = media
        self._total = total
        self._turns = asyncio.Semaphore(DOWNLOADS)
        self._deadline = asyncio.get_running_loop().time() + DOWNLOAD_S

    async def read(self, url: str) -> bytes:
        if head := _DATA_URL.match(url):
            data = await sized(len(url), _decoded, url, head.end())
            self._count(len(data), len(data))
            return data
        scheme = found[1].lower() if (found := _SCHEME.match(url)) else ""
        if scheme not in ("http", "https", "file", "") or not 0 < len(url) <= MAX_ADDRESS:
            raise InvalidArgument("is neither an address nor a data URL, as in data:image/png;base64,...")
        try:
            async with asyncio.timeout_at(self._deadline), self._turns:
                if scheme.startswith("http"):
                    return await self._download(url)
                path = unquote(re.sub("^file:(//(localhost)?)?", "", url, flags=re.I)) if scheme else url
                data = await asyncio.to_thread(_read_file, path, self._media.folder)
                self._count(len(data), len(data))
                return data
        except TimeoutError:
            raise InvalidArgument(f"did not arrive in {DOWNLOAD_S:g} s; send it as a data URL") from None

    def _count(self, added: int, size: int) -> None:
        self._total += added
        _check_size(size)
        if self._total > MAX_TOTAL_BYTES:
            raise InvalidArgument(f"takes the request's pictures over the limit of {MAX_TOTAL_BYTES} bytes")

    async def _download(self, address: str) -> bytes:
        """Each step of a redirect is checked as the first address is."""
        if not self._media.domains:
            raise InvalidArgument(
                "is a web address, and the server has no --allowed-media-domains; send it as a data URL"
            )
        http, context = await asyncio.to_thread(_http)
        try:
            url = http.URL(address)
            for _ in range(MAX_REDIRECTS + 1):
                host = url.raw_host.decode("ascii")
                if url.scheme not in ("http", "https") or not (
                    (named := host in self._media.domains) or "all" in self._media.domains
                ):
                    raise InvalidArgument(f"is at {brief(host)}, which is not in --allowed-media-domains")
                # The address that was checked is the one that is used, whatever the name means later.
                target = url if named else url.copy_with(host=await _public_address(host))
                headers = {"host": url.netloc, "accept": "image/*", "accept-encoding": "identity"}
                async with (
                    http.AsyncClient(verify=context, trust_env=named, timeout=None) as client,
                    client.stream("GET", target, headers=headers, extensions={"sni_hostname": host}) as reply,
                ):
                    if not reply.has_redirect_location:
                        return await self._body(reply)
                    url = url.join(reply.headers["location"])
        except (http.HTTPError, http.InvalidURL, OSError, ValueError, OverflowError, ExceptionGroup) as error:
            raise InvalidArgument(f"cannot be downloaded: {brief(str(error) or repr(error))}") from None
        raise InvalidArgument(f"is redirected more than {MAX_REDIRECTS} times")

    async def _body(self, reply: Any) -> bytes:
        if reply.status_code != 200:
            raise InvalidArgument(f"cannot be downloaded: its server answered {reply.status_code}")
        _check_size(int(reply.headers.get("content-length", 0)))
        data = bytearray()
        async with aclosing(reply.aiter_raw()) as pieces:
            async for piece in pieces:
                headroom.take(2 * len(piece))
                data += piece
                self._count(len(piece), len(data))
        return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_PICTURE_BYTES:
        raise InvalidArgument(f"is over the limit of {MAX_PICTURE_BYTES} bytes; send a smaller one")


def _decoded(url: str, start: int) -> bytes:
    headroom.take(3 * len(url))
    try:
        return from_base64(url[start:].encode())
    except ValueError:
        raise InvalidArgument("has a data URL that is not valid base64") from None


@cache
def _http() -> tuple[Any, ssl.SSLContext]:
    """The import and the certificates take long enough to stall the event loop."""
    import httpx2

    context = httpx2.create_ssl_context()
    httpx2.AsyncClient(verify=context, trust_env=False)  # which imports its transport
    return httpx2, context


async def _public_address(host: str) -> str:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [ipaddress.ip_address(each[4][0]) for each in found]
    if not all((getattr(each, "ipv4_mapped", None) or each).is_global for each in addresses):
        raise InvalidArgument(f"is at {brief(host)}, a private host that --allowed-media-domains must name")
    return str(min(addresses, key=lambda each: each.version))


def _read_file(given: str, folder: Path | None) -> bytes:
    """Links are followed first and never while opening, so one that changes meanwhile cannot lead outside."""
    if folder is None:
        raise InvalidArgument(
            "is a path, and the server has no --allowed-local-media-path; send it as a data URL"
        )
    try:
        root, path = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / given))
        if not path.is_relative_to(root):
            raise InvalidArgument("is outside --allowed-local-media-path")
        with ExitStack() as opened:
            opened.callback(os.close, place := os.open(root, os.O_RDONLY))
            for name in path.relative_to(root).parts:
                place = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=place)
                opened.callback(os.close, place)
            if not stat.S_ISREG((status := os.fstat(place)).st_mode):
                raise InvalidArgument("is not a file")
            _check_size(status.st_size)
            with headroom.claim(status.st_size), open(place, "rb", closefd=False) as file:
                return file.read(status.st_size)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot be read: {getattr(error, 'strerror', error)}") from None
