"""The settings in a Transformers or sentence-transformers folder. Each is obeyed, or fails the load."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tensorgate.backends.huggingface import ModelConfig, optional
from tensorgate.config.files import read_json
from tensorgate.config.generative import Count
from tensorgate.errors import ConfigError

DEFAULT_LENGTH = 512
_NO_LENGTH = 2**31
"""Transformers writes 1e30 for a tokenizer with no limit."""
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx")
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
"""These count positions from 2."""
_OUTPUTS = ("forward: last_hidden_state", "forward: logits")
_HARMLESS_ARGUMENTS = {
    *("trust_remote_code", "dtype", "torch_dtype", "use_cache", "add_pooling_layer"),
    *("attn_implementation", "use_memory_efficient_attention", "unpad_inputs"),
}
"""They say how PyTorch computes the model, and not what."""


class EncoderConfig(ModelConfig, frozen=True):
    """All of config.json that an encoder needs."""

    vocab_size: int | None = None
    pad_token_id: int | None = None
    eos_token_id: Any = None
    is_encoder_decoder: bool | None = False
    is_causal: bool | None = True
    problem_type: str | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


class Module(Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: Annotated[str, Meta(pattern=r"^(?!/)(?!.*\.\.)")] = ""

    @property
    def kind(self) -> str:
        """The name of one of the library's own classes, or the full name of any other."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class LibraryConfig(Struct, frozen=True):
    """config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class TextArguments(Struct, frozen=True, forbid_unknown_fields=True):
    max_length: Count | None = None
    truncation: bool | Literal["longest_first", "do_not_truncate"] = True
    padding: bool | Literal["longest"] = True


class Modality(Struct, frozen=True):
    method: str = "forward"
    method_output_name: Any = None
    format: Literal["auto", "flat", "structured"] = "auto"


class Processing(Struct, frozen=True):
    text: TextArguments = TextArguments()
    common: dict[str, Any] = {}
    chat_template: dict[str, Any] = {}


class TransformerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """sentence_bert_config.json. The names that end in `_args` are older ones of those in `_kwargs`."""

    max_seq_length: int | float | None = None
    query_length: Count | None = None
    document_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Modality] | None = None
    module_output_name: str | None = None
    processing_kwargs: Processing = Processing()
    tokenizer_args: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    config_args: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    tokenizer_name_or_path: None = None
    query_expansion: None = None
    unpad_inputs: bool | None = None


class Folder:
    """What a model's folder says about how its texts are read and its outputs are used.

    With `as_ovms`, the files that OVMS does not read are left out, since its users have stored vectors
    and thresholds that were made without them.
    """

    def __init__(self, path: Path, as_ovms: bool) -> None:
        self.path, self.as_ovms = path, as_ovms
        self.modules = optional(path / "modules.json", list[Module])
        first = path / self.modules[0].path if self.modules else path
        self.base = first if (first / "tokenizer.json").is_file() else path
        """Holds the transformer's own files. Early releases of the library kept them in a subfolder."""
        self.config = optional(self.base / "config.json", EncoderConfig)
        self.tokenizer_config = optional(self.base / "tokenizer_config.json", dict[str, Any])
        self.library, self.transformer = LibraryConfig(), TransformerConfig()
        if not as_ovms:
            self.library = optional(path / "config_sentence_transformers.json", LibraryConfig)
            if file := min([*first.glob("sentence_*_config.json")], default=None, key=_not_bert):
                self.transformer = read_json(file, TransformerConfig)
            self._refuse_other_models()
        self.tokenizer_arguments = self.transformer.tokenizer_args or self.transformer.processor_kwargs
        self.first_position = 2 * (self.config.model_type in _OFFSET_POSITIONS)
        raw = optional(self.base / "config.json", dict[str, Any])
        self.stated_positions = _first_length(*map(raw.get, _LENGTH_KEYS))
        self.positions, self.max_length = self._lengths(raw)
        """The most tokens that the model can take in a row, and the most that the library gives it."""

    @property
    def is_causal(self) -> bool:
        return (self.config.architectures or [""])[0].endswith("ForCausalLM")

    def _refuse_other_models(self) -> None:
        settings = self.transformer
        if self.modules and self.modules[0].kind != "Transformer":
            raise ConfigError(f"modules.json begins with {self.modules[0].kind!r}; expected a Transformer")
        arguments = {
            *settings.model_args,
            *settings.model_kwargs,
            *settings.config_args,
            *settings.config_kwargs,
        }
        if unknown := (arguments - _HARMLESS_ARGUMENTS) | settings.processing_kwargs.common.keys():
            raise ConfigError(
                f"sentence_bert_config.json sets {', '.join(sorted(unknown))}, which is not supported; "
                "export the model with that setting, and remove it from the file"
            )
        for kind, modality in (settings.modality_config or {}).items():
            output = f"{modality.method}: {modality.method_output_name}"
            if kind in ("text", "message") and output not in _OUTPUTS:
                raise ConfigError(f"modality_config asks for the output {output!r}, which is not supported")

    def _lengths(self, raw: dict[str, Any]) -> tuple[int, int]:
        positions = self.stated_positions
        if self.as_ovms:
            positions = (positions or DEFAULT_LENGTH) - self.first_position
            return positions, positions
        usual = _first_length(*map(self.tokenizer_config.get, ("model_max_length", "max_len")))
        stated = _first_length(
            self.transformer.processing_kwargs.text.max_length,
            self.tokenizer_arguments.get("model_max_length"),
            self.transformer.max_seq_length,
        )
        length = stated or min(filter(None, (usual, positions)), default=DEFAULT_LENGTH)
        relative = (
            any("rope" in key or "rotary" in key for key in raw)
            or raw.get("position_biased_input") is False
            or raw.get("position_embedding_type") == "alibi"
            or (self.config.model_type or "").endswith("t5")
        )
        if relative or not positions:
            return max(length, positions or 0), length
        return positions - self.first_position, min(length, positions - self.first_position)


def _first_length(*values: Any) -> int | None:
    lengths = (int(each) for each in values if isinstance(each, int | float) and 0 < each < _NO_LENGTH)
    return next(lengths, None)


def _not_bert(file: Path) -> bool:
    """The file was once named for the kind of model, as in sentence_roberta_config.json."""
    return file.name != "sentence_bert_config.json"
