"""Whisper through the `openai` client.

spanish.mp3 is eSpeak NG 1.51 (`-v es -s 130`) reading "Buenos días. Tengo una casa y un perro. Muchas
gracias." The two answers below are those of openai/whisper-tiny on Transformers 4.48, for the same samples.
"""

import asyncio
import io
import os
import re
import signal
import socket
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import openai
import pytest

from tensorgate.backends.speech import sound
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.servable import Call
from tensorgate.core.tasks.speech import Recording
from tensorgate.errors import InvalidArgument, TooLarge
from tests.support.hub_models import FIRST_PULL_S, WHISPER, openai_client, pulled
from tests.support.server import eventually, serve

pytestmark = pytest.mark.timeout(FIRST_PULL_S)

SPANISH = Path(__file__).with_name("spanish.mp3").read_bytes()
TRANSCRIPT = "buenos días. tengo una casa y un perro. Muchas gracias."
TRANSLATION = "good news. I have a house for a but, thank you."
SAMPLES = sound.decode(SPANISH)
WINDOW = np.pad(SAMPLES, (0, 30 * sound.RATE - len(SAMPLES)))


@pytest.fixture(scope="module")
def server():
    with serve(f"whisper={pulled(WHISPER)}") as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


def encoded(samples, container="wav", codec="pcm_f32le", rate=sound.RATE, channels=1):
    layout = {1: "mono", 2: "stereo"}[channels]
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (channels, 1)), "fltp", layout)
        frame.sample_rate = sound.RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def transcribe(api, file=SPANISH, **options):
    return api.audio.transcriptions.create(model="whisper", file=file, **options)


def test_answers_equal_those_of_the_original_model_also_at_the_same_time(api):
    with ThreadPoolExecutor() as pool:
        translation = pool.submit(api.audio.translations.create, model="whisper", file=SPANISH)
        assert transcribe(api, response_format="text") == f"{TRANSCRIPT}\n"
        assert translation.result().text == TRANSLATION


def test_the_pieces_of_a_stream_join_to_the_whole(api):
    *pieces, done = transcribe(api, stream=True, language="ES")
    assert len(pieces) > 3
    assert "".join(piece.delta for piece in pieces) == done.text == TRANSCRIPT


def test_segments_and_words_have_their_times(api):
    found = transcribe(api, response_format="verbose_json", timestamp_granularities=["segment", "word"])
    assert (found.language, found.duration) == ("es", len(SAMPLES) / sound.RATE)
    assert " ".join(word.word for word in found.words) == found.text
    assert "".join(segment.text for segment in found.segments).strip() == found.text
    for spans in (found.words, found.segments):
        times = [time for span in spans for time in (span.start, span.end)]
        assert times == sorted(times)
        assert times[0] < 1 < 4.5 < times[-1] < found.duration + 0.01


def test_subtitles_cover_a_recording_longer_than_the_models_window(api):
    text = transcribe(api, encoded(np.r_[WINDOW, SAMPLES]), response_format="srt")
    assert re.fullmatch(r"(\d+\n00:00:\d\d,\d{3} --> 00:00:\d\d,\d{3}\n.+\n\n)+", text)
    assert text.lower().count("una casa") == 2
    assert float(re.findall(r"--> 00:00:(\d\d)", text)[-1]) >= 34


def test_a_long_prompt_and_a_tiny_recording_are_taken(api):
    prompt = f"{' '.join(map(str, range(1000)))}. Buenos días, señora."
    assert transcribe(api, prompt=prompt, language="es").text not in ("", TRANSCRIPT)
    assert transcribe(api, encoded(SAMPLES[:16]), response_format="verbose_json").duration == 0.001


def test_an_abandoned_recording_is_left_unfinished_and_spoils_no_other():
    from tensorgate.backends.speech.resident import SpeechResident

    class Watched(SpeechResident):
        def _run(self, *arguments):
            found.append(super()._run(*arguments))
            return found[-1]

    async def main(model):
        async with aclosing(model.stream(Recording(encoded(np.tile(WINDOW, 4))), Call())) as pieces:
            await anext(pieces)
        return [each async for each in model.stream(Recording(SPANISH), Call())][-1]

    found = []
    model = Watched(GenerativeSpec(name="m", task="speech2text"), pulled(WHISPER), 2)
    assert asyncio.run(main(model)).text == TRANSCRIPT
    assert 1 <= found[0].text.lower().count("casa") <= 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": b"not audio"}, "not audio in a known format"),
        ({"file": b"", "stream": True}, "not audio|no file"),
        ({"language": "klingon"}, "expected one of af, am"),
        ({"temperature": float("nan")}, "temperature"),
        ({"response_format": "xml"}, "response_format"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities"),
        ({"stream": True, "response_format": "srt"}, "a stream has no timestamps"),
    ],
)
def test_a_bad_request_is_told_its_mistake(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(api, **fields)


def test_speech_synthesis_and_images_are_refused_by_name(api):
    with pytest.raises(openai.APIStatusError, match=r"501.*text2speech"):
        api.audio.speech.create(model="whisper", input="Hello", voice="alloy")
    with pytest.raises(openai.APIStatusError, match=r"501.*image_generation"):
        api.images.generate(model="whisper", prompt="A cat")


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


def test_the_model_is_not_ready_while_its_process_is_dead(server, api):
    def ready():
        return server.http.get("/v2/models/whisper/ready").is_success

    seen = len(server.lines)
    os.kill(int(re.search(r"process (\d+)", server.wait_for("is running in process"))[1]), signal.SIGKILL)
    eventually(lambda: not ready())
    server.wait_for("is running in process", after=seen)
    assert ready()
    assert transcribe(api).text == TRANSCRIPT
