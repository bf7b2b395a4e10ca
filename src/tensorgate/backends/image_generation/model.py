"""A diffusion model in its own process."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from time import process_time

from tensorgate.backends import Context
from tensorgate.backends.devices import openvino_properties
from tensorgate.backends.failures import one_line
from tensorgate.backends.image_generation.folder import DiffusionFolder
from tensorgate.backends.image_generation.pipelines import Pipelines
from tensorgate.backends.serial import SerialModel
from tensorgate.core.servable import Description
from tensorgate.core.tasks.images import GENERATE_IMAGES, GeneratedImage, ImageRequest
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

_PROGRESS_CPU_S = 1.0
"""A step has no loops, so one that keeps computing will end, though on a CPU that can take minutes."""


class ImageModel(SerialModel[ImageRequest, GeneratedImage]):
    """A diffusion model with a queue. A stream has each picture as soon as that is made."""

    def __init__(self, path: Path, context: Context) -> None:
        super().__init__(context)
        spec, options = context.spec, context.options
        folder = DiffusionFolder(path, options.scheduler)
        try:
            self._pipelines = Pipelines(
                folder, options, spec.device, openvino_properties(spec, context.threads)
            )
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

    @property
    def description(self) -> Description:
        return self._description

    def check(self, request: ImageRequest) -> None:
        self._pipelines.check(request)

    def steps(self, request: ImageRequest, stops: Callable[[], bool]) -> Iterator[GeneratedImage]:
        return self._pipelines.draw(request, stops)

    def note_progress(self) -> None:
        super().note_progress()
        self._progress_cpu = process_time()

    def busy_s(self) -> float:
        if process_time() - self._progress_cpu > _PROGRESS_CPU_S:
            self.note_progress()
        return super().busy_s()
