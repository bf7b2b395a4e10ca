"""The settings in a Transformers folder that decide which tokens a model writes.

Each one that can change an answer is obeyed, or fails the load by its name. Any of the files may be absent.
"""

import secrets
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from tensorgate.backends.huggingface import (
    ENCODER_DECODER,
    ENCODER_GRAPH,
    MODEL_FILES,
    TOKENIZER_GRAPHS,
    VISION_LANGUAGE,
    read_object,
)
from tensorgate.core.tasks.generation import Json, Lookahead, Natural, Penalty, Sampling
from tensorgate.errors import ConfigError

DEFAULT_CONTEXT = 32_768
LOWEST_TEMPERATURE = 1e-4
"""Dividing by less would overflow, and the likeliest token wins anyway."""

_OTHER_GRAPHS = {VISION_LANGUAGE: ["openvino_text_embeddings_model.xml"], ENCODER_DECODER: [ENCODER_GRAPH]}
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_len", "seq_length", "n_ctx")
_UNSUPPORTED: Json = {
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty", "top_h"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing", "condition_on_prev_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "constraints", "force_words_ids"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("max_time", "watermarking_config", "dola_layers")),
}
"""With the value at which each does nothing."""


class Decoding(Struct, frozen=True, kw_only=True):
    """How tokens are chosen and when they end: a model's generation_config.json, under a request's options.

    The names and meanings are those of Transformers' `GenerationConfig`, with a few of OpenVINO GenAI's.
    """

    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    min_p: Annotated[float, Meta(ge=0, le=0.9999)] = 0
    seed: int = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[int, float] = {}
    no_repeat_ngram_size: Natural = 0
    bad_words_ids: list[Annotated[list[Natural], Meta(min_length=1)]] = []
    suppress_tokens: list[Natural] = []
    begin_suppress_tokens: list[Natural] = []
    forced_bos_token_id: Natural | None = None
    forced_eos_token_id: Natural | None = None
    """Only for an encoder-decoder model, like the one before it."""
    num_beams: Annotated[int, Meta(ge=1)] = 1
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_length: Natural | None = None
    min_new_tokens: Natural = 0
    min_length: Natural = 0
    eos_token_id: list[int] = []
    ignore_eos: bool = False
    stop_token_ids: list[Natural] = []
    stop_strings: list[Annotated[str, Meta(min_length=1)]] = []
    num_assistant_tokens: Lookahead = 5
    assistant_confidence_threshold: Annotated[float, Meta(ge=0, le=1)] = 0
    max_ngram_size: Lookahead = 3

    @classmethod
    def of(cls, folder: Path, obeyed: Container[str] = (), **defaults: Any) -> Self:
        """`obeyed` names the settings that this kind of model supports and others do not."""
        file, model = folder / "generation_config.json", read_object(folder / "config.json")
        if file.is_file():
            given = read_object(file)
        else:  # config.json often lists every default, and this one was never meant
            file = folder / "config.json"
            given = {key: value for key, value in model.items() if (key, value) != ("max_length", 20)}
        for name, neutral in _UNSUPPORTED.items():
            if given.get(name, neutral) != neutral and name not in obeyed:
                raise ConfigError(f"{str(file)!r} sets {name}, which is not supported; remove it")
        given = defaults | {"eos_token_id": model.get("eos_token_id", [])} | given
        for name in ("eos_token_id", "stop_strings"):
            if isinstance(given.get(name), int | str):
                given[name] = [given[name]]
        if given.get("num_beams", 1) != 1 and given.setdefault("do_sample", False):
            raise ConfigError(f"{str(file)!r} sets both do_sample and num_beams; remove one")
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{str(file)!r} cannot be used: {error}") from None

    def under(self, sampling: Sampling, beams: int | None = None) -> Self:
        """With a request's options. A request that tunes sampling is sampled, whatever `do_sample` says."""
        given = {name: value for name, value in asdict(sampling).items() if value is not None}
        merged = replace(self, **{"seed": secrets.randbits(32)} | given)
        wanted = self.do_sample or bool(given.keys() & {"temperature", "top_k", "top_p", "min_p"})
        random = merged.temperature >= LOWEST_TEMPERATURE and merged.top_p > 0
        sampled = wanted and random and (beams or 1) == 1
        return replace(merged, do_sample=sampled, num_beams=beams or (1 if sampled else self.num_beams))

    @property
    def end_tokens(self) -> set[int]:
        return {*self.stop_token_ids, *(() if self.ignore_eos else self.eos_token_id)}


def graph_in(folder: Path) -> Path:
    """The graph that writes the tokens, in a folder that optimum-intel exported. Its name tells the kind."""
    names = MODEL_FILES["text_generation"]
    graph = next((name for name in names if (folder / name).is_file()), names[0])
    needed = [graph, *_OTHER_GRAPHS.get(graph, ()), *TOKENIZER_GRAPHS]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise ConfigError(
            f"{str(folder)!r} has no {' or '.join(missing)}; `tensorgate pull` converts a model"
        )
    return folder / graph


def context_length(folder: Path) -> int:
    """How many tokens a prompt and its answer may have together."""
    config = read_object(folder / "config.json")
    inner = config.get("text_config") or config.get("llm_config") or {}
    stated = [each.get(key) for each in (inner, config) for key in _LENGTH_KEYS]
    stated.append(config.get("sliding_window"))
    return next((length for length in stated if isinstance(length, int)), DEFAULT_CONTEXT)
