"""Field blocks: their compression (section 4.3), and what makes a message well formed (section 8)."""

import logging
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, cast

import hpack

Field = tuple[bytes, bytes]

MAX_FIELDS = 100

_MAX_REMEMBERED = 64
_MAX_REMEMBERED_BYTES = 2048
_NAME = re.compile(rb":?[!-9;-@\[-~]+")
_VALUE = re.compile(rb"(?![ \t])[^\0\r\n]*(?<![ \t])")
_METHOD = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_PATH = re.compile(rb"/[^\0- \x7f]*")
_OF_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}

logging.getLogger("hpack").setLevel(logging.INFO)  # below this it logs every field, keys included


class Kind(Enum):
    REQUEST = auto()
    RESPONSE = auto()
    TRAILERS = auto()
    MALFORMED = auto()


class Head(NamedTuple):
    """A decoded field block. Messages that sent the same bytes share one, so it must not be changed."""

    kind: Kind
    fields: Mapping[bytes, bytes]
    """The regular fields. Repeated ones are joined, and `:authority` is here as `host`."""
    method: str = ""
    path: bytes = b""
    status: int = 0
    length: int | None = None
    too_large: bool = False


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
        head = _interpret(cast(list[Field], self._hpack.decode(block, raw=True)), self._max_bytes)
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


def _interpret(listed: list[Field], max_bytes: int) -> Head:
    pseudo: dict[bytes, bytes] = {}
    fields: dict[bytes, bytes] = {}
    size = 0
    for name, value in listed:
        size += len(name) + len(value) + 32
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
    length = fields.get(b"content-length")
    if length is not None and not (length.isdigit() and len(length) < 20):
        return _MALFORMED
    if fields.get(b"te", b"trailers").lower() != b"trailers":  # 8.2.2
        return _MALFORMED
    kind = _kind(pseudo)
    if b":authority" in pseudo:
        fields[b"host"] = pseudo[b":authority"]
    return Head(
        kind,
        fields,
        pseudo.get(b":method", b"").decode("latin-1"),
        pseudo.get(b":path", b""),
        int(pseudo[b":status"]) if kind is Kind.RESPONSE else 0,
        None if length is None else int(length),
        size > max_bytes or len(listed) - len(pseudo) > MAX_FIELDS,
    )


def _kind(pseudo: dict[bytes, bytes]) -> Kind:
    names, method = pseudo.keys(), pseudo.get(b":method", b"")
    if not names:
        return Kind.TRAILERS
    if names == {b":status"}:  # 8.3.2
        status = pseudo[b":status"]
        return Kind.RESPONSE if len(status) == 3 and status.isdigit() else Kind.MALFORMED
    if method == b"CONNECT":  # 8.5
        return Kind.REQUEST if names == {b":method", b":authority"} else Kind.MALFORMED
    is_request = (  # 8.3.1
        names - {b":authority"} == {b":method", b":scheme", b":path"}
        and _METHOD.fullmatch(method)
        and pseudo[b":scheme"]
        and (_PATH.fullmatch(pseudo[b":path"]) or (method, pseudo[b":path"]) == (b"OPTIONS", b"*"))
        and b"@" not in pseudo.get(b":authority", b"")
    )
    return Kind.REQUEST if is_request else Kind.MALFORMED


_MALFORMED = Head(Kind.MALFORMED, {})
