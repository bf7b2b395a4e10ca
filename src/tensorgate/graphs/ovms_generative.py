"""Writes OVMS's one-node generative graphs, and reads them as the specs that they amount to."""

import json
import re
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from tensorgate.backends import registry
from tensorgate.config import pbtxt
from tensorgate.config.files import prefixed
from tensorgate.config.generative import Scheduling
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.protos import Schema
from tensorgate.errors import ConfigError
from tensorgate.graphs import options

# These Structs spell the options as a graph does. Their names are the messages' names.
PipelineType = Enum("PipelineType", "AUTO LM VLM LM_CB VLM_CB OMNI", start=0)
TemplateMode = Enum("TemplateMode", "JINJA MINJA", start=0)
AggregationMode = Enum("AggregationMode", "SUM NORM_SUM", start=0)
AnchorPointMode = Enum("AnchorPointMode", "RANDOM ZEROS ONES MEAN ALTERNATING", start=0)
SparseAttentionMode = Enum("SparseAttentionMode", "TRISHAPE XATTENTION", start=0)
LoraMode = Enum("LoraMode", "DYNAMIC STATIC FUSE", start=0)
Pooling = Enum("Pooling", "CLS LAST MEAN", start=0)


class KvCrush(Struct):
    budget: int = 0
    anchor_point_mode: AnchorPointMode = AnchorPointMode.RANDOM
    rng_seed: int = 0


class CacheEviction(Struct):
    start_size: int
    recent_size: int
    max_cache_size: int
    aggregation_mode: AggregationMode = AggregationMode.NORM_SUM
    apply_rotation: bool = False
    snapkv_window_size: int = 8
    kv_crush_config: KvCrush | None = None


class SparseAttention(Struct):
    mode: SparseAttentionMode = SparseAttentionMode.TRISHAPE
    num_last_dense_tokens_in_prefill: int | None = None
    num_retained_start_tokens_in_cache: int | None = None
    num_retained_recent_tokens_in_cache: int | None = None
    xattention_threshold: float | None = None
    xattention_block_size: int | None = None
    xattention_stride: int | None = None


class _Options(Struct, kw_only=True):
    models_path: str
    plugin_config: str = ""


class LLMCalculatorOptions(_Options):
    device: str = ""
    max_num_batched_tokens: int | None = None
    cache_size: int | None = None
    max_num_seqs: int | None = None
    dynamic_split_fuse: bool | None = None
    enable_prefix_caching: bool = False
    cache_interval_multiplier: int | None = None
    cache_eviction_config: CacheEviction | None = None
    sparse_attention_config: SparseAttention | None = None
    best_of_limit: int | None = None
    max_tokens_limit: int | None = None
    pipeline_type: PipelineType = PipelineType.AUTO
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    enable_tool_guided_generation: bool = False
    chat_template_mode: TemplateMode = TemplateMode.JINJA
    draft_models_path: str = ""
    draft_device: str = ""
    draft_eagle3_mode: bool = False
    draft_max_num_batched_tokens: int | None = None
    draft_cache_size: int | None = None
    draft_max_num_seqs: int | None = None
    draft_dynamic_split_fuse: bool | None = None
    draft_block_size: int | None = None


class EmbeddingsCalculatorOVOptions(_Options):
    target_device: str = ""
    normalize_embeddings: bool = True
    truncate: bool = False
    pooling: Pooling | None = None


class RerankCalculatorOVOptions(_Options):
    target_device: str = ""
    max_allowed_chunks: int | None = None
    max_position_embeddings: int | None = None


class S2tCalculatorOptions(_Options):
    target_device: str = ""
    enable_word_timestamps: bool = False


class SpeakerEmbeddings(Struct):
    name: str
    path: str


class T2sCalculatorOptions(_Options):
    target_device: str = ""
    voices: list[SpeakerEmbeddings] = []
    speed_min: float | None = None
    speed_max: float | None = None


class LoraAdapterEntry(Struct):
    alias: str
    path: str
    alpha: float | None = None
    mode: LoraMode = LoraMode.DYNAMIC


class CompositeLoraComponent(Struct):
    adapter_alias: str
    alpha: float | None = None


class CompositeLoraAdapterEntry(Struct):
    alias: str
    components: list[CompositeLoraComponent] = []


class ImageGenCalculatorOptions(_Options):
    device: str = ""
    max_resolution: str = "4096x4096"
    default_resolution: str | None = None
    max_num_images_per_prompt: int | None = None
    default_num_inference_steps: int = 50
    max_num_inference_steps: int | None = None
    resolution: str | None = None
    num_images_per_prompt: int | None = None
    guidance_scale: float | None = None
    lora_adapters: list[LoraAdapterEntry] = []
    composite_lora_adapters: list[CompositeLoraAdapterEntry] = []


Fields = dict[str, Any]


def _text(given: Fields, folder: Path) -> Fields:
    if given["pipeline_type"] == "OMNI":
        raise ConfigError("pipeline_type OMNI is not supported; use VLM for a model's text and pictures")
    if given["draft_eagle3_mode"]:
        raise ConfigError("draft_eagle3_mode is not supported; remove it and the draft model")
    scheduling = {key: given[key] for key in Scheduling.__struct_fields__ if key in given}
    lookup = given["plugin_config"].pop("prompt_lookup", False)
    text = given | {"scheduling": scheduling, "prompt_lookup": str(lookup).lower() in ("true", "yes")}
    if given["draft_models_path"]:
        own = {key: given[f"draft_{key}"] for key in Scheduling.__struct_fields__ if f"draft_{key}" in given}
        text["draft"] = {
            "path": str(folder / given["draft_models_path"]),
            "device": given["draft_device"] or None,
            "scheduling": scheduling | own if own else None,
        }
    return text | {"top_k": 40}  # OVMS's default


def _beside(given: Fields, folder: Path, path: str) -> str:
    """A file inside the model's folder is named from there, so that a copy of that folder has it."""
    model, file = (folder / given["models_path"]).resolve(), (folder / path).resolve()
    return str(file.relative_to(model) if file.is_relative_to(model) else file)


def _synthesis(given: Fields, folder: Path) -> Fields:
    voices = {voice["name"]: _beside(given, folder, voice["path"]) for voice in given["voices"]}
    return given | {"voices": voices, "as_ovms": True}


def _images(given: Fields, folder: Path) -> Fields:
    if any(adapter["mode"] == "STATIC" for adapter in given["lora_adapters"]):
        raise ConfigError("a LoRA adapter's mode STATIC is not supported; use FUSE for one that is always on")
    adapters = [each | {"path": _beside(given, folder, each["path"])} for each in given["lora_adapters"]]
    return given | {"lora_adapters": adapters, "safety_checker": False}  # OVMS runs none


class GenerativeNode(NamedTuple):
    """How one of OVMS's graphs spells a task."""

    calculator: str
    options: type[_Options]
    convert: Callable[[Fields, Path], Fields]
    """Makes the backend's options of the node's."""
    resources: str
    payload: str = ""
    """What the tags of its streams begin with."""
    properties: tuple[str, ...] = ("NUM_STREAMS",)
    """Those in `plugin_config` that have a flag of their own."""


NODES = {
    "text_generation": GenerativeNode(
        "HttpLLMCalculator",
        LLMCalculatorOptions,
        _text,
        "LLM_NODE_RESOURCES:llm",
        "HTTP_",
        ("KV_CACHE_PRECISION", "MAX_PROMPT_LEN", "MODEL_DISTRIBUTION_POLICY"),
    ),
    "embeddings": GenerativeNode(
        "EmbeddingsCalculatorOV",
        EmbeddingsCalculatorOVOptions,
        lambda given, _: given | {"normalize": given["normalize_embeddings"], "as_ovms": True},
        "EMBEDDINGS_NODE_RESOURCES:embeddings_servable",
    ),
    "rerank": GenerativeNode(
        "RerankCalculatorOV",
        RerankCalculatorOVOptions,
        lambda given, _: given | {"as_ovms": True},
        "RERANK_NODE_RESOURCES:rerank_servable",
    ),
    "speech2text": GenerativeNode(
        "S2tCalculator",
        S2tCalculatorOptions,
        lambda given, _: given,
        "STT_NODE_RESOURCES:s2t_servable",
        "HTTP_",
    ),
    "text2speech": GenerativeNode(
        "T2sCalculator", T2sCalculatorOptions, _synthesis, "TTS_NODE_RESOURCES:t2s_servable", "HTTP_"
    ),
    "image_generation": GenerativeNode(
        "ImageGenCalculator", ImageGenCalculatorOptions, _images, "IMAGE_GEN_NODE_RESOURCES:pipes", "HTTP_"
    ),
}
_TASKS = {node.calculator: task for task, node in NODES.items()}
_NAMED = re.compile(rf"""^[^#\n]*?\bcalculator\s*:\s*["']({"|".join(_TASKS)})["']""", re.MULTILINE)
_GRAPH = """\
input_stream: "{node.payload}REQUEST_PAYLOAD:input"
output_stream: "{node.payload}RESPONSE_PAYLOAD:output"
node {{
  name: "{task}"
  calculator: "{node.calculator}"
  input_side_packet: "{node.resources}"
  input_stream: "{node.payload}REQUEST_PAYLOAD:input"
  output_stream: "{node.payload}RESPONSE_PAYLOAD:output"
{loopback}  node_options {{
    [type.googleapis.com/mediapipe.{node.options.__name__}] {{
{options}
    }}
  }}
}}
"""
_LOOPBACK = """\
  input_stream: "LOOPBACK:loopback"
  output_stream: "LOOPBACK:loopback"
  input_stream_info { tag_index: "LOOPBACK:0" back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler"
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
"""


def graph_text(task: str, values: Fields) -> str:
    """The graph whose node has these options. None leaves one out, and an enum's value is its name."""
    lines = [f"      {field}" for field in _spelled(values)]
    loopback = _LOOPBACK if task == "text_generation" else ""
    return _GRAPH.format(node=NODES[task], task=task, options="\n".join(lines), loopback=loopback)


def _spelled(values: Fields) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, list):
            yield from (f"{name} {{ {' '.join(_spelled(each))} }}" for each in value)
        elif value is not None:
            text = value if name in ("pipeline_type", "pooling") else json.dumps(value, ensure_ascii=False)
            yield f"{name}: {text}"


def translate(graph: GraphSpec) -> ModelSpec | None:
    """None for a graph with no generative node."""
    if not (named := _NAMED.search(pbtxt.decode(graph.text, graph.file))):
        return None
    calculator = named[1]
    _, kind, convert, *_ = NODES[task := _TASKS[calculator]]
    schema = Schema("graph")
    schema.pool.Add(options.describe([kind]))
    nodes = pbtxt.parse(schema.CalculatorGraphConfig, graph.text, graph.file).node
    if len(nodes) != 1:
        raise ConfigError(f"{graph.file!r} has {len(nodes)} nodes; {calculator} must be a graph's only one")
    given, folder = _plain(options.read(kind, nodes[0])), Path(graph.folder)
    with prefixed(f"{graph.file!r}: plugin_config is not a JSON object", msgspec.DecodeError):
        given["plugin_config"] = msgspec.json.decode(given["plugin_config"] or "{}", type=dict[str, Any])
    with prefixed(repr(graph.file), msgspec.ValidationError):
        settings = msgspec.convert(convert(given, folder), registry.installed()[task].options)
    if not (location := folder / given["models_path"]).exists():
        raise ConfigError(f"{graph.file!r}: models_path is {str(location)!r}, which does not exist")
    return ModelSpec(
        name=graph.name,
        location=str(location),
        task=task,
        options=msgspec.to_builtins(settings),
        device=given.get("device") or given.get("target_device") or graph.device,
        # Tensor models have no limit under `ovms`, but these requests hold much more.
        queue=graph.queue,
        openvino=OpenVINOOptions(plugin_config=given["plugin_config"]),
        full_precision=graph.full_precision,
        isolation=graph.isolation,
        hang_s=graph.hang_s,
        ray=graph.ray,
    )


def _plain(value: Any) -> Any:
    """A Struct as a dict of the fields that it sets, with enums by name."""
    if isinstance(value, Struct):
        return {key: _plain(each) for key, each in msgspec.structs.asdict(value).items() if each is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.name if isinstance(value, Enum) else value
