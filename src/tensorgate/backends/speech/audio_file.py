"""Encodes speech as one audio file, whose bytes can be sent while later sentences are still being made."""

import io
import math
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple, cast

import av
import av.filter
import numpy as np

from tensorgate.core.tasks.speech import AudioFormat
from tensorgate.core.tensors import Array
from tensorgate.errors import TooLarge

OPENAI_RATE = 24_000
MAX_WHOLE_BYTES = 128 * 2**20
"""Of a file that is not streamed, and so is held in memory."""

_FRAME = 1024
"""Samples. The tempo filter holds back about one frame, whatever its size."""


class _Encoding(NamedTuple):
    container: str
    codec: str
    bit_rate: int = 0
    options: dict[str, str] = {}


_ENCODINGS: dict[AudioFormat, _Encoding] = {
    "mp3": _Encoding("mp3", "libmp3lame", 96_000, {"id3v2_version": "0"}),
    # A page is written once it is full, which would hold back the last second of each sentence.
    "opus": _Encoding("ogg", "libopus", 48_000, {"page_duration": "100000"}),
    "aac": _Encoding("adts", "aac", 64_000),
    "flac": _Encoding("flac", "flac"),
    "wav": _Encoding("wav", "pcm_s16le"),
    "pcm": _Encoding("s16le", "pcm_s16le"),
}
# With no tag that names the encoder, a WAV header has the 44 bytes that simple players skip.
_OPTIONS = {"fflags": "+bitexact", "flush_packets": "1"}


class _Unseekable(io.BytesIO):
    """Tells a muxer that it cannot go back to its header."""

    def seekable(self) -> bool:
        return False


class AudioFile:
    """One mono file. What `add` and `finish` return, joined in order, is the file.

    Unless it is `streamed`, all of it comes from `finish`, with its length in its header. `floats` gives a
    WAV file 32-bit samples.
    """

    def __init__(self, kind: AudioFormat, rate: int, speed: float, streamed: bool, floats: bool) -> None:
        container, codec, bit_rate, options = _ENCODINGS[kind]
        self._floats = floats and kind == "wav"
        self._rate, self._samples = rate, 0
        self._format = "flt" if self._floats else "s16"
        self._tempo = _tempo_filter(self._format, rate, speed)
        self._bytes = _Unseekable() if streamed else io.BytesIO()
        self._output = av.open(self._bytes, "w", container, container_options=_OPTIONS | options)
        keeps_rate = kind != "pcm" and rate in (av.Codec(codec, "w").audio_rates or [rate])
        stream = self._output.add_stream(
            "pcm_f32le" if self._floats else codec, rate if keeps_rate else OPENAI_RATE, layout="mono"
        )
        self._stream = cast(av.AudioStream, stream)
        self._stream.codec_context.bit_rate = bit_rate

    def add(self, samples: Array) -> bytes:
        """`samples` are floats between -1 and 1."""
        values = samples if self._floats else (samples.clip(-1, 1) * 32767).astype(np.int16)
        for start in range(0, len(values), _FRAME):
            frame = av.AudioFrame.from_ndarray(values[None, start : start + _FRAME], self._format, "mono")
            frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._samples
            self._samples += frame.samples
            self._encode(frame)
        if not self._bytes.seekable():
            return self._take()
        if self._bytes.tell() > MAX_WHOLE_BYTES:
            raise TooLarge(f"the audio is over {MAX_WHOLE_BYTES >> 20} MiB; stream it, or send less text")
        return b""

    def finish(self) -> bytes:
        self._encode(None)
        self._output.mux(self._stream.encode(None))
        self.close()
        return self._take()

    def close(self) -> None:
        self._output.close()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        self._tempo.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                self._output.mux(self._stream.encode(cast(av.AudioFrame, self._tempo.pull())))

    def _take(self) -> bytes:
        written = self._bytes.getvalue()
        self._bytes.seek(0)
        self._bytes.truncate()
        return written


def _tempo_filter(sample_format: str, rate: int, speed: float) -> av.filter.Graph:
    """Changes the length and keeps the pitch.

    A model's own control of its pace is no substitute: Piper rounds each sound up to a whole frame, so it
    falls far short of a high speed. FFmpeg's filter works best within a factor of 2, so several are chained.
    """
    graph, stages = av.filter.Graph(), math.ceil(abs(math.log2(speed)))
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format=sample_format, layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(max(0.5, speed ** (1 / stages)))) for _ in range(stages)),
        graph.add("abuffersink"),
    ).configure()
    return graph
