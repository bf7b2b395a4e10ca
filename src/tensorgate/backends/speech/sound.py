"""Decodes an audio file to what Whisper takes: one channel of floats at 16 kHz, and its spectrogram."""

import io
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument, TooLarge

RATE = 16_000
HOP = 160
"""The samples from one frame of the spectrogram to the next."""
MAX_SECONDS = 3600
MAX_JOINED_FILES = 4096

_SPAN = 400
_BYTES_PER_SAMPLE = 24
"""The most that the samples and their spectrogram take, with the copies made on the way."""
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80][\0-\x7f]{4}")
_TAG_FRAME = 10 + 10 + 128
"""The header and footer of an ID3 tag, and one of the older kind."""
_OGG = re.compile(rb"OggS\0\x02\0{8}")
_HEADERS = [
    _OGG,
    *(re.compile(each, re.DOTALL) for each in (rb"RIFF....WAVE", rb"fLaC[\0\x80]\0\0\x22", rb"\0\0\0.ftyp")),
]
# FFmpeg also knows playlists, which would have it open the files and addresses that a client names.
_OPTIONS = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac", "protocol_whitelist": "none"}
# PyAV 19 reads tags that are not UTF-8 unasked, and has no such argument. Python 3.11 cannot have it.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)


def decode(audio: bytes, max_seconds: float = MAX_SECONDS) -> Array:
    try:
        pieces = list(_pieces(audio, max_seconds))
    except (av.FFmpegError, ValueError, IndexError, ZeroDivisionError):
        raise InvalidArgument(
            "the file is damaged, or is not audio in a known format: WAV, MP3, FLAC, Ogg, MP4, WebM, AAC"
        ) from None
    if not any(map(len, pieces)):
        raise InvalidArgument("the file holds no sound")
    headroom.take(_BYTES_PER_SAMPLE * sum(map(len, pieces)))
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise InvalidArgument("the file has samples that are not finite")
    return samples


def _pieces(audio: bytes, max_seconds: float) -> Iterator[Array]:
    seconds = Fraction(0)
    frames = chain.from_iterable(map(_frames, _joined_files(audio)))
    # A resampler takes one kind of frame, and a file may change its kind at any of them.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("fltp", rate=RATE)
        for frame in chain(alike, [None]):
            # Counted first, since at a low rate one small frame would be resampled into gigabytes.
            if frame and (seconds := seconds + Fraction(frame.samples, frame.sample_rate)) > max_seconds:
                raise TooLarge(f"the recording is over {max_seconds:g} seconds long; send it in parts")
            if frame:
                headroom.take(8 * (frame.layout.nb_channels + 1) * frame.samples * RATE // frame.sample_rate)
            # Channels are averaged here, because FFmpeg's own mix of floats makes stereo louder.
            yield from (each.to_ndarray().mean(axis=0) for each in resampler.resample(frame))


def _joined_files(audio: bytes) -> Iterator[bytes]:
    """Files that were joined end to end, one at a time. FFmpeg would fail at the second, or leave it out."""
    header = next((each for each in _HEADERS if each.match(audio)), _ID3)
    start = 0
    for count, found in enumerate(header.finditer(audio, 1), 2):
        if count > MAX_JOINED_FILES:
            raise TooLarge(f"the recording is made of over {MAX_JOINED_FILES} files; encode it as one")
        if header is not _OGG or audio.count(b"OggS", start, found.start()) > 2:  # or it is another track
            yield audio[start : (start := found.start())]
    yield audio[start:]


def _frames(file: bytes) -> Iterator[av.AudioFrame]:
    if _ID3.match(file) and len(file) <= _TAG_FRAME + sum(b << 7 * n for n, b in enumerate(file[9:5:-1])):
        return  # a tag with no sound after it
    with av.open(io.BytesIO(file), "r", container_options=_OPTIONS, **_LENIENT_TAGS) as container:
        yield from container.decode(audio=0)


def log_mel(samples: Array, bands: int, fewest_frames: int) -> Array:
    """Whisper's features, with a column for each frame. A short recording is padded with silence."""
    samples = np.pad(samples, (0, max(0, fewest_frames * HOP - len(samples))))
    frames = sliding_window_view(np.pad(samples, _SPAN // 2, "reflect"), _SPAN)[::HOP][:-1]
    taper, filters = np.hanning(_SPAN + 1)[:-1], _mel_filters(bands)
    blocks = (frames[start : start + fewest_frames] * taper for start in range(0, len(frames), fewest_frames))
    power = np.concatenate([(abs(np.fft.rfft(block)) ** 2 @ filters).astype(np.float32) for block in blocks])
    levels = np.log10(np.maximum(power, 1e-10))
    features: Array = (np.maximum(levels, levels.max() - 8).T + 4) / 4
    return features


def _mel_filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(_SPAN, 1 / RATE)
    triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]
    filters: Array = np.stack(triangles, axis=1) * 2 / (edges[2:] - edges[:-2])
    return filters
