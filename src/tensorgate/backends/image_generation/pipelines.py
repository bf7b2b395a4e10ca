"""A diffusion model as OpenVINO GenAI runs it."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from PIL import Image

from tensorgate.backends.failures import run_failure
from tensorgate.backends.image_generation import pictures, shifting
from tensorgate.backends.image_generation.adapters import Adapters, Blend
from tensorgate.backends.image_generation.blending import FORGETFUL, LastBlend
from tensorgate.backends.image_generation.folder import MODES, SCHEDULER_FILE, DiffusionFolder, Mode
from tensorgate.backends.image_generation.limits import MIN_SIDE, Limits
from tensorgate.backends.image_generation.noise import NOISES, MaskNoise, TorchNoise
from tensorgate.backends.image_generation.safety import SafetyChecker
from tensorgate.config.generative import ImageOptions
from tensorgate.core.decoding.pictures import Picture
from tensorgate.core.tasks.images import GeneratedImage, ImageRequest
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument

_KINDS: Mapping[Mode, Any] = dict(
    zip(MODES, (genai.Text2ImagePipeline, genai.Image2ImagePipeline, genai.InpaintingPipeline), strict=True)
)


class Pipelines:
    """One pipeline for each mode of the model. They share its weights, and draw one picture at a time."""

    def __init__(
        self, folder: DiffusionFolder, options: ImageOptions, device: str, properties: Mapping[str, Any]
    ) -> None:
        if len(devices := device.split()) not in (1, 3):
            raise ConfigError(
                f"the device is {device!r}; name one, or three: for text, denoising and the VAE"
            )
        *others, widest = modes = folder.family.modes
        self._folder = folder
        self.adapters = Adapters(folder.path, options)
        with folder.as_genai_reads() as path:
            pipeline = _KINDS[widest](path)

            def by_mode() -> dict[Mode, Any]:
                return {mode: _KINDS[mode](pipeline) for mode in others} | {widest: pipeline}

            self._limits = {
                mode: Limits(folder, options, mode, each.get_generation_config())
                for mode, each in by_mode().items()
            }
            if size := (limits := self._limits[widest]).fixed_size:
                pipeline.reshape(1, *size[::-1], limits.guidance)
            pipeline.compile(*devices, **properties, **self.adapters.properties({}))
            self._by_mode = by_mode()  # again, since each has a copy of the networks as they were
            for each in self._by_mode.values():  # a copy of FLUX or Stable Diffusion 3 has none, and crashes
                each.set_scheduler(genai.Scheduler.from_config(path / SCHEDULER_FILE))
        self._noises = dict.fromkeys(modes, NOISES.get(folder.family_name, TorchNoise))
        self._last_blend = None
        if modes == MODES:  # it was not trained for masks
            self._noises["inpainting"] = MaskNoise
            if folder.scheduler["_class_name"] in FORGETFUL:
                self._last_blend = LastBlend(folder.path, devices[-1], properties)
        self._checker = None
        if options.safety_checker and (kind := folder.components.get("safety_checker")):
            self._checker = SafetyChecker(folder.path, kind, devices[-1], properties)
        if self.adapters.loaded:
            self._check_adapters(modes[0])

    def check(self, request: ImageRequest) -> None:
        """Refuse at once all that can be told without decoding a picture. Any thread may call it."""
        # A picture without a mask may turn out to have transparent parts.
        limits = self._limits_of(MODES[0] if request.image is None else MODES[-1])
        limits.count(request)
        try:
            limits.settings(request)
        except InvalidArgument:
            if request.image is None or request.mask is not None or MODES[1] not in self._limits:
                raise
            self._limits[MODES[1]].settings(request)
        self.adapters.blend(request.adapter, request.lora_alphas or {})
        if request.mask is not None:
            Picture(request.mask, "the mask")
        source = None if request.image is None else Picture(request.image, "the image").stored_size
        try:
            limits.size(request, source and source[::-1])  # it may be stored on its side
        except InvalidArgument:
            limits.size(request, source)

    def draw(self, request: ImageRequest, stops: Callable[[], bool]) -> Iterator[GeneratedImage]:
        """`stops` is asked after each step, on another thread. It ends the pictures early."""
        sources = [] if request.image is None else pictures.read_sources(request.image, request.mask)
        limits, pipeline = self._limits_of(mode := MODES[len(sources)]), self._by_mode[mode]
        width, height = size = limits.size(request, sources[0].size if sources else None)
        settings = limits.settings(request) | {"width": width, "height": height}
        settings |= self.adapters.properties(self.adapters.blend(request.adapter, request.lora_alphas or {}))
        if shifting.is_miscalculated(self._folder):
            pipeline.set_scheduler(shifting.scheduler_for(self._folder, size))
        prompt = settings.pop("prompt")
        inputs = [ov.Tensor(pictures.as_batch(each, size)) for each in sources]
        latest: deque[Array] = deque(maxlen=1)

        def after_step(_step: int, _steps: int, latents: ov.Tensor) -> bool:
            latest.append(latents.data.copy())
            return stops()

        for seed, noise in _noises(request, limits.count(request), self._noises[mode]):
            try:
                drawn = pipeline.generate(prompt, *inputs, generator=noise, callback=after_step, **settings)
                if stops():
                    return
                if self._last_blend and mode == "inpainting" and seed is not None:  # with none, it is OVMS's
                    latents = self._last_blend.blended(latest[0], inputs[0].data, inputs[1].data, seed)
                    drawn = pipeline.decode(ov.Tensor(latents))
            except (RuntimeError, MemoryError) as error:
                raise run_failure(error) from None
            picture = Image.fromarray(drawn.data[0])
            if blocked := bool(self._checker and self._checker.blocks(picture)):
                picture = Image.new("RGB", size)
            file = pictures.encoded(picture, request.format, request.quality)
            yield GeneratedImage(file, width, height, seed, blocked)

    def _limits_of(self, mode: Mode) -> Limits:
        if mode not in self._limits:
            raise InvalidArgument(f"this model does no {mode}, only {' and '.join(self._limits)}")
        return self._limits[mode]

    def _check_adapters(self, mode: Mode) -> None:
        """GenAI passes over the weights of an adapter that was made for another model."""
        limits = self._limits[mode]
        width, height = limits.fixed_size or (2 * MIN_SIDE, 2 * MIN_SIDE)
        white = [ov.Tensor(np.full((1, height, width, 3), 255, np.uint8))] * MODES.index(mode)
        small = {"width": width, "height": height, "num_inference_steps": 2, "rng_seed": 0}

        def drawn(blend: Blend) -> Array:
            settings = small | self.adapters.properties(blend) | {"guidance_scale": limits.guidance}
            return np.array(self._by_mode[mode].generate("a", *white, **settings).data)

        plain = drawn({})
        for alias in self.adapters.loaded:
            if np.array_equal(drawn({alias: 1.0}), plain):
                raise ConfigError(
                    f"the LoRA adapter {alias!r} changes nothing; it must be made for this model"
                )


def _noises(
    request: ImageRequest, count: int, kind: type[TorchNoise]
) -> list[tuple[int | None, genai.Generator]]:
    """For each picture, its seed and the source of its noise."""
    if request.rng_seed is not None:
        return [(None, genai.CppStdGenerator(request.rng_seed % 2**32))] * count
    first = secrets.randbits(31) if request.seed is None else request.seed
    return [(seed, kind(seed)) for seed in range(first, first + count)]
