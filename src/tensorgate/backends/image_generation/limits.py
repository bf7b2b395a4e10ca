"""Holds a request to the model's limits, and fills in what it leaves open."""

from typing import Any

from tensorgate.backends.image_generation import sdxl, strength, z_image
from tensorgate.backends.image_generation.folder import DiffusionFolder, Mode
from tensorgate.backends.image_generation.pictures import Sides
from tensorgate.config.generative import ImageOptions
from tensorgate.core.tasks.images import ImageRequest
from tensorgate.errors import ConfigError, InvalidArgument

MIN_SIDE = 32


def sides_of(resolution: str) -> Sides:
    width, height = map(int, resolution.split("x"))
    return width, height


class Limits:
    """The limits and defaults of one mode of a model. `usual` is that pipeline's `ImageGenerationConfig`."""

    def __init__(self, folder: DiffusionFolder, options: ImageOptions, mode: Mode, usual: Any) -> None:
        self._folder, self._options, self._mode = folder, options, mode
        self._sizes = [sides_of(each) for each in options.resolution.split()]
        self.fixed_size = self._sizes[0] if len(self._sizes) == 1 else None
        """The one size for which the model is to be compiled."""
        self._largest = sides_of(options.max_resolution)
        self._size = sides_of(options.default_resolution) if options.default_resolution else self.fixed_size
        own = (usual.width, usual.height)
        self.usual_size = self._size or (own if own in self._sizes or not self._sizes else self._sizes[0])
        self._strength, self._length = usual.strength, usual.max_sequence_length
        self._steps = min(
            options.default_num_inference_steps or usual.num_inference_steps, options.max_num_inference_steps
        )
        self.guidance = 1.0 if folder.family.guidance == "none" else usual.guidance_scale
        try:
            if options.guidance_scale is not None:
                self._check_guidance(options.guidance_scale)
                self.guidance = options.guidance_scale
            for size in filter(None, [self._size, *self._sizes]):
                self._check_size(size)
        except InvalidArgument as error:
            raise ConfigError(f"the options do not fit the model: {error}") from None

    def count(self, request: ImageRequest) -> int:
        most, usual = self._options.max_num_images_per_prompt, self._options.num_images_per_prompt
        if (count := request.n or usual) > max(most, usual):
            raise InvalidArgument(f"n is {count}; the limit is {most}, by max_num_images_per_prompt")
        return count

    def size(self, request: ImageRequest, source: Sides | None = None) -> Sides:
        """`source` is the size of the picture to edit."""
        multiple = self._folder.family.side_multiple
        own = source and (source[0] - source[0] % multiple, source[1] - source[1] % multiple)
        width, height = self._size or own or self.usual_size
        self._check_size(size := (request.width or width, request.height or height))
        return size

    def settings(self, request: ImageRequest) -> dict[str, Any]:
        """GenAI's arguments for it, but for the size."""
        guidance = self._guidance_of(request)
        steps = self._steps_of(request)
        settings = self._prompts(request, guidance) | {
            "guidance_scale": z_image.guidance(guidance) if self._folder.is_z_image else guidance,
            "num_inference_steps": steps,
        }
        if request.image is not None:
            settings["num_inference_steps"], settings["strength"] = self._edit_of(request, steps)
        if (length := request.max_sequence_length) and length != self._length:
            if not (longest := None if self.fixed_size else self._folder.family.max_sequence_length):
                raise InvalidArgument("this model's max_sequence_length is fixed; leave it out")
            if length > longest:
                raise InvalidArgument(f"max_sequence_length is {length}; the limit is {longest}")
            if self._folder.is_z_image and length % (multiple := z_image.CAPTION_MULTIPLE):
                raise InvalidArgument(f"max_sequence_length is {length}; it must be a multiple of {multiple}")
            settings["max_sequence_length"] = length
        return settings

    def _guidance_of(self, request: ImageRequest) -> float:
        if (guidance := request.guidance_scale) is None:
            return self.guidance
        self._check_guidance(guidance)
        family, least = self._folder.family, 0 if self._folder.is_z_image else 1
        is_fixed = family.guidance == "contrast" and (self.fixed_size or family.fixed_guidance)
        if is_fixed and (guidance > least) != (self.guidance > least):
            raise InvalidArgument(
                f"the model is compiled for a guidance_scale of {self.guidance:g}; "
                f"stay on that side of {least}, or serve it with another as its option"
            )
        if (
            guidance > 1
            and self._folder.family_name == "QwenImage"
            and "negative_prompt" not in request.prompts
        ):
            raise InvalidArgument(
                "on this model, a guidance_scale above 1 has no effect without a negative_prompt; "
                "add one, which may be empty"
            )
        return guidance

    def _check_guidance(self, guidance: float) -> None:
        if guidance > 1 and self._folder.family.guidance == "none":
            raise InvalidArgument(
                f"guidance_scale is {guidance:g}, but this model is distilled to run without guidance; "
                "leave it out, or set it to 0 or 1"
            )

    def _edit_of(self, request: ImageRequest, steps: int) -> tuple[int, float]:
        """The steps and the strength."""
        share, family = (
            self._strength if request.strength is None else request.strength,
            self._folder.family_name,
        )
        if share < 1 and family == "FluxFill":  # GenAI would still start from pure noise
            raise InvalidArgument("this model takes only a strength of 1; leave it out")
        rescales = family == "LatentConsistencyModel" and self._mode == "image to image"
        return strength.for_genai(self._folder.scheduler, steps, share, rescales)

    def _steps_of(self, request: ImageRequest) -> int:
        steps, scheduler = request.steps or self._steps, self._folder.scheduler
        if steps > (most := self._options.max_num_inference_steps):
            raise InvalidArgument(
                f"num_inference_steps is {steps}; the limit is {most}, by max_num_inference_steps"
            )
        # Outside these, GenAI reads past the ends of its tables.
        name, trained = scheduler["_class_name"], scheduler.get("num_train_timesteps", 1000)
        least = 2 if name == "PNDMScheduler" else 1
        most = scheduler.get("original_inference_steps", 50) if name == "LCMScheduler" else trained - 1
        if not least <= steps <= most:
            raise InvalidArgument(
                f"num_inference_steps is {steps}; the model's {name} takes {least} to {most}"
            )
        return steps

    def _prompts(self, request: ImageRequest, guidance: float) -> dict[str, Any]:
        known = ("prompt", *self._folder.family.prompts)
        usable = [name for name in known if guidance > 1 or not name.startswith("negative")]
        for name, text in request.prompts.items():
            if text and name not in known:
                raise InvalidArgument(f"this model reads no {name}, only {', '.join(known)}")
            if text and name not in usable:
                raise InvalidArgument(f"{name} has no effect unless guidance_scale is above 1")
        # As in Diffusers, a blank one for a further text encoder stands for that of the first.
        given = {
            name: text for name, text in request.prompts.items() if text or not name.endswith(("_2", "_3"))
        }
        prompts = {name: text for name, text in given.items() if name in usable}
        return sdxl.crossed(prompts) if self._folder.is_xl else prompts

    def _check_size(self, size: Sides) -> None:
        (width, height), multiple = size, self._folder.family.side_multiple
        if self._sizes and size not in self._sizes:
            raise InvalidArgument(
                f"the size is {width}x{height}; set size to one of {self._options.resolution}"
            )
        if not self._sizes and (width > self._largest[0] or height > self._largest[1]):
            raise InvalidArgument(
                f"the size is {width}x{height}; set size within {self._options.max_resolution}"
            )
        if min(size) < MIN_SIDE or width % multiple or height % multiple:
            raise InvalidArgument(
                f"the size is {width}x{height}; "
                f"each side must be a multiple of {multiple}, and at least {MIN_SIDE}"
            )
