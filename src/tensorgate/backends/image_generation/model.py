"""A diffusion model in its own process."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import monotonic, process_time

from tensorgate.backends import Context
from tensorgate.backends.failures import one_line
from tensorgate.backends.image_generation.folder import DiffusionFolder
from tensorgate.backends.image_generation.pipelines import Pipelines
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks.images import GENERATE_IMAGES, GeneratedImage, ImageRequest
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

_PROGRESS_CPU_S = 1.0
"""A step has no loops, so one that keeps computing will end, though on a CPU that can take minutes."""


class ImageModel(Servable):
    """A diffusion model with a queue. It takes one request at a time, in the order of arrival.

    It must be called on one event loop. Closing a stream stops the work after the step that is running.
    """

    def __init__(self, path: Path, context: Context) -> None:
        spec, options = context.spec, context.options
        folder = DiffusionFolder(path, options.scheduler)
        properties = {"EXECUTION_MODE_HINT": "ACCURACY"} if spec.full_precision else {}
        if set(spec.device.upper().split()) == {"CPU"}:
            properties |= {"ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": str(context.threads)}
        try:
            self._pipelines = Pipelines(folder, options, spec.device, properties | spec.openvino.properties())
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"OpenVINO cannot load {str(path)!r}: {one_line(error)}") from None
        if "safety_checker" in folder.components and not options.safety_checker:
            log.warning("%r has a safety checker, which is turned off", spec.name)
        info = {
            "pipeline": folder.pipeline,
            "scheduler": folder.scheduler["_class_name"],
            "modes": ", ".join(folder.family.modes),
            "adapters": dict.fromkeys(self._pipelines.adapters.blends, "LoRA"),
        }
        self._description = replace(Description.of_tasks(GENERATE_IMAGES.name, GENERATE_IMAGES), info=info)
        self._admission = Admission(context.stats, spec.queue, slots=1)
        self._slot = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._drawing = False
        self._note_progress()

    @property
    def description(self) -> Description:
        return self._description

    def busy_s(self) -> float:
        """Since the last sign of progress."""
        if process_time() - self._progress_cpu > _PROGRESS_CPU_S:
            self._note_progress()
        return monotonic() - self._progress_at if self._drawing else 0.0

    async def infer(self, request: ImageRequest, call: Call) -> GeneratedImage:
        return [each async for each in self.stream(request, call)][-1]

    async def stream(self, request: ImageRequest, call: Call) -> AsyncGenerator[GeneratedImage]:
        self._pipelines.check(request)
        made: asyncio.Queue[GeneratedImage | None] = asyncio.Queue()
        with self._admission.admit(request, call) as ticket:
            # A task of its own, so that a client that reads slowly holds up no other.
            work = asyncio.create_task(self._run(request, ticket.running, made.put_nowait))
            work.add_done_callback(lambda _: made.put_nowait(None))
            try:
                while picture := await made.get():
                    yield picture
                work.result()
            finally:
                work.cancel()

    async def _run(
        self, request: ImageRequest, running: Callable[[], None], emit: Callable[[GeneratedImage], None]
    ) -> None:
        abandoned = threading.Event()

        def stops() -> bool:
            self._note_progress()
            return abandoned.is_set()

        def next_picture() -> GeneratedImage | None:
            self._note_progress()
            self._drawing = True
            try:
                return next(pictures, None)
            finally:
                self._drawing = False

        pictures = self._pipelines.draw(request, stops)
        try:
            async with self._slot:
                running()
                while picture := await asyncio.wrap_future(self._thread.submit(next_picture)):
                    running()
                    emit(picture)
        finally:
            abandoned.set()

    def _note_progress(self) -> None:
        self._progress_at, self._progress_cpu = monotonic(), process_time()
