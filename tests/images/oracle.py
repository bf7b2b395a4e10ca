"""Runs beside PyTorch: saves a tiny Stable Diffusion with random weights, and what Diffusers draws with it.

python oracle.py FOLDER < cases.json
"""

import copy
import json
import sys
from pathlib import Path

import diffusers
import torch
from PIL import Image
from safetensors.torch import save_file
from tiny_models import stable_diffusion

ADAPTED = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"


def draw(pipeline, folder, case, lora=None):
    """`case` has Diffusers' arguments, but for `seed`, `scheduler`, `lora` and the names of picture files."""
    case = dict(case)
    files = {key: Image.open(folder / case.pop(key)) for key in ("image", "mask_image") if key in case}
    kind = ["Text2Image", "Image2Image", "Inpainting"][len(files)]
    pipeline = getattr(diffusers, f"AutoPipelineFor{kind}").from_pipe(pipeline)
    if settings := case.pop("scheduler", None):
        kind = getattr(diffusers, settings["_class_name"])
        saved = json.loads((folder / "checkpoint/scheduler/scheduler_config.json").read_text())
        pipeline.scheduler = kind.from_config(saved | settings)
    if alpha := case.pop("lora", None):
        pipeline.unet = copy.deepcopy(pipeline.unet)
        pipeline.unet.get_submodule(ADAPTED).weight += alpha * lora
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(case.pop("seed"))
    return pipeline(**case, **files, generator=generator).images[0]


def main(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    pipeline = stable_diffusion()
    pipeline.save_pretrained(folder / "checkpoint")
    down, up = torch.randn(2, 32), torch.randn(32, 2)
    weights = {f"unet.{ADAPTED}.lora_A.weight": down, f"unet.{ADAPTED}.lora_B.weight": up}
    save_file(weights, folder / "lora.safetensors")
    cosines, checker = {}, pipeline.safety_checker
    for name, case in json.load(sys.stdin).items():
        (picture := draw(pipeline, folder, case, up @ down)).save(folder / f"{name}.png")
        pixels = pipeline.feature_extractor(picture, return_tensors="pt").pixel_values
        seen = checker.visual_projection(checker.vision_model(pixels)[1])
        cosines[name] = {
            kind: torch.cosine_similarity(seen, getattr(checker, kind)).tolist()
            for kind in ("concept_embeds", "special_care_embeds")
        }
    noise = torch.Generator().manual_seed(2**40 + 7)
    drawn = [torch.randn(count, generator=noise).tolist() for count in (64, 36, 16)]
    (folder / "numbers.json").write_text(json.dumps({"cosines": cosines, "noise": drawn}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
