"""Reads requests whole, within a limit on the memory that the large ones hold together."""

from tensorgate.core.tensors import Buffer
from tensorgate.errors import Overloaded, TooLarge
from tensorgate.protocols.endpoints import LARGE_BYTES
from tensorgate.server.asgi import ClientLeft, Message, Receive, join_chunks


class Bodies:
    """Each body that this returns must be given to `release` once its request has been answered."""

    def __init__(self, max_request_bytes: int) -> None:
        self._max_held = max(2 * max_request_bytes, 2**31)
        self._held = 0

    async def read(self, event: Message, receive: Receive, limit: int) -> Buffer:
        """The body that begins with `event`. A large one comes in hundreds of chunks, so the loop is lean."""
        chunks: list[Buffer] = []
        size = counted = 0
        check_at = min(limit, LARGE_BYTES)
        try:
            while True:
                if chunk := event.get("body"):
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > check_at:
                        if size > limit:
                            raise too_large(size, limit)
                        self._hold(size - counted)
                        counted, check_at = size, min(limit, size + LARGE_BYTES)
                if not event.get("more_body"):
                    break
                event = await receive()
            if event["type"] == "http.disconnect":
                raise ClientLeft
            body = join_chunks(chunks, size)
        finally:
            self._held -= counted
        if size > LARGE_BYTES:
            self._hold(size)
        return body

    def exchange(self, body: Buffer, decompressed: Buffer) -> Buffer:
        """Count `decompressed` in place of `body`."""
        if len(decompressed) > LARGE_BYTES:
            self._hold(len(decompressed))
        self.release(body)
        return decompressed

    def release(self, body: Buffer) -> None:
        if len(body) > LARGE_BYTES:
            self._held -= len(body)

    def _hold(self, size: int) -> None:
        if self._held + size > self._max_held:
            raise Overloaded(
                f"large requests in progress hold the limit of {self._max_held} bytes; retry later"
            )
        self._held += size


def too_large(size: int, limit: int) -> TooLarge:
    return TooLarge(f"the body has {size} bytes or more; the limit is {limit}")
