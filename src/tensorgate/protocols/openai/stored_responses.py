"""Keeps each response with its conversation, and answers the routes that read or delete it."""

import logging
import re
from collections import Counter
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec

from tensorgate.core.expiring import MAX_AGE_S, Store
from tensorgate.core.headroom import headroom
from tensorgate.core.tasks.generation import Json
from tensorgate.engine import ServerCore
from tensorgate.errors import Error, NotFound, brief
from tensorgate.protocols.endpoints import Request, Response, admitted, json_response, sized
from tensorgate.protocols.openai.calls import BadField, Missing
from tensorgate.protocols.openai.response_items import Item, listed

log = logging.getLogger(__name__)

_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")
"""An output item's id holds that of its response."""
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


class Stored(NamedTuple):
    """It is complete in itself, so it can be continued after earlier responses have gone."""

    response: bytes
    items: bytes
    """All the input that the model read, as a JSON array."""
    pictures: list[bytes]

    def input(self) -> list[Item]:
        return msgspec.json.decode(self.items, type=list[Item])

    def output(self) -> list[Item]:
        return msgspec.json.decode(self.response, type=_Output).output


class _Output(msgspec.Struct):
    output: list[Item]


async def save(store: Store, response: Json, items: list[Item], pictures: list[bytes], size: int) -> bool:
    """Whether it was kept. An answer is worth more than its copy, so a store that fails does not fail it."""

    def packed() -> bytes:
        headroom.take(3 * size)
        own = response["id"][-16:]
        shown = [
            {"id": item.id or f"{_PREFIXES[item.type]}_{own}{place:04x}"} | listed(item)
            for place, item in enumerate(items)
        ]
        texts = (msgspec.json.encode(admitted(each)) for each in (response, shown))
        return msgspec.msgpack.encode([*texts, pictures])

    try:
        return await store.put(response["id"], await sized(size, packed))
    except Error as error:
        log.warning("a response was not stored: %s", error)
        return False


async def find(store: Store, key: str) -> tuple[Stored, int]:
    """With its size in bytes."""
    if (data := await store.get(key)) is None:
        raise _missing(key)
    headroom.take(4 * len(data))
    return await sized(len(data), lambda: msgspec.msgpack.decode(data, type=Stored)), len(data)


async def resolved(store: Store, items: list[Item]) -> list[Item]:
    """With the output item that each `item_reference` stands for."""
    wanted = Counter(item.id or "" for item in items if item.is_reference)
    if repeated := [key for key, count in wanted.items() if count > 1]:
        raise BadField(f"the item {brief(repeated[0])} is referred to more than once", "input")
    known: dict[str | None, Item] = {}
    owners = (found[1] for each in wanted if (found := _OUTPUT_ID.fullmatch(each)))
    for owner in dict.fromkeys(owners):  # in order, so that the first unknown item is one that was sought
        try:
            stored, size = await find(store, f"resp_{owner}")
        except NotFound:
            break
        known |= {item.id: item for item in await sized(size, stored.output) if item.id in wanted}
    if absent := [key for key in wanted if key not in known]:
        raise BadField(f"the item {brief(absent[0])} is not stored; send the item itself", "input")
    return [known[item.id] if item.is_reference else item for item in items]


async def retrieve(engine: ServerCore, request: Request) -> Response:
    if _query(request).get("stream", "false").lower() != "false":
        raise BadField("a stored response cannot be streamed again", "stream")
    stored, _ = await find(engine.responses, request.params["id"])
    return Response(stored.response)


async def delete(engine: ServerCore, request: Request) -> Response:
    if not await engine.responses.delete(key := request.params["id"]):
        raise _missing(key)
    return json_response({"id": key, "object": "response", "deleted": True})


async def list_input(engine: ServerCore, request: Request) -> Response:
    query = _query(request)
    order, limit = query.get("order", "desc"), query.get("limit", "20")
    if order not in ("asc", "desc"):
        raise BadField(f"order is {brief(order)}; expected asc or desc", "order")
    if not re.fullmatch("[1-9][0-9]?|100", limit):
        raise BadField(f"limit is {brief(limit)}; expected 1 to 100", "limit")
    stored, size = await find(engine.responses, request.params["id"])
    items: list[Json] = await sized(size, msgspec.json.decode, stored.items)
    items = items[::-1] if order == "desc" else items
    if after := query.get("after"):
        if not (places := [place for place, item in enumerate(items) if item["id"] == after]):
            raise BadField(f"the response's input has no item {brief(after)}", "after")
        items = items[places[-1] + 1 :]
    page = items[: int(limit)]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    document = {"object": "list", "data": page, "has_more": len(items) > len(page)} | ends
    return await sized(size, json_response, document)


def _query(request: Request) -> dict[str, str]:
    query = dict(parse_qsl(request.params.get("query", "")))
    if query.keys() & {"include", "include[]"}:
        raise BadField("the field `include` is not supported", "include")
    return query


def _missing(key: str) -> Missing:
    return Missing(
        f"there is no stored response {brief(key)}; one is kept in memory for at most "
        f"{MAX_AGE_S / 3600:g} hours, so send the whole conversation"
    )
