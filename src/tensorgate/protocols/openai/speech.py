"""`POST audio/speech`."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from msgspec import Struct

from tensorgate.core.tasks.speech import MAX_SPOKEN_CHARACTERS, SPEAK, Audio, AudioFormat, Utterance
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response
from tensorgate.protocols.openai.calls import BadField, Fields, error_event, event, leased, read, unsupported
from tensorgate.protocols.server_events import event_response

_MEDIA_TYPES: dict[AudioFormat, bytes] = {
    "mp3": b"audio/mpeg",
    "opus": b"audio/ogg",
    "aac": b"audio/aac",
    "flac": b"audio/flac",
    "wav": b"audio/wav",
    "pcm": b"audio/pcm",
}
_EVENT_BYTES = 24 * 1024
"""Of audio in one event. Some clients read no line of over 64 KiB."""


class CustomVoice(Struct, frozen=True):
    id: str


class SpeechRequest(Fields, frozen=True):
    model: str
    input: str
    voice: str | CustomVoice | None = None
    response_format: AudioFormat | None = None
    speed: float | None = None
    stream_format: Literal["audio", "sse"] | None = None
    instructions: Any = unsupported("these models cannot follow any, so choose with voice and speed")

    # Those of OVMS, vLLM and Kokoro-FastAPI
    language: str | None = None
    stream: bool | None = None
    lang_code: Any = unsupported("use language")
    ref_audio: Any = unsupported("choose one of the model's voices")
    ref_text: Any = unsupported("choose one of the model's voices")
    sample_rate: Any = unsupported("pcm has 24 kHz, and every other format states its rate")
    seed: Any = unsupported(passing=())
    volume_multiplier: Any = unsupported(passing=(1,))


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, SpeechRequest)
    pieces = _speak(engine, request, body.model, _utterance(body))
    if body.stream_format == "sse":
        return await event_response(_events(pieces, len(body.input)), error_event)
    file = _file(pieces)
    headers = (b"content-type", await anext(file)), (b"x-accel-buffering", b"no")
    return Response(file, 200, headers)


def _utterance(body: SpeechRequest) -> Utterance:
    if not body.input:
        raise BadField("input is empty; give the text to speak", "input")
    if (size := len(body.input)) > MAX_SPOKEN_CHARACTERS:
        raise BadField(
            f"input has {size} characters; the limit is {MAX_SPOKEN_CHARACTERS}, so send it in parts",
            "input",
        )
    return Utterance(
        body.input,
        (body.voice.id if isinstance(body.voice, CustomVoice) else body.voice) or None,
        body.language or None,
        1.0 if body.speed is None else body.speed,
        body.response_format,
        True if body.stream is None and body.stream_format else body.stream,
    )


async def _speak(
    engine: ServerCore, request: Request, name: str, utterance: Utterance
) -> AsyncGenerator[Audio]:
    async with (
        leased(engine, name, request.call, "SpeechStream") as model,
        aclosing(model.stream(SPEAK, utterance)) as pieces,
    ):
        async for piece in pieces:
            if piece.data:
                yield piece


async def _file(pieces: AsyncGenerator[Audio]) -> AsyncGenerator[bytes]:
    """The media type, and then the file. So a failure before the first audio still gets its HTTP status."""
    async with aclosing(pieces):
        first = await anext(pieces)
        yield _MEDIA_TYPES[first.format]
        yield first.data
        async for piece in pieces:
            yield piece.data


async def _events(pieces: AsyncGenerator[Audio], characters: int) -> AsyncGenerator[bytes]:
    async with aclosing(pieces):
        async for data, _ in pieces:
            for start in range(0, len(data), _EVENT_BYTES):
                audio = base64.b64encode(data[start : start + _EVENT_BYTES]).decode()
                yield event({"type": "speech.audio.delta", "audio": audio})
    usage = {"input_tokens": characters, "output_tokens": 0, "total_tokens": characters}
    yield event({"type": "speech.audio.done", "usage": usage})
