"""Decodes an audio file to what Whisper takes: one channel of floats at 16 kHz."""

import io
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np

from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument, TooLarge

RATE = 16_000
MAX_SECONDS = 3600

# FFmpeg also knows playlists, which would have it open the files and addresses that a client names.
_OPTIONS = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac", "protocol_whitelist": "none"}


def decode(audio: bytes, max_seconds: float = MAX_SECONDS) -> Array:
    try:
        pieces = list(_pieces(audio, max_seconds))
    except (av.FFmpegError, ValueError, IndexError, ZeroDivisionError):
        raise InvalidArgument(
            "the file is damaged, or is not audio in a known format: WAV, MP3, FLAC, Ogg, MP4, WebM, AAC"
        ) from None
    if not any(map(len, pieces)):
        raise InvalidArgument("the file holds no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise InvalidArgument("the file has samples that are not finite")
    return samples


def _pieces(audio: bytes, max_seconds: float) -> Iterator[Array]:
    # Channels are averaged here, because FFmpeg's own mix of floats makes stereo louder.
    resampler = av.AudioResampler("fltp", rate=RATE)
    seconds = Fraction(0)
    with av.open(io.BytesIO(audio), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        for frame in container.decode(audio=0):
            # Counted first, since at a low rate one small frame would be resampled into gigabytes.
            if (seconds := seconds + Fraction(frame.samples, frame.sample_rate)) > max_seconds:
                raise TooLarge(f"the recording is over {max_seconds:g} seconds long; send it in parts")
            yield from (each.to_ndarray().mean(axis=0) for each in resampler.resample(frame))
        yield from (each.to_ndarray().mean(axis=0) for each in resampler.resample(None))
