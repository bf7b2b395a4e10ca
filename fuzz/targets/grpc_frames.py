"""However a gRPC body is cut, it gives the messages that slicing it whole gives."""

from urllib.parse import unquote_to_bytes

from fuzz.oracles import chunks, unless_refused
from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.server import framing

LIMIT = 100
SEEDS = [b"\0\4\17" + framing.frame([b"one", b"two"]) + framing.frame([]) + b"\1\0\0\0\2ab", b"...250m"]

Reading = tuple[list[tuple[bool, bytes]], type[Exception] | None]


def check(data: bytes) -> None:
    sizes, body = data[:3], data[3:]
    assert deframed(list(chunks(body, sizes))) == deframed([body]) == sliced(body)

    seconds = unless_refused(framing.parse_timeout, body)
    assert seconds is None or (body[:-1].isdigit() and seconds >= 0)
    header = framing.status_header(message := body.decode(errors="replace"))
    assert header.decode("ascii").isprintable()
    assert message.strip().startswith(unquote_to_bytes(header).decode())


def deframed(pieces: list[bytes]) -> Reading:
    deframer, messages = framing.Deframer(LIMIT), []
    try:
        for piece in pieces:
            deframer.feed(piece)
            while found := deframer.next():
                messages.append((found[0], bytes(found[1])))
        deframer.finish()
    except (InvalidArgument, TooLarge) as error:
        return messages, type(error)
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
