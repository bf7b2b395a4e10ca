"""`POST audio/transcriptions` and `POST audio/translations`."""

import html
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorgate.core.tasks.speech import TRANSCRIBE, Recording, Segment, Transcript
from tensorgate.engine import ServerCore
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.bodies import check_size, read_form
from tensorgate.protocols.endpoints import Request, Response, json_response, sized
from tensorgate.protocols.openai.calls import (
    BadField,
    Fields,
    error_event,
    event,
    leased,
    refusal,
    unsupported,
)
from tensorgate.protocols.server_events import event_response

MAX_FORM_BYTES = 256 * 2**20

_PLAIN_TEXT = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))
_OFF = ("0", "0.0", "false", "False")
_ONE = ("1", "1.0")


class AudioRequest(Fields, frozen=True):
    """The fields of the form, but for its file."""

    model: str
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False
    chunking_strategy: Any = unsupported("Whisper's own timestamps divide a recording", ("auto",))
    include: Any = unsupported("the segments of verbose_json have avg_logprob")
    keywords: Any = unsupported("put them in prompt")
    languages: Any = unsupported("use language")
    known_speaker_names: Any = unsupported()
    known_speaker_references: Any = unsupported()

    # vLLM's
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    hotwords: Any = unsupported("put them in prompt")
    to_language: Any = unsupported("audio/translations gives English")
    max_completion_tokens: Any = unsupported()
    top_p: Any = unsupported(passing=_ONE)
    top_k: Any = unsupported()
    min_p: Any = unsupported(passing=_OFF)
    frequency_penalty: Any = unsupported(passing=_OFF)
    presence_penalty: Any = unsupported(passing=_OFF)
    repetition_penalty: Any = unsupported(passing=_ONE)
    n: Any = unsupported(passing=_ONE)
    use_beam_search: Any = unsupported(passing=_OFF)
    stream_include_usage: Any = unsupported(passing=_OFF)
    stream_continuous_usage_stats: Any = unsupported(passing=_OFF)


async def transcribe(engine: ServerCore, request: Request) -> Response:
    return await _answer(engine, request, translate=False)


async def translate(engine: ServerCore, request: Request) -> Response:
    return await _answer(engine, request, translate=True)


async def _answer(engine: ServerCore, request: Request, translate: bool) -> Response:
    body, audio = await sized(len(request.body), _read, request)
    times, form = body.timestamp_granularities, body.response_format
    if body.stream and (times or form not in ("json", "text")):
        raise BadField("a stream has no timestamps; ask for json without them, or do not stream", "stream")
    if (times and form == "text") or ("word" in times and form in ("srt", "vtt")):
        raise BadField(
            f"{form} cannot show those timestamps; ask for verbose_json", "timestamp_granularities"
        )
    recording = Recording(
        audio,
        translate,
        body.language.strip().lower() or None,
        body.prompt,
        body.temperature,
        body.seed,
        segments="segment" in times or form in ("srt", "vtt") or (form == "verbose_json" and not times),
        words="word" in times,
    )
    method = "Translation" if translate else "Transcription"
    if body.stream:
        events = _events(engine, request, body.model, recording, f"{method}Stream")
        return await event_response(events, error_event)
    async with leased(engine, body.model, request.call, method) as model:
        async with aclosing(model.stream(TRANSCRIBE, recording)) as news:
            [found] = [each async for each in news if isinstance(each, Transcript)]
        if form in ("json", "verbose_json"):
            return json_response(_document(found, recording, verbose=form == "verbose_json"))
        text = f"{found.text}\n" if form == "text" else _subtitles(found.segments, form)
        return Response(text.encode(), 200, _PLAIN_TEXT)


def _read(request: Request) -> tuple[AudioRequest, bytes]:
    check_size(request.body, MAX_FORM_BYTES)
    parts = read_form(request.content_type, request.body)
    if parts is None:
        raise InvalidArgument("this route takes multipart/form-data, with the fields file and model")
    if not (files := [value for key, value in parts if key == "file"]):
        raise BadField("the form has no file", "file")
    if len(files) > 1:
        raise BadField(f"the form has {len(files)} files; send each in a request of its own", "file")
    fields: dict[str, Any] = {"timestamp_granularities": []}
    for key, value in parts:
        try:
            if (name := key.partition("[")[0]) == "timestamp_granularities":
                fields[name].append(value.decode())
            elif value and name in AudioRequest.__struct_fields__:
                fields[name] = value.decode()
        except UnicodeDecodeError:
            raise BadField(f"{name} is not UTF-8 text; encode it as that", name) from None
    try:
        return msgspec.convert(fields, AudioRequest, strict=False), files[0]
    except msgspec.ValidationError as error:
        raise refusal(error) from None


async def _events(
    engine: ServerCore, request: Request, name: str, recording: Recording, method: str
) -> AsyncGenerator[bytes]:
    async with (
        leased(engine, name, request.call, method) as model,
        aclosing(model.stream(TRANSCRIBE, recording)) as news,
    ):
        async for each in news:
            if isinstance(each, str):
                yield event({"type": "transcript.text.delta", "delta": each, "logprobs": []})
            else:
                yield event({"type": "transcript.text.done", "text": each.text, "logprobs": []})


def _document(found: Transcript, recording: Recording, verbose: bool) -> dict[str, Any]:
    document: dict[str, Any] = {"text": found.text}
    if verbose:
        task, language = ("translate", "english") if recording.translate else ("transcribe", found.language)
        document |= {"task": task, "language": language, "duration": found.seconds}
    if recording.segments:
        document["segments"] = [{"id": n, **each._asdict()} for n, each in enumerate(found.segments)]
    if recording.words:
        document["words"] = [word._asdict() for word in found.words]
    return document


def _subtitles(segments: list[Segment], form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        time = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return time.replace(".", ",") if form == "srt" else time

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, (text, start, end, *_) in enumerate(segments, 1):
        line = " ".join(text.split())  # a blank line would end the cue
        if form == "vtt":
            line = html.escape(line, quote=False)
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{line}\n\n")
    return "".join(cues)
