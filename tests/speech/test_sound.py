"""Audio files of every kind, decoded to what Whisper takes."""

import io
import socket
import wave
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest

from tensorgate.backends.speech import sound
from tensorgate.errors import InvalidArgument, TooLarge
from tests.support.sounds import SAMPLES, SPANISH, encoded


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s24le", 44100),
        ("flac", "flac", 22050),
        ("mp3", "libmp3lame", 44100),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
        ("mp4", "aac", 44100),
    ],
)
def test_stereo_in_any_format_gives_the_same_sound(container, codec, rate):
    decoded = sound.decode(encoded(SAMPLES, container, codec, rate, channels=2))
    assert len(decoded) == pytest.approx(len(SAMPLES), rel=0.02)
    # A codec may delay the sound, so compare the spectra.
    ours, original = (abs(np.fft.rfft(each, 2**17)) for each in (decoded, SAMPLES))
    assert np.linalg.norm(ours - original) < 0.2 * np.linalg.norm(original)


@pytest.mark.parametrize("second", [(48000, 1), (48000, 2), (24000, 1)], ids=str)
@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("adts", "aac")),
        *(("ogg", "libopus"), ("webm", "libopus"), ("mp4", "aac")),
    ],
)
def test_a_file_that_changes_its_rate_or_channels_is_heard_to_the_end(container, codec, second):
    low, high = (np.sin(np.arange(sound.RATE) * 2 * np.pi * hertz / sound.RATE) / 3 for hertz in (440, 880))
    file = encoded(np.float32(low), container, codec, 48000) + encoded(
        np.float32(high), container, codec, *second
    )
    decoded = sound.decode(file)
    assert len(decoded) == pytest.approx(2 * sound.RATE, rel=0.06)
    halves = decoded[4000:12000], decoded[-12000:-4000]
    assert [2 * abs(np.fft.rfft(half)).argmax() for half in halves] == [440, 880]
    assert [half.std() for half in halves] == pytest.approx([low.std()] * 2, rel=0.1)


def test_an_mp3_may_change_between_frames_and_end_in_a_tag():
    mono, stereo = (encoded(SAMPLES, "mp3", "libmp3lame", 44100, channels) for channels in (1, 2))
    tag_end = stereo.index(b"\xff\xfb")
    decoded = sound.decode(mono + stereo[tag_end:] + stereo[:tag_end])
    assert len(decoded) == pytest.approx(2 * len(SAMPLES), rel=0.02)


def test_a_tag_that_is_not_utf8_changes_nothing():
    plain = encoded(SAMPLES, "wav", "pcm_s16le", 16000)
    assert b"Lavf" in plain
    assert np.array_equal(sound.decode(plain.replace(b"Lavf", "café".encode("latin-1"))), sound.decode(plain))


def test_a_playlist_opens_neither_files_nor_addresses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private.mp3").write_bytes(SPANISH)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{address}\n#EXT-X-ENDLIST\n"
        for playlist in ("ffconcat version 1.0\nfile private.mp3\n", hls):
            with pytest.raises(InvalidArgument):
                sound.decode(playlist.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_recording_over_the_limit_is_refused():
    with pytest.raises(TooLarge, match="over 5 seconds"):
        sound.decode(SPANISH, max_seconds=5)


def test_hours_in_a_tiny_file_are_refused_before_they_are_resampled(monkeypatch):
    with wave.open(file := io.BytesIO(), "wb") as slow:
        slow.setparams((1, 1, 1, 0, "NONE", ""))  # one byte a second
        slow.writeframes(bytes(20_000))
    resampler = Mock(wraps=av.AudioResampler("fltp", rate=sound.RATE))
    monkeypatch.setattr(av, "AudioResampler", lambda *_, **__: resampler)
    with pytest.raises(TooLarge):
        sound.decode(file.getvalue(), max_seconds=5)
    assert sum(call.args[0].samples for call in resampler.resample.call_args_list) <= 5
