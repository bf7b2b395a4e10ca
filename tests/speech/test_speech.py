"""Whisper through the `openai` client. The two answers below are those of Transformers 4.48."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tensorgate.backends.speech import sound
from tests.support.hub_models import FIRST_PULL_S, WHISPER, openai_client, pulled
from tests.support.language import metrics
from tests.support.server import eventually, serve
from tests.support.sounds import SAMPLES, SPANISH, encoded

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TRANSCRIPT = "buenos días. tengo una casa y un perro. Muchas gracias."
TRANSLATION = "good news. I have a house for a but, thank you."
WINDOW = np.pad(SAMPLES, (0, 30 * sound.RATE - len(SAMPLES)))


@pytest.fixture(scope="module")
def server():
    with serve(f"whisper={pulled(WHISPER)}") as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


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


def test_an_abandoned_recording_gives_up_its_slot_and_spoils_no_other(server, api):
    with transcribe(api, encoded(np.tile(WINDOW, 100), codec="pcm_u8"), stream=True) as pieces:
        next(pieces)
        eventually(lambda: metrics(server, "whisper")["requests_in_flight"] == 1)
    assert transcribe(api).text == TRANSCRIPT
    eventually(lambda: metrics(server, "whisper")["requests_in_flight"] == 0)
    assert metrics(server, "whisper")["inference_seconds_sum"] > 0
    assert metrics(server, "whisper")["queue_seconds_count"] > 0


def test_a_seed_repeats_a_sampled_transcript(api):
    first, again, other = (
        transcribe(api, temperature=1, extra_body={"seed": seed}).text for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    "field",
    [
        {"include": ["logprobs"]},
        {"keywords": ["casa"]},
        {"languages": ["es", "fr"]},
        {"known_speaker_names": ["Ana"]},
        {"known_speaker_references": ["data:audio/wav;base64,"]},
        {"chunking_strategy": {"type": "server_vad"}},
        {"to_language": "de"},
        {"top_p": 0.5},
        {"timestamp_granularities": ["word"], "response_format": "srt"},
    ],
    ids=str,
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(api, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(api, extra_body=field)
    assert refusal.value.param == next(iter(field))


def test_fields_that_ask_for_nothing_pass(api):
    assert transcribe(api, chunking_strategy="auto", include=[], extra_body={"top_p": 1.0}).text == TRANSCRIPT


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


def test_a_second_file_is_refused_and_not_dropped(server):
    files = [("file", (name, b"sound")) for name in ("a.wav", "b.wav")]
    reply = server.http.post("/v1/audio/transcriptions", data={"model": "any"}, files=files)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    assert "2 files" in reply.json()["error"]["message"]


def test_a_prompt_that_is_not_utf8_is_refused_and_not_altered(server):
    files = {"file": ("a.wav", b"sound"), "prompt": (None, "café".encode("latin-1"))}
    reply = server.http.post("/v1/audio/transcriptions", data={"model": "any"}, files=files)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")


def test_a_model_that_cannot_speak_says_what_it_can_do(api):
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        api.audio.speech.create(model="whisper", input="Hello", voice="alloy")


def test_a_call_waits_for_a_process_that_is_being_restarted(server, api):
    seen = len(server.lines)
    os.kill(int(re.search(r"process (\d+)", server.wait_for("is running in process"))[1]), signal.SIGKILL)
    server.wait_for("restarting it", after=seen)
    assert transcribe(api).text == TRANSCRIPT
    assert server.http.get("/v2/models/whisper/ready").is_success
