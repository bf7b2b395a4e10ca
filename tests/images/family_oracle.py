"""Runs beside PyTorch: saves what Diffusers draws with the checkpoints of `tiny_models.py`.

python family_oracle.py FOLDER < cases.json
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
from PIL import Image


def for_pictures(pipeline, count):
    """The pipeline of the same components that takes this many pictures."""
    name = type(pipeline).__name__.removesuffix("Pipeline")
    if name.endswith(("Inpaint", "Fill")):
        return pipeline
    if count == 2 and name == "LatentConsistencyModel":
        name = "StableDiffusion"
    return getattr(diffusers, f"{name}{['', 'Img2Img', 'Inpaint'][count]}Pipeline").from_pipe(pipeline)


def add_shift(pipeline, step, _, tensors):
    """Diffusers' inpainting with Stable Diffusion 3 takes off the VAE's shift, and never adds it again."""
    if step == pipeline.num_timesteps - 1:
        tensors["latents"] += pipeline.vae.config.shift_factor * pipeline.vae.config.scaling_factor
    return tensors


def draw(pipeline, folder, case):
    """`case` has Diffusers' arguments, but for `seed`, `scheduler` and the names of picture files."""
    files = {key: Image.open(folder / case.pop(key)) for key in ("image", "mask_image") if key in case}
    pipeline = for_pictures(pipeline, len(files))
    if kind := case.pop("scheduler", None):
        pipeline.scheduler = getattr(diffusers, kind).from_config(pipeline.scheduler.config)
    if isinstance(pipeline, diffusers.QwenImagePipeline) and "guidance_scale" in case:
        case["true_cfg_scale"] = case.pop("guidance_scale")
    if isinstance(pipeline, diffusers.StableDiffusion3InpaintPipeline):
        case["callback_on_step_end"] = add_shift
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(case.pop("seed"))
    return pipeline(**case, **files, generator=generator).images[0]


def main(folder):
    torch.set_num_threads(1)
    for model, cases in json.load(sys.stdin).items():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder.parent / model / "checkpoint")
        for name, case in cases.items():
            draw(pipeline, folder, case).save(folder / f"{model} {name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
