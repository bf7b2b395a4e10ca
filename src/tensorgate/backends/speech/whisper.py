"""Whisper's decoding, on plain OpenVINO: 30-second windows, each beginning at the last one's last timestamp.

It follows Transformers' `generate`. OpenVINO GenAI's pipeline gives none of a segment's scores.
"""

import zlib
from collections.abc import Generator, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import openvino as ov
import openvino_genai as genai
from msgspec.structs import replace

from tensorgate.backends.huggingface import ENCODER_GRAPH, read_object
from tensorgate.backends.huggingface.vocabulary import Vocabulary
from tensorgate.backends.speech import alignment, sound
from tensorgate.backends.text_generation import stepwise
from tensorgate.backends.text_generation.pipeline import as_genai_reads
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.tasks.generation import Json, Sampling
from tensorgate.core.tasks.speech import Recording, Segment, Transcript, Word
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument, brief

WINDOW = 3000
"""In frames, which are hundredths of a second. A timestamp counts pairs of them."""
PROMPT_TOKENS = 223
"""Whisper was trained on prompts up to this long, and keeps the end of a longer one."""

_FEATURES = {"sampling_rate": sound.RATE, "n_fft": 400, "hop_length": 160, "chunk_length": 30, "dither": 0}
_LANGUAGE_NAMES = """
    english chinese german spanish russian korean french japanese portuguese turkish polish catalan dutch
    arabic swedish italian indonesian hindi finnish vietnamese hebrew ukrainian greek malay czech romanian
    danish hungarian tamil norwegian thai urdu croatian bulgarian lithuanian latin maori malayalam welsh
    slovak telugu persian latvian bengali serbian azerbaijani slovenian kannada estonian macedonian breton
    basque icelandic armenian nepali mongolian bosnian kazakh albanian swahili galician marathi punjabi
    sinhala khmer shona yoruba somali afrikaans occitan georgian belarusian tajik sindhi gujarati amharic
    yiddish lao uzbek faroese haitian pashto turkmen nynorsk maltese sanskrit luxembourgish myanmar tibetan
    tagalog malagasy assamese tatar hawaiian lingala hausa bashkir javanese sundanese cantonese
"""
"""In the order of their tokens. A fine-tuned model's folder often has its language by name."""


class WhisperConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What config.json and generation_config.json say of Whisper alone."""

    decoder_start_token_id: int
    no_timestamps_token_id: int
    prev_sot_token_id: int | None = None
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: list[tuple[int, int | None]] = []
    return_timestamps: bool = False
    max_initial_timestamp_index: int = WINDOW
    no_speech_threshold: float = 1
    logprob_threshold: float = 0
    alignment_heads: list[tuple[int, int]] = []
    num_mel_bins: int = 80
    median_filter_width: int = 7
    max_target_positions: int = 448


class Whisper:
    """A Whisper model that optimum-intel exported. It transcribes one recording at a time."""

    def __init__(self, path: Path, device: str, properties: Json, times_words: bool) -> None:
        self._decoding = replace(Decoding.of(path), do_sample=False)
        if self._decoding.num_beams > 1 or self._decoding.stop_strings or not self._decoding.eos_token_id:
            raise ConfigError(
                "Whisper's generation_config.json needs eos_token_id, and no num_beams or stop_strings"
            )
        features = read_object(path / "processor_config.json").get("feature_extractor")
        features = features or read_object(path / "preprocessor_config.json")
        for name, usual in (_FEATURES | {"do_normalize": False, "padding_value": 0}).items():
            if features.get(name, usual) != usual:
                raise ConfigError(
                    f"the feature extractor's {name} is {features[name]}; only {usual} is supported"
                )
        given: Json = read_object(path / "config.json") | {"forced_decoder_ids": []}
        given |= read_object(path / "generation_config.json")
        try:
            self._settings = settings = msgspec.convert(given, WhisperConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(f"Whisper's generation_config.json cannot be used: {error}") from None
        self._first_time, self._end = settings.no_timestamps_token_id + 1, self._decoding.eos_token_id[0]
        known = settings.lang_to_id if settings.is_multilingual else {}
        self._languages = {token.strip("<|>"): number for token, number in known.items()}
        self._skips_silence = settings.no_speech_threshold < 1
        self._language = self._own_language()

        core = ov.Core()
        self._encoder = core.compile_model(path / ENCODER_GRAPH, device, properties)
        decoder = core.read_model(path / "openvino_decoder_model.xml")
        self._times_words = times_words and alignment.expose_attention(decoder, settings.alignment_heads)
        self._decoder = core.compile_model(decoder, device, properties)
        with as_genai_reads(path) as folder:
            self._vocabulary = Vocabulary(genai.Tokenizer(folder), path)

    def check(self, recording: Recording) -> None:
        if recording.language not in (None, *(known := sorted(self._languages) or ["en"])):
            raise InvalidArgument(
                f"language is {brief(recording.language)}; expected one of {', '.join(known)}"
            )
        if recording.translate and not self._languages:
            raise InvalidArgument("this model knows only English, so it cannot translate")
        if recording.words and not self._times_words:
            raise InvalidArgument(
                "this model cannot time words; it needs enable_word_timestamps in its graph, "
                "and alignment_heads in its generation_config.json"
            )

    def transcribe(self, recording: Recording) -> Iterator[bytes | Transcript]:
        """After each short step of the work, the text that it has settled. Last, the transcript."""
        samples = sound.decode(recording.audio)
        seconds = len(samples) / sound.RATE
        features = sound.log_mel(samples, self._settings.num_mel_bins, WINDOW)
        timed = recording.segments or features.shape[1] > WINDOW or self._settings.return_timestamps
        config = self._decoding.under(Sampling(temperature=recording.temperature, seed=recording.seed))
        random, language = np.random.default_rng(config.seed % 2**32), recording.language or self._language
        frames, seek = max(len(samples) // sound.HOP, 1), 0
        segments: list[Segment] = []
        words: list[Word] = []
        while seek < frames:
            yield b""
            window = features[:, seek : seek + WINDOW]
            heard = self._encoder(np.pad(window, ((0, 0), (0, WINDOW - window.shape[1])))[None])[0]
            language = language or self._detect_language(heard)
            prefix = self._prefix(recording, language, timed)
            tokens, mean, silence, attention = yield from self._decode(heard, prefix, config, random, timed)
            spans, length = self._spans(tokens, window.shape[1], timed)
            if silence > self._settings.no_speech_threshold and mean < self._settings.logprob_threshold:
                spans, length = [], window.shape[1]
            text = self._text(tokens).strip().encode()
            scores = seek, recording.temperature, mean, len(text) / len(zlib.compress(text)), silence

            def time(frame: int, seek: int = seek) -> float:
                """The model may place a time in the silence that pads the recording."""
                return round(min((seek + frame) / 100, seconds), 2)

            segments += [Segment(self._text(own), time(a), time(b), own, *scores) for own, a, b in spans]
            kept = [token for own, _, _ in spans for token in own]
            if recording.words:
                spelled = [self._spell([token]) for token in kept]
                width, audible = self._settings.median_filter_width, min(frames - seek, WINDOW)
                found = alignment.words(spelled, attention, audible, width, language)
                words += [Word(word, time(start), time(end)) for word, start, end in found]
            if timed or self._skips_silence:
                yield self._spell(kept)
            seek += length
        whole = "".join(segment.text for segment in segments)
        yield Transcript(whole.lstrip(), language or "en", seconds, segments, words)

    def _spell(self, tokens: list[int]) -> bytes:
        return b"".join(self._vocabulary.spell(token, False).data for token in tokens if token < self._end)

    def _text(self, tokens: list[int]) -> str:
        return self._spell(tokens).decode(errors="replace")

    def _own_language(self) -> str | None:
        """The one that the folder names, which is not then detected."""
        settings = self._settings
        if not self._languages:
            return "en"
        if not settings.language:
            forced = None if settings.task else dict(settings.forced_decoder_ids).get(1)
            return next((code for code, token in self._languages.items() if token == forced), None)
        name = settings.language.lower().strip("<|>")
        in_order = sorted(self._languages, key=self._languages.__getitem__)
        codes = dict(zip(_LANGUAGE_NAMES.split(), in_order, strict=False))
        if (code := codes.get(name, name)) not in self._languages:
            raise ConfigError(
                f"the language in generation_config.json is {brief(name)}; write it as a code, like de"
            )
        return code

    def _detect_language(self, heard: Array) -> str:
        decoder = stepwise.Decoder(self._decoder, encoder_hidden_states=heard)
        logits = decoder.read([self._settings.decoder_start_token_id])[0][-1]
        return max(self._languages, key=lambda code: logits[self._languages[code]])

    def _prefix(self, recording: Recording, language: str, timed: bool) -> list[int]:
        settings, tokens = self._settings, []
        if prompt := recording.prompt.strip()[-16 * PROMPT_TOKENS :]:
            before = self._vocabulary.encode_now(f" {prompt}", False)
            tokens = [settings.prev_sot_token_id or settings.no_timestamps_token_id - 2]
            tokens += [token for token in before if token < self._end][-PROMPT_TOKENS:]
        tokens.append(settings.decoder_start_token_id)
        if self._languages:
            task = "translate" if recording.translate else "transcribe"
            tokens += [self._languages[language], settings.task_to_id[task]]
        return tokens if timed else [*tokens, settings.no_timestamps_token_id]

    def _decode(
        self, heard: Array, prefix: list[int], config: Decoding, random: np.random.Generator, timed: bool
    ) -> Generator[bytes, None, tuple[list[int], float, float, list[Array]]]:
        """A window's tokens, their mean log probability, its chance of no speech, and the attention."""
        settings, tokens = self._settings, list(prefix)
        decoder = stepwise.Decoder(self._decoder, encoder_hidden_states=heard)
        allowed = config.max_new_tokens or config.max_length or WINDOW
        most = min(len(prefix) + allowed, settings.max_target_positions)
        logprobs: list[float] = []
        attention, silence = [], 0.0
        while len(tokens) < most and tokens[-1] not in config.end_tokens:
            logits, *others = decoder.read(tokens)
            if not logprobs:
                at_start = stepwise.log_softmax(logits[prefix.index(settings.decoder_start_token_id)])
                silence = float(np.exp(at_start[settings.no_timestamps_token_id - 1]))
            if self._times_words:
                attention.append(others[-1][:, -1].copy())
            scores = stepwise.constrained(logits[-1], tokens, len(prefix), config)
            if timed:
                self._keep_timestamps_in_order(scores, tokens[len(prefix) :])
            tokens.append(token := stepwise.choose(scores, config, random))
            logprobs.append(float(stepwise.log_softmax(scores)[token]))
            yield b"" if timed or self._skips_silence else self._spell([token])
        written = [token for token in tokens[len(prefix) :] if token not in config.end_tokens]
        return written, float(np.mean(logprobs)), silence, attention

    def _keep_timestamps_in_order(self, scores: Array, written: list[int]) -> None:
        """Timestamps enclose segments and never go back. One must come if together they beat any word."""
        first = self._first_time
        scores[first - 1] = -np.inf
        times = [token for token in written if token >= first]
        if not written:
            scores[:first] = scores[first + self._settings.max_initial_timestamp_index + 1 :] = -np.inf
        elif written[-1] < first:
            scores[first : times[-1] + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= first:
            scores[first:] = -np.inf
        else:
            scores[: self._end] = scores[first : times[-1]] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def _spans(
        self, tokens: list[int], frames: int, timed: bool
    ) -> tuple[list[tuple[list[int], int, int]], int]:
        """A window's whole segments, with their first and last frames, and the frames that are done."""
        times = [2 * (token - self._first_time) for token in tokens]  # negative for text
        cuts = [place for place in range(1, len(tokens)) if min(times[place - 1 : place + 1]) >= 0]
        if not (timed and cuts):
            last = next((time for time in reversed(times) if time >= 0), 0)
            return [(tokens, 0, last or frames)], frames
        finished = times[-2] < 0 <= times[-1]
        edges = [0, *cuts, *[len(tokens)] * finished]
        spans = [(tokens[start:end], times[start], times[end - 1]) for start, end in pairwise(edges)]
        return spans, frames if finished else spans[-1][2] or frames
