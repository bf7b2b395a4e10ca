"""However a gRPC body is cut, it gives the messages that slicing it whole gives."""

from urllib.parse import unquote_to_bytes

from fuzz.oracles import chunks, unless_refused
from tensorgate.core.servable import run_blocking
from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.server import grpc
from tensorgate.server.inbox import Budget, Messages

LIMIT = 100
SEEDS = [b"\0\4\17" + b"\0\0\0\0\6onetwo" + bytes(5) + b"\1\0\0\0\2ab", b"...250m"]

Reading = tuple[list[tuple[bool, bytes]], type[Exception] | None]


def check(data: bytes) -> None:
    sizes, body = data[:3], data[3:]
    assert deframed(list(chunks(body, sizes))) == deframed([body]) == sliced(body)

    seconds = unless_refused(grpc.parse_timeout, body)
    assert seconds is None or (body[:-1].isdigit() and seconds >= 0)
    header = grpc.status_header(message := body.decode(errors="replace"))
    assert header.decode("ascii").isprintable()
    assert message.strip().startswith(unquote_to_bytes(header).decode())


def deframed(pieces: list[bytes]) -> Reading:
    inbox, messages = Messages(budget := Budget(2**20), lambda: None), []
    for piece in pieces:
        inbox.feed(piece)
    inbox.end()
    try:
        while found := run_blocking(inbox.next(LIMIT)):
            messages.append((found[0], bytes(found[1])))
    except (InvalidArgument, TooLarge) as error:
        return messages, type(error)
    finally:
        inbox.close()
        assert budget.held == 0
    return messages, None


def sliced(body: bytes) -> Reading:
    messages: list[tuple[bool, bytes]] = []
    while len(body) >= 5 and body[0] <= 1:
        if (size := int.from_bytes(body[1:5])) > LIMIT:
            return messages, TooLarge
        if len(body) < 5 + size:
            break
        messages.append((body[0] == 1, body[5 : 5 + size]))
        body = body[5 + size :]
    return messages, InvalidArgument if body else None
