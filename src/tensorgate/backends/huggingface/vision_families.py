"""The vision-language models that OpenVINO GenAI runs, and how their prompts mark a picture."""

from typing import NamedTuple

from tensorgate.errors import ConfigError


class Family(NamedTuple):
    reserved: str
    """A pattern of the texts that the engine would take for a picture, or for a part of one."""
    placed: str | None = None
    """A pattern of what the chat template writes for a picture. None if the template takes only text."""
    patches: bool = False
    """Whether a picture keeps its shape, so that its tokens grow with its area."""
    bidirectional: bool = False
    """Whether a picture's tokens also attend to those after them, so that one step must read them all."""


_LLAVA = Family("<image>|<video>", r"<image>\n?")  # GenAI writes the line break again
_QWEN = Family(
    r"<\|(?:vision_start|vision_end|image_pad|video_pad)\|>",
    r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>",
    patches=True,
)
_GEMMA_3 = "<start_of_image>|<image_soft_token>|<end_of_image>"
_GEMMA_4 = Family(r"<\|image\|?>|<image\|>|<\|video\|>", r"<\|image\|>", bidirectional=True)
_MINICPM = Family("</?(?:image|image_id|slice)>|<unk>")
_PHI = Family(r"<\|image_\d+\|>")

FAMILIES = {
    **dict.fromkeys(("llava", "llava_next", "llava_next_video"), _LLAVA),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("qwen3_omni", "qwen3_omni_moe"), _QWEN),
    "gemma3": Family(_GEMMA_3, "<start_of_image>", bidirectional=True),
    "gemma3n": Family(_GEMMA_3, "<image_soft_token>"),
    **dict.fromkeys(("gemma4", "gemma4_unified"), _GEMMA_4),
    **dict.fromkeys(("minicpmv", "minicpmo"), _MINICPM),
    **dict.fromkeys(("phi3_v", "phi4mm"), _PHI),
    **dict.fromkeys(("llava-qwen2", "deepseek_ocr2"), Family("<image>")),
    "internvl_chat": Family("<image>|</?img>|<IMG_CONTEXT>"),
    "muse_glimmer": Family(r"<\|(?:image|video|patch|image_start|image_end)\|>"),
}
"""By the `model_type` in config.json."""


def vision_family(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise ConfigError(
            f"OpenVINO GenAI cannot run vision models of the type {model_type!r}; "
            "serve a GGUF file of the model with its projector (mmproj), which runs on llama.cpp"
        )
    return FAMILIES[model_type]
