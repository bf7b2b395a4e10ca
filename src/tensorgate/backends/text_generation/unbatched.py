"""A vision-language model's generations that have a repetition penalty, which run beside the batch.

GenAI's batch is given such a prompt as embeddings alone, so its penalty would miss the prompt's tokens.
GenAI's stateful pipeline keeps them.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any

import openvino_genai as genai

from tensorgate.backends.failures import one_line
from tensorgate.backends.text_generation.batching import VisionPrompt
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.errors import Internal


class UnbatchedVision:
    """It runs one generation at a time, on a thread. Its pipeline is opened on first use."""

    def __init__(self, open_pipeline: Callable[[], Any]) -> None:
        self._pipeline = cache(open_pipeline)
        self._slot = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)

    @contextmanager
    def running(self, generation: Generation, config: Any, prompt: VisionPrompt) -> Iterator[None]:
        prompt.limit(config)
        task = asyncio.create_task(self._run(generation, config, prompt))
        try:
            yield
        finally:
            task.cancel()

    async def _run(self, generation: Generation, config: Any, prompt: VisionPrompt) -> None:
        streamer, [choice], decoding = _Streamer(), generation.choices, generation.decoding

        def generate() -> int:
            try:
                result = self._pipeline().generate(prompt.text, prompt.pictures, config, streamer)
                return int(result.perf_metrics.get_num_input_tokens())
            finally:
                streamer.put(None)

        try:
            async with self._slot:
                generation.started = monotonic()
                prompt_tokens = self._thread.submit(generate)
                generation.report()
                while (token := await streamer.tokens.get()) is not None:
                    choice.add(token, 0.0)
                    if token in decoding.end_tokens or choice.generated == decoding.max_new_tokens:
                        choice.end("stop" if token in decoding.end_tokens else "length")
                    if choice.finish:
                        break
                    generation.report()
                # The loop waits for the last step, as no request may end before its prompt is counted.
                streamer.abandoned.set()
                generation.correct_prompt(prompt_tokens.result())
                choice.end("length")
        except Exception as error:
            generation.error = Internal(f"the model failed: {one_line(error)}")
        finally:
            streamer.abandoned.set()
        generation.report()


class _Streamer(genai.StreamerBase):  # type: ignore[misc]
    """Passes tokens from the pipeline's thread to the event loop. None follows the last."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: asyncio.Queue[int | None] = asyncio.Queue()
        self.abandoned = threading.Event()
        self._loop = asyncio.get_running_loop()

    def put(self, token: int | None) -> None:
        if not self.abandoned.is_set():
            self._loop.call_soon_threadsafe(self.tokens.put_nowait, token)

    def write(self, tokens: int | list[int]) -> Any:
        for token in tokens if isinstance(tokens, list) else [tokens]:
            self.put(token)
        return genai.StreamingStatus.STOP if self.abandoned.is_set() else genai.StreamingStatus.RUNNING

    def end(self) -> None:
        """GenAI does not call this if it fails, so `put` marks the end."""
