"""How soon a Piper voice's first audio arrives, beside the time of the whole reply and of Piper itself."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from statistics import median
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.process import HOST, BenchmarkError, Server
from benchmarks.servers import tensorgate
from tensorgate.backends.speech import sound

REPOSITORY, FILE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = (
    "The train to the coast leaves at nine in the morning. Please bring your ticket and something to read. "
    "We will stop twice on the way, for about ten minutes. Lunch is served in the last car but one. "
    "If the weather holds, you will see the sea by noon."
)
WAIT = "wait ms"
LEAST_FIRST_BYTES = 4096
"""A third of a second of MP3. A header alone is no audio."""


def _check(seconds: float) -> None:
    if not 10 < seconds < 25:
        raise BenchmarkError(f"the five sentences last {seconds:.1f} s")


def _waits(server: Server) -> tuple[float, float]:
    """For the first audio, and for the last."""
    body = json.dumps({"model": "voice", "input": TEXT, "voice": "alloy"})
    with server.turn() as launch, closing(http.client.HTTPConnection(HOST, launch.rest_port)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/audio/speech", body)
        if (reply := connection.getresponse()).status != 200:
            raise BenchmarkError(f"the server answered {reply.status}: {reply.read()!r}")
        audio, first_s = reply.read(LEAST_FIRST_BYTES), time.perf_counter() - began
        audio, whole_s = audio + reply.read(), time.perf_counter() - began
    _check(len(sound.decode(audio)) / sound.RATE)
    return first_s, whole_s


@cache
def _voice() -> Any:
    from piper import PiperVoice

    return PiperVoice.load(*(hf_hub_download(REPOSITORY, name) for name in (FILE, f"{FILE}.json")))


def _piper_wait() -> float:
    voice, began = _voice(), time.perf_counter()
    _check(sum(len(each.audio_int16_array) / each.sample_rate for each in voice.synthesize(TEXT)))
    return time.perf_counter() - began


def _median(wait: Callable[[], float], seconds: float) -> Sample:
    waits, end = [], time.perf_counter() + seconds
    while not waits or time.perf_counter() < end:
        waits.append(wait())
    return {WAIT: 1000 * median(waits)}


def cases() -> Iterator[Case]:
    server = tensorgate.server(lambda _: [f"voice=hf://{REPOSITORY}/{FILE}"])
    yield Case(
        "first-audio",
        "Five sentences as MP3: the first audio, the whole reply, and Piper with no encoding",
        [
            Contender("tensorgate", partial(_median, lambda: _waits(server)[0]), server.stop),
            Contender("whole-reply", partial(_median, lambda: _waits(server)[1]), server.stop),
            Contender("piper", partial(_median, _piper_wait)),
        ],
        [
            Target("whole-reply", at_most=0.333, metric=WAIT),
            Target("piper", metric=WAIT, subject="whole-reply"),
        ],
    )
