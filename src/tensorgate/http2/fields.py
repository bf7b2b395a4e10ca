"""Field blocks: their compression (section 4.3), and what makes a message well formed (section 8)."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import cast

import hpack

Field = tuple[bytes, bytes]

MAX_FIELDS = 100
ID_FIELD = b"\x00\x0cx-request-id%c%b"
"""A literal, for a length under 127 and a value. It differs in every reply, so `encode` would be too slow."""

_MAX_REMEMBERED = 64
_MAX_REMEMBERED_BYTES = 2048
_INDEXES = re.compile(rb"[\x81-\xfe]{1,16}(?![\x20-\x3f])")
"""Fields of one byte each. A change of the table's size may not follow them, and `hpack` must see that."""
_NAME = re.compile(rb":?[!-9;-@\[-~]+")
_VALUE = re.compile(rb"(?![ \t])[^\0\r\n]*(?<![ \t])")
_METHOD = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_PATH = re.compile(rb"/[^\0- \x7f]*")
_OF_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}

logging.getLogger("hpack").setLevel(logging.INFO)  # below this it logs every field, keys included


@dataclass(frozen=True, slots=True)
class Head:
    """A decoded field block: a request if it has a method, a response if it has a status, or trailers.

    If it is none of these, it is malformed. Messages that sent the same bytes share one.
    """

    fields: Mapping[bytes, bytes]
    """The regular fields. Repeated ones are joined, and `:authority` is here as `host`."""
    method: str = ""
    path: bytes = b""
    status: int = 0
    is_trailers: bool = False
    length: int | None = None
    size: int = 0
    too_large: bool = False
    """Then it counts as a request, of which only the content type is kept."""


_MALFORMED = Head({})


class Decoder:
    """Decodes the field blocks of one connection, each of which it must be given, in order.

    A client mostly sends the same block again and again. Its meaning holds until the dynamic table changes.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._hpack = hpack.Decoder(4 * max_bytes)
        self._known: dict[bytes, Head] = {}

    def decode(self, block: bytes) -> Head:
        """Raises `hpack.HPACKError`, after which the connection cannot go on."""
        if head := self._known.get(block):
            return head
        table = self._hpack.header_table
        entries = table.dynamic_entries
        newest, shape = entries[0] if entries else None, (len(entries), table.maxsize)
        # A timeout or a trace makes a block new, but it still begins with indexes, which are quick to find.
        indexes = found[0] if (found := _INDEXES.match(block)) else b""
        listed = [table.get_by_index(index & 0x7F) for index in indexes]
        listed += cast(list[Field], self._hpack.decode(block[len(indexes) :], raw=True))
        size = sum(map(len, chain.from_iterable(listed)))
        # Only by naming one entry again and again could a block expand to more than this.
        if (
            size > min(self._max_bytes, 2 * len(block) + 2 * table.DEFAULT_SIZE)
            or len(listed) > MAX_FIELDS + 4
        ):
            head = Head({b"content-type": dict(listed).get(b"content-type", b"")}, "POST", too_large=True)
        else:
            head = _interpret(listed, size)
        changed = shape != (len(entries), table.maxsize) or (entries and entries[0] is not newest)
        if changed or len(self._known) == _MAX_REMEMBERED:
            self._known.clear()
        if not changed and len(block) <= _MAX_REMEMBERED_BYTES:
            self._known[block] = head
        return head


@lru_cache(256)
def encode(fields: Iterable[Field]) -> bytes:
    """A block that leaves the dynamic table alone, so that it can be sent on any connection at any time."""
    return hpack.Encoder().encode([(name, value, True) for name, value in fields], huffman=False)


def _interpret(listed: list[Field], size: int) -> Head:
    pseudo: dict[bytes, bytes] = {}
    fields: dict[bytes, bytes] = {}
    for name, value in listed:
        if not (_NAME.fullmatch(name) and _VALUE.fullmatch(value)) or name in _OF_HTTP_1:  # 8.2
            return _MALFORMED
        if name.startswith(b":"):
            if fields or name in pseudo:  # 8.3
                return _MALFORMED
            pseudo[name] = value
        elif name in fields:
            fields[name] += (b"; " if name == b"cookie" else b", ") + value  # 8.2.3
        else:
            fields[name] = value
    digits = fields.get(b"content-length")
    if digits is not None and not (digits.isdigit() and len(digits) < 20):
        return _MALFORMED
    if fields.get(b"te", b"trailers").lower() != b"trailers":  # 8.2.2
        return _MALFORMED
    length = None if digits is None else int(digits)
    if not pseudo:
        return Head(fields, is_trailers=True)
    if status := pseudo.get(b":status"):  # 8.3.2
        is_valid = len(pseudo) == 1 and len(status) == 3 and status.isdigit()
        return Head(fields, status=int(status), length=length) if is_valid else _MALFORMED
    if not _is_request(pseudo):
        return _MALFORMED
    if b":authority" in pseudo:
        fields[b"host"] = pseudo[b":authority"]
    return Head(fields, pseudo[b":method"].decode(), pseudo.get(b":path", b""), 0, False, length, size)


def _is_request(pseudo: dict[bytes, bytes]) -> bool:
    method, path = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT":  # 8.5
        return pseudo.keys() == {b":method", b":authority"}
    return bool(  # 8.3.1
        len(pseudo) == 3 + (b":authority" in pseudo)
        and _METHOD.fullmatch(method)
        and pseudo.get(b":scheme")
        and (_PATH.fullmatch(path) or (method, path) == (b"OPTIONS", b"*"))
        and b"@" not in pseudo.get(b":authority", b"")
    )
