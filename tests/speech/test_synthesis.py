"""A real Piper voice through the `openai` client. Piper says what is right, and Whisper listens."""

import base64
import io
import json
import re
import wave
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from tensorgate.backends.speech import sound
from tests.support import buckets
from tests.support.hub_models import FIRST_PULL_S, WHISPER, openai_client, pulled
from tests.support.language import metrics
from tests.support.server import eventually, serve
from tests.support.voices import LJSPEECH, said_by_piper, samples_of, write_noiseless, write_toy

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TEXT = "The train leaves in the morning. Please bring your ticket."
LONG = "This is one of very many sentences. " * 110


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    (version := tmp_path_factory.mktemp("steady") / "1").mkdir()
    return write_noiseless(version / "voice.onnx")


@pytest.fixture(scope="module")
def server(voice):
    with serve(f"steady={voice.parents[1]}", f"lj={LJSPEECH}", f"whisper={pulled(WHISPER)}") as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


def speak(api, text=TEXT, **fields):
    return api.audio.speech.create(**{"model": "steady", "input": text, "voice": "alloy"} | fields)


def test_whisper_reads_the_speech_back(api):
    reply = speak(api)  # with its noise, the voice now and then swallows a word
    assert reply.response.headers["content-type"] == "audio/mpeg"
    heard = api.audio.transcriptions.create(model="whisper", file=reply.content, language="en").text
    assert {"train", "morning", "please", "bring", "ticket"} <= set(re.findall(r"\w+", heard.lower()))


def test_a_voice_is_served_from_the_hub(api):
    assert np.abs(samples_of(speak(api, "Hello.", model="lj", response_format="wav").content)).max() > 1000


def test_the_samples_are_pipers_also_beside_other_requests(api, voice):
    texts = [TEXT, "Good night. Sleep well!"]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda text: speak(api, text, response_format="wav").content, texts))
    for text, reply in zip(texts, replies, strict=True):
        np.testing.assert_allclose(samples_of(reply), said_by_piper(voice, text), atol=4)


def test_every_format_holds_the_same_speech(api):
    def say(kind):
        return speak(api, "Yes. No.", response_format=kind)

    def loudness(samples):
        return abs(samples[: len(wav) // 1600 * 1600]).reshape(-1, 1600).mean(axis=1)

    wav = sound.decode(say("wav").content)
    assert len(say("pcm").content) / 2 / 24_000 == pytest.approx(len(wav) / sound.RATE, abs=0.001)
    for kind, media_type in {"mp3": "mpeg", "opus": "ogg", "aac": "aac", "flac": "flac"}.items():
        samples = sound.decode((reply := say(kind)).content)
        assert reply.response.headers["content-type"] == f"audio/{media_type}"
        assert 0 <= len(samples) - len(wav) < 0.15 * sound.RATE
        assert loudness(samples).mean() == pytest.approx(loudness(wav).mean(), rel=0.1)


def test_speed_divides_the_length(api):
    slow, usual, fast = (
        len(speak(api, "Good night.", speed=s, response_format="pcm").content) for s in (0.5, 1, 2)
    )
    assert (slow / usual, fast / usual) == pytest.approx((2, 0.5), rel=0.1)


def test_events_carry_the_same_file_and_a_whole_file_states_its_length(api):
    def say(**fields):
        return speak(api, "Yes. No.", response_format="wav", **fields)

    lines = say(stream_format="sse").text.split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    joined = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert joined == say().content
    assert (deltas[0]["type"], done["type"]) == ("speech.audio.delta", "speech.audio.done")
    with wave.open(io.BytesIO(say(extra_body={"stream": False}).content)) as whole:
        assert whole.getnframes() == len(samples_of(joined))


def test_audio_comes_before_the_rest_is_made_and_the_work_ends_when_the_client_leaves(server, api):
    def runs():
        """The voice's process reports them once a second. Other tests add only a few to this voice's."""
        return metrics(server, "lj")["batch_rows_count"]

    bulky = {"response_format": "pcm", "speed": 0.25}  # so the sockets hold only a dozen sentences
    stream = api.audio.speech.with_streaming_response.create(model="lj", input=LONG, voice="ash", **bulky)
    with stream as reply:
        assert next(reply.iter_bytes())
    eventually(lambda: metrics(server, "lj")["requests_in_flight"] == 0)
    reported = runs()
    assert speak(api, "Hello.", model="lj").content
    eventually(lambda: runs() > reported)
    assert runs() < 55


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": ""}, "input is empty"),
        ({"input": "a" * 4097}, "the limit is 4096"),
        ({"instructions": "Whisper it."}, "`instructions` is not supported"),
        ({"voice": {"id": "voice_1"}}, "expected one of default, ljspeech"),
        ({"voice": "eve", "stream_format": "sse"}, "no voice 'eve'"),
        ({"speed": 5}, "expected 0.25 to 4"),
        ({"response_format": "ogg"}, "response_format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_its_mistake(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        speak(api, **fields)


def test_workers_share_a_voice_from_a_bucket_under_a_key_and_a_queue_limit(tmp_path):
    file = write_toy(tmp_path / "toy.onnx")
    (key := tmp_path / "key").write_text("secret")
    body = {"model": "toy", "input": TEXT, "response_format": "wav"}
    with buckets.moto() as port:
        store = buckets.S3(port, "voices")
        for each in tmp_path.glob("toy.*"):
            store.put(each.name, each.read_bytes())
        account = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        env = buckets.environment(S3_ENDPOINT=f"http://127.0.0.1:{port}", **account)
        flags = ["--workers", 2, "--api-key-file", key, "--max-queue", 1]
        with serve("s3://voices/toy.onnx", *flags, env=env) as server:
            assert server.http.post("/v1/audio/speech", json=body).status_code == 401
            server.http.headers["authorization"] = "Bearer secret"
            reply = server.http.post("/v1/audio/speech", json=body)
            np.testing.assert_array_equal(samples_of(reply.content), said_by_piper(file, TEXT))
            unread = body | {"input": "777777. " * 512, "speed": 0.25}  # far more than sockets hold
            with server.http.stream("POST", "/v1/audio/speech", json=unread):
                assert (
                    server.http.post("/v1/audio/speech", json=body).status_code
                    == httpx.codes.TOO_MANY_REQUESTS
                )
