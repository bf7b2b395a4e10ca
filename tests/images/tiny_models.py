"""Runs beside PyTorch: saves tiny diffusion models with random weights, and the schedulers of real ones.

python tiny_models.py FOLDER NAME...
"""

import sys
from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
ONE_BLOCK = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
QWEN = SMALL | {"vocab_size": 264, "num_key_value_heads": 2, "initializer_range": 0.2}
QWEN_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)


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


def t5():
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz")]
    config = transformers.T5Config(vocab_size=32, d_model=64, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    encoder = transformers.T5EncoderModel(config).eval()
    return encoder, transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512)


def stable_diffusion_3():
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
        *t5(),
    )


def unchecked(kind, network, its_scheduler):
    text = transformers.CLIPTextModel(text_config())
    return kind(vae(), text, tokenizer(), network, its_scheduler, None, None, requires_safety_checker=False)


def latent_consistency():
    network = unet(time_cond_proj_dim=16)
    return unchecked(diffusers.LatentConsistencyModelPipeline, network, diffusers.LCMScheduler())


def inpainting():
    return unchecked(diffusers.StableDiffusionInpaintPipeline, unet(in_channels=9), scheduler())


def flux_vae():
    return vae(latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611)


def flux(kind=diffusers.FluxPipeline, in_channels=64):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=in_channels,
        out_channels=64,
        num_single_layers=1,
        joint_attention_dim=64,
        pooled_projection_dim=32,
        guidance_embeds=True,
        axes_dims_rope=(4, 4, 8),
        **ONE_BLOCK,
    )
    return kind(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        flux_vae(),
        *(transformers.CLIPTextModel(text_config()), tokenizer(), *t5()),
        transformer,
    )


def flux_fill():
    return flux(diffusers.FluxFillPipeline, 384)


def qwen_tokenizer():
    tokens = [*sorted(ByteLevel.alphabet()), "ca", "<|endoftext|>"]
    made = transformers.Qwen2Tokenizer(
        vocab={token: number for number, token in enumerate(tokens)}, merges=[("c", "a")]
    )
    made.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    made.chat_template = QWEN_TEMPLATE
    return made


def flux_2_klein():
    """It reads the text encoder's layers 9, 18 and 27."""
    text = transformers.Qwen3Config(head_dim=16, **QWEN | {"num_hidden_layers": 28})
    transformer = diffusers.Flux2Transformer2DModel(
        num_single_layers=1,
        joint_attention_dim=96,
        axes_dims_rope=(4,) * 4,
        guidance_embeds=False,
        **ONE_BLOCK,
    )
    its_vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2)
    its_vae.bn.running_mean.normal_(std=0.2)
    its_vae.bn.running_var.uniform_(1, 3)
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        its_vae,
        transformers.Qwen3ForCausalLM(text),
        qwen_tokenizer(),
        transformer,
    )


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32, axes_dims=[8, 4, 4]
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.normal_()
    return diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        flux_vae(),
        transformers.Qwen3Model(transformers.Qwen3Config(head_dim=16, **QWEN | {"num_hidden_layers": 3})),
        qwen_tokenizer(),
        transformer,
    )


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = transformers.Qwen2_5_VLConfig(text_config=QWEN | {"rope_parameters": rope}, vision_config=vision)
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1),
        transformers.Qwen2_5_VLForConditionalGeneration(text),
        qwen_tokenizer(),
        diffusers.QwenImageTransformer2DModel(joint_attention_dim=32, axes_dims_rope=(8, 4, 4), **ONE_BLOCK),
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[name]().save_pretrained(Path(sys.argv[1], name, "checkpoint"))
