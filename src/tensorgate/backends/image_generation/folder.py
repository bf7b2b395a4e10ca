"""Reads a folder in Diffusers' layout, and refuses what OpenVINO GenAI would not run as Diffusers does."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from tensorgate.backends import Listing, Match
from tensorgate.backends.huggingface import DIFFUSION_EXPORT, MODEL_INDEX, components_of, read_object
from tensorgate.backends.image_generation import klein, sdxl, truncation, z_image
from tensorgate.errors import ConfigError, Error

Mode = Literal["text to image", "image to image", "inpainting"]
MODES: tuple[Mode, ...] = ("text to image", "image to image", "inpainting")
"""By the number of pictures that go in."""

Guidance = Literal["contrast", "embedded", "none"]
"""A second prediction, for the negative prompt, in the same batch; an input of the denoiser; or neither."""


class Family(NamedTuple):
    prompts: tuple[str, ...] = ()
    """Those that it reads beside `prompt`."""
    side_multiple: int = 8
    max_sequence_length: int | None = None
    """The most that a request may ask for. None with T5, which GenAI holds to the shape of its first run."""
    modes: tuple[Mode, ...] = MODES
    fixed_guidance: bool = False
    """Whether that shape also depends on the side of 1 that `guidance_scale` is on."""
    guidance: Guidance = "contrast"


_TWO_PROMPTS = ("negative_prompt", "prompt_2", "negative_prompt_2")
FAMILIES = {
    "StableDiffusion": Family(("negative_prompt",)),
    "LatentConsistencyModel": Family(),
    "StableDiffusionXL": Family(_TWO_PROMPTS),
    "StableDiffusion3": Family((*_TWO_PROMPTS, "prompt_3", "negative_prompt_3"), 16, fixed_guidance=True),
    "Flux": Family(("prompt_2",), 16, guidance="embedded"),
    "FluxFill": Family(("prompt_2",), 16, modes=("inpainting",), guidance="embedded"),
    "Flux2Klein": Family((), 16, 512, MODES[:1]),
    "QwenImage": Family(("negative_prompt",), 16, 1024, MODES[:1]),
    "ZImage": Family((), 16, 512, MODES[:1]),
}
"""By the name of Diffusers' class, without its ending."""

_NO_OTHER_SIGMAS = dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False)
_NO_CLIPPING = {"clip_sample": False, "thresholding": False}
SCHEDULERS: dict[str, dict[str, Any]] = {
    "DDIMScheduler": _NO_CLIPPING,
    "EulerAncestralDiscreteScheduler": {},
    "EulerDiscreteScheduler": _NO_OTHER_SIGMAS
    | {"interpolation_type": "linear", "timestep_type": "discrete", "final_sigmas_type": "zero"},
    "FlowMatchEulerDiscreteScheduler": _NO_OTHER_SIGMAS
    | {"invert_sigmas": False, "stochastic_sampling": False, "time_shift_type": "exponential"},
    "LCMScheduler": _NO_CLIPPING | {"rescale_betas_zero_snr": False},
    "PNDMScheduler": {"skip_prk_steps": True},
}
"""Each with the settings of which GenAI has only one value. It would run LMSDiscreteScheduler as DDIM."""
_UNLESS_STATED = {"DDIMScheduler": {"clip_sample": True}, "PNDMScheduler": {"skip_prk_steps": False}}
"""Diffusers' defaults, where they are not among those values."""

SCHEDULER_FILE = "scheduler/scheduler_config.json"
_RUN = re.compile(
    r"(?:text_encoder|tokenizer)(?:_[23])?|unet|transformer|vae(?:_(?:de|en)coder)?|scheduler|safety_checker"
)
_IDLE = ("feature_extractor", "image_encoder")
"""Diffusers uses these only for the safety checker, and for an IP-Adapter's picture."""


def detect(listing: Listing) -> list[Match]:
    """An export to ONNX is left to be served as its networks, and a folder with a script to that."""
    if MODEL_INDEX not in listing.files or "model.py" in listing.files:
        return []
    with suppress(Error):
        listing.read(DIFFUSION_EXPORT, 1)
        return [Match(None, 100)]
    if listing.unversioned and "vae" in listing.folders and "vae_decoder" not in listing.folders:
        advice = f"convert it with: tensorgate pull {listing.location} --to FOLDER"
        raise ConfigError(f"it has only PyTorch weights; {advice}")
    return []


def family_of(pipeline: str) -> str:
    if (name := re.sub(r"(Img2Img|Inpaint)?Pipeline$", "", pipeline)) not in FAMILIES:
        raise ConfigError(f"{pipeline} is not supported; the pipelines are those of {', '.join(FAMILIES)}")
    return name


class DiffusionFolder:
    """An export by optimum-intel. `scheduler` names a class to use in place of its own."""

    def __init__(self, path: Path, scheduler: str | None = None) -> None:
        self.path = path
        self._index = read_object(path / MODEL_INDEX)
        self.pipeline = str(self._index.get("_class_name"))
        self.components = components_of(self._index)
        if not (path / DIFFUSION_EXPORT).is_file():
            raise ConfigError(f"{str(path)!r} has no {DIFFUSION_EXPORT}; `tensorgate pull` makes one")
        self.family_name = name = family_of(self.pipeline)
        self.family = FAMILIES[name]
        self.is_xl, self.is_z_image = name == "StableDiffusionXL", name == "ZImage"
        self._index["_class_name"] = f"{name}Pipeline"  # GenAI takes the other endings for one mode, or none
        if others := [each for each in self.components if not _RUN.fullmatch(each) and each not in _IDLE]:
            raise ConfigError(
                f"OpenVINO GenAI would skip the {others[0]} that {MODEL_INDEX} names; remove it"
            )
        vae, unet = (read_object(path / part / "config.json") for part in ("vae_decoder", "unet"))
        if self.is_xl and vae.get("latents_mean"):
            raise ConfigError("OpenVINO GenAI would ignore the latents_mean of the model's VAE")
        self.family = self.family._replace(guidance=self._guidance(unet))
        unread = ["negative"] if self.family.guidance != "contrast" else []
        unread += ["prompt_3"] if "text_encoder_3" not in self.components else []
        prompts = tuple(each for each in self.family.prompts if not any(part in each for part in unread))
        self.family = self.family._replace(prompts=prompts)
        if unet.get("in_channels") == 2 * vae.get("latent_channels", 4) + 1:  # it reads a mask
            self.family = self.family._replace(modes=("inpainting",))
        elif not (path / "vae_encoder").is_dir():
            self.family = self.family._replace(modes=MODES[:1])
        self.scheduler = self._scheduler(scheduler)

    @contextmanager
    def as_genai_reads(self) -> Iterator[Path]:
        """A folder of links to the components, with the scheduler that was settled on."""
        with TemporaryDirectory() as name:
            folder = Path(name)
            for entry in self.path.iterdir():
                if self.is_xl and entry.name == "unet":
                    sdxl.link_unet(entry, folder / "unet")
                elif self.is_z_image and entry.name == "tokenizer":
                    z_image.link_tokenizer(entry, folder / "tokenizer")
                elif self.family_name == "Flux2Klein" and entry.name == "text_encoder":
                    klein.link_text_encoder(entry, folder / "text_encoder")
                elif tokens := self._text_tokens(entry.name):
                    truncation.copy_tokenizer(entry, folder / entry.name, tokens)
                elif entry.is_dir() and entry.name != "scheduler":
                    (folder / entry.name).symlink_to(entry.absolute())
            (folder / "scheduler").mkdir()
            (folder / SCHEDULER_FILE).write_text(json.dumps(self.scheduler))
            (folder / MODEL_INDEX).write_text(json.dumps(self._index))
            yield folder

    def _guidance(self, unet: Mapping[str, Any]) -> Guidance:
        """A distilled checkpoint departs from its family."""
        if unet.get("time_cond_proj_dim"):
            return "embedded"
        if self.family.guidance == "embedded":
            transformer = read_object(self.path / "transformer/config.json")
            return "embedded" if transformer.get("guidance_embeds") else "none"
        return "none" if self.family_name == "Flux2Klein" and self._index.get("is_distilled") else "contrast"

    def _text_tokens(self, component: str) -> int | None:
        """If it is a tokenizer that adds tokens to a text, how many of the text's own its encoder reads."""
        kind = self.components.get(component, "")
        if kind.startswith("CLIPTokenizer"):
            encoder = read_object(self.path / component.replace("tokenizer", "text_encoder") / "config.json")
            return int(encoder.get("max_position_embeddings", 77)) - 2
        if kind.startswith("T5Tokenizer"):
            return (256 if self.family_name == "StableDiffusion3" else 512) - 1
        return None

    def _scheduler(self, chosen: str | None) -> Mapping[str, Any]:
        """Diffusers takes its class from the index, where GenAI would look in its settings."""
        name = chosen or self.components.get("scheduler")
        advice = f"choose one with the option `scheduler`, of {', '.join(SCHEDULERS)}"
        if name not in SCHEDULERS:
            raise ConfigError(f"OpenVINO GenAI has no {name}; {advice}")
        if not (settings := read_object(self.path / SCHEDULER_FILE)):
            raise ConfigError(f"{str(self.path)!r} has no {SCHEDULER_FILE}")
        for key, only in SCHEDULERS[name].items():
            if not chosen and (value := (_UNLESS_STATED.get(name, {}) | settings).get(key, only)) != only:
                raise ConfigError(
                    f"OpenVINO GenAI has no {name} whose {key} is {json.dumps(value)}; {advice}"
                )
        return settings | SCHEDULERS[name] | {"_class_name": name}
