"""The options of language, embedding, reranking and speech models. They keep OVMS's names."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

TextTask = Literal[
    "text_classification", "token_classification", "question_answering", "zero_shot_classification"
]
ImageTask = Literal["image_classification", "object_detection", "image_embeddings"]
Task = Literal[
    "text_generation", "embeddings", "rerank", "speech2text", "text2speech", "image_generation",
    TextTask, ImageTask,
]  # fmt: skip

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Gigabytes = Annotated[int, Meta(ge=0, le=2**16)]


class Scheduling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a language model's requests share its steps and its cache."""

    max_num_batched_tokens: Count = 256
    """Tokens in one step."""
    max_num_seqs: Count = 256
    """Sequences in one step."""
    cache_size: Gigabytes = 0
    """0 grows as needed, up to three quarters of the free memory."""
    dynamic_split_fuse: bool = True
    """Read a long prompt over several steps, so that other requests keep moving."""
    enable_prefix_caching: bool = True
    cache_interval_multiplier: Count | None = None
    cache_eviction_config: dict[str, Any] | None = None
    """The fields of OpenVINO GenAI's `CacheEvictionConfig`, with enum values by name."""
    sparse_attention_config: dict[str, Any] | None = None
    """Likewise, of its `SparseAttentionConfig`."""


class Draft(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A small model that proposes tokens for the served one to check."""

    path: str
    """A local folder."""
    device: str | None = None
    """None uses the served model's, as for `scheduling`."""
    scheduling: Scheduling | None = None


class TextOptions(Struct, frozen=True, kw_only=True):
    """The options of a language model."""

    top_k: Count = 50
    """For a model whose generation_config.json has none. This is Transformers' default."""
    scheduling: Scheduling = Scheduling()
    draft: Draft | None = None
    prompt_lookup: bool = False
    """Propose tokens by finding the latest ones earlier in the text."""
    best_of_limit: Count = 20
    """The most that `n` and `best_of` may be."""
    max_tokens_limit: Count | None = None
    max_requests: Count = 1024
    """Sequences, running and waiting together."""
    tool_parser: str | None = None
    """None chooses by the chat template, and "none" turns it off. Likewise `reasoning_parser`."""
    reasoning_parser: str | None = None
    enable_tool_guided_generation: bool = False
    """Hold every tool call to its tool's schema, and not only those that a request demands."""

    @property
    def speculates(self) -> bool:
        """Whether tokens are proposed ahead, for the model to check."""
        return bool(self.draft or self.prompt_lookup)


class EmbeddingOptions(Struct, frozen=True, kw_only=True):
    normalize: bool | None = None
    """None follows the model's own files, as for `pooling`."""
    pooling: Literal["CLS", "LAST", "MEAN"] | None = None
    truncate: bool = True
    as_ovms: bool = False
    """Give OVMS's results, as for one of its graphs, and not those of sentence-transformers."""


class RerankOptions(Struct, frozen=True, kw_only=True):
    max_allowed_chunks: Count = 10_000
    max_position_embeddings: Count | None = None
    as_ovms: bool = False


class SpeechOptions(Struct, frozen=True, kw_only=True):
    """The options of a speech model."""

    enable_word_timestamps: bool = True


class SynthesisOptions(Struct, frozen=True, kw_only=True):
    """The options of a model that speaks."""

    speed_min: Annotated[float, Meta(ge=0.05, le=20)] = 0.25
    speed_max: Annotated[float, Meta(ge=0.05, le=20)] = 4.0
    as_ovms: bool = False
    """Unless a request says otherwise, answer with one whole WAV file of floats."""

    def __post_init__(self) -> None:
        if self.speed_min > self.speed_max:
            raise ValueError("speed_min is above speed_max")


class SpeechT5Options(SynthesisOptions, frozen=True, kw_only=True):
    voices: dict[str, str] = {}
    """By name, the files of more speaker embeddings than those in the model's folder `voices`."""


_SIZE = "[1-9][0-9]{0,4}x[1-9][0-9]{0,4}"
Resolution = Annotated[str, Meta(pattern=f"^{_SIZE}$")]
"""WIDTHxHEIGHT"""


class LoraAdapter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    alias: str
    path: str
    """A safetensors file, from the model's folder."""
    alpha: float = 1.0
    mode: Literal["DYNAMIC", "FUSE"] = "DYNAMIC"
    """Whether a request chooses it, or it is always on."""


class LoraPart(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    adapter_alias: str
    alpha: float | None = None
    """None uses the adapter's own."""


class LoraBlend(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    alias: str
    components: tuple[LoraPart, ...]


class ImageOptions(Struct, frozen=True, kw_only=True):
    """The options of a diffusion model. None leaves a default to the model."""

    max_resolution: Resolution = "2048x2048"
    default_resolution: Resolution | None = None
    resolution: Annotated[str, Meta(pattern=f"^ *({_SIZE}( +|$))*$")] = ""
    """The only sizes allowed, with spaces between. With one, the model is compiled for it."""
    max_num_images_per_prompt: Count = 10
    num_images_per_prompt: Count = 1
    max_num_inference_steps: Count = 100
    default_num_inference_steps: Count | None = None
    guidance_scale: float | None = None
    scheduler: str | None = None
    """The class, as Diffusers names it, to use in place of the model's own."""
    safety_checker: bool = True
    """Run the model's own, if it has one."""
    lora_adapters: tuple[LoraAdapter, ...] = ()
    composite_lora_adapters: tuple[LoraBlend, ...] = ()
