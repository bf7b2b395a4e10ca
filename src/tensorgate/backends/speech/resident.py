"""A Whisper model in its own process. It takes one recording at a time, in the order of arrival."""

import asyncio
import secrets
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import openvino_genai as genai

from tensorgate.backends.failures import one_line
from tensorgate.backends.speech import sound
from tensorgate.backends.text_generation.native import LOWEST_TEMPERATURE
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.tasks.speech import Recording, Span, Transcript
from tensorgate.errors import ConfigError, InvalidArgument, brief
from tensorgate.isolation.resident import Resident

PROMPT_TOKENS = 223
"""Whisper was trained on prompts up to this long, and keeps the end of a longer one."""
_FEWEST_SAMPLES = 400
"""One window of the spectrogram."""


class SpeechResident(Resident):
    def __init__(self, spec: GenerativeSpec, path: Path, threads: int) -> None:
        properties: dict[str, Any] = {"EXECUTION_MODE_HINT": "ACCURACY"} if spec.full_precision else {}
        if spec.device.upper() == "CPU":
            properties |= {"ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": str(threads)}
        try:
            settings = genai.WhisperGenerationConfig(path / "generation_config.json")
            self._times_words = spec.speech.enable_word_timestamps and bool(settings.alignment_heads)
            self._pipeline = genai.WhisperPipeline(
                path, spec.device, word_timestamps=self._times_words, **properties | spec.plugin_config
            )
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"OpenVINO GenAI cannot load {str(path)!r}: {one_line(error)}") from None
        self._multilingual = settings.is_multilingual
        known = settings.lang_to_id if self._multilingual else ["en"]
        self._languages = sorted(token.strip("<|>") for token in known)
        self._thread = ThreadPoolExecutor(1)
        self._progressed: float | None = None
        self._seconds = 0.0

    async def transcribe(self, recording: Recording) -> AsyncGenerator[str | Transcript]:
        self._check(recording)
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def on_text(piece: str) -> Any:
            self._progressed = monotonic()
            loop.call_soon_threadsafe(pieces.put_nowait, piece)
            return genai.StreamingStatus.CANCEL if abandoned.is_set() else genai.StreamingStatus.RUNNING

        work = loop.run_in_executor(self._thread, self._watched, recording, on_text)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            begun = False
            while (piece := await pieces.get()) is not None:
                if piece := piece if begun else piece.lstrip():
                    begun = True
                    yield piece
            yield work.result()
        finally:
            abandoned.set()
            work.cancel()

    def busy_s(self) -> float:
        """A whole recording is analysed before its first word comes, so its length is allowed on top."""
        return max(0, monotonic() - since - self._seconds) if (since := self._progressed) else 0.0

    def _check(self, recording: Recording) -> None:
        if recording.language not in (None, *self._languages):
            raise InvalidArgument(
                f"language is {brief(recording.language)}; expected one of {', '.join(self._languages)}"
            )
        if recording.translate and not self._multilingual:
            raise InvalidArgument("this model knows only English, so it cannot translate")
        if recording.words and not self._times_words:
            raise InvalidArgument(
                "this model cannot time words; it needs enable_word_timestamps in its graph, "
                "and alignment_heads in its generation_config.json"
            )

    def _watched(self, recording: Recording, on_text: Callable[[str], Any]) -> Transcript:
        self._progressed, self._seconds = monotonic(), 0.0
        try:
            return self._run(recording, on_text)
        finally:
            self._progressed = None

    def _run(self, recording: Recording, on_text: Callable[[str], Any]) -> Transcript:
        samples = sound.decode(recording.audio)
        self._seconds = seconds = len(samples) / sound.RATE
        if len(samples) < _FEWEST_SAMPLES:
            samples = np.pad(samples, (0, _FEWEST_SAMPLES))
        found = self._pipeline.generate(samples, self._config(recording), on_text)

        def span(text: str, timed: Any) -> Span:
            # The model may place a time in the silence that pads the recording. No end means the very end.
            start, end = (
                min(time if time >= 0 else seconds, seconds) for time in (timed.start_ts, timed.end_ts)
            )
            return Span(text, round(start, 2), round(end, 2))

        return Transcript(
            found.texts[0].lstrip(),
            found.language,
            seconds,
            [span(chunk.text, chunk) for chunk in found.chunks or ()],
            [span(word.word.strip(), word) for word in found.words or ()],
        )

    def _config(self, recording: Recording) -> Any:
        config = self._pipeline.get_generation_config()
        config.return_timestamps, config.word_timestamps = recording.segments, recording.words
        if self._multilingual:
            config.task = "translate" if recording.translate else "transcribe"
            config.language = recording.language and f"<|{recording.language}|>"
        if recording.temperature >= LOWEST_TEMPERATURE:
            config.do_sample, config.temperature = True, recording.temperature
            config.rng_seed = secrets.randbits(32)
        if prompt := recording.prompt.strip():
            config.initial_prompt = self._end_of(prompt)
        return config

    def _end_of(self, prompt: str) -> str:
        tokenizer = self._pipeline.get_tokenizer()
        prompt = prompt[-16 * PROMPT_TOKENS :]
        tokens = tokenizer.encode(prompt, add_special_tokens=False).input_ids.data[0].tolist()
        return prompt if len(tokens) <= PROMPT_TOKENS else str(tokenizer.decode(tokens[-PROMPT_TOKENS:]))
