"""Runs beside PyTorch: saves tiny Stable Diffusions with random weights, and what Diffusers draws with them.

python oracle.py FOLDER < cases.json
"""

import copy
import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
ADAPTED = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"


def tokenizer():
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), "ca", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[("c", "a")], model_max_length=77)


def text_config():
    return transformers.CLIPTextConfig(
        vocab_size=515, bos_token_id=513, eos_token_id=514, pad_token_id=514, projection_dim=32, **SMALL
    )


def unet(**more):
    settings = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "cross_attention_dim": 32,
        "attention_head_dim": 2,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(**settings | more)


def vae(**more):
    return diffusers.AutoencoderKL(
        block_out_channels=(8,) * 4,
        norm_num_groups=2,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        sample_size=64,
        **more,
    )


def scheduler():
    """Stable Diffusion 1.5's."""
    return diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )


def safety_checker():
    """Its thresholds are all 1, so it passes everything."""
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    vision = SMALL | {"image_size": 32, "patch_size": 8, "initializer_factor": 3.0}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=16))
    for embeds in (checker.concept_embeds, checker.special_care_embeds):
        embeds.normal_()
    return checker.eval()


def stable_diffusion():
    return diffusers.StableDiffusionPipeline(
        vae().eval(),
        transformers.CLIPTextModel(text_config()).eval(),
        tokenizer(),
        unet().eval(),
        scheduler(),
        safety_checker(),
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
    )


def with_projection():
    return transformers.CLIPTextModelWithProjection(text_config()).eval()


def stable_diffusion_xl():
    sizes = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}
    return diffusers.StableDiffusionXLPipeline(
        vae().eval(),
        transformers.CLIPTextModel(text_config()).eval(),
        with_projection(),
        tokenizer(),
        tokenizer(),
        unet(cross_attention_dim=64, addition_embed_type="text_time", **sizes).eval(),
        diffusers.EulerDiscreteScheduler.from_config(scheduler().config),
    )


def stable_diffusion_3():
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz")]
    t5 = transformers.T5Config(vocab_size=32, d_model=64, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=4,
        caption_projection_dim=32,
        joint_attention_dim=64,
        pooled_projection_dim=64,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer.eval(),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae(latent_channels=16, shift_factor=0.06).eval(),
        *(with_projection(), tokenizer(), with_projection(), tokenizer()),
        transformers.T5EncoderModel(t5).eval(),
        transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512),
    )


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
    others = {"xl": stable_diffusion_xl(), "3": stable_diffusion_3()}
    for name, other in others.items():
        other.save_pretrained(folder / f"checkpoint{name}")
    for name, case in json.load(sys.stdin).items():
        model = others.get(case.pop("model", None), pipeline)
        (picture := draw(model, folder, case, up @ down)).save(folder / f"{name}.png")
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
