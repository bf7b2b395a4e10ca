"""The id by which a client, the log and a trace all know one call."""

import os
from itertools import chain
from urllib.parse import quote

from tensorgate.core.servable import Call

HEADER = b"x-request-id"
MAX_ID_BYTES = 120
NEW_ID_BYTES = 16

_SAFE = bytes(range(0x21, 0x7F)).replace(b'"', b"")


def _random_ids() -> list[bytes]:
    return os.urandom(128 * NEW_ID_BYTES).hex(" ", NEW_ID_BYTES // 2).encode().split()


new_id = chain.from_iterable(iter(_random_ids, None)).__next__
"""Random hex digits. They are made in bulk, since most calls need one."""


def as_word(text: str | bytes, limit: int = MAX_ID_BYTES) -> bytes:
    """A client's text, percent-encoded and cut, so that it is one word in a header or a line of the log."""
    raw = text[:limit].encode(errors="replace") if isinstance(text, str) else text[:limit]
    return quote(raw, _SAFE)[:limit].encode()


def request_id(call: Call) -> bytes:
    """The header's, else the one in a KServe body, else ours. Asking settles it."""
    if not call.request_id:
        call.request_id = as_word(call.id) if call.id else new_id()
    return call.request_id
