"""Opens a model in OpenVINO GenAI, and turns our settings into its objects."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino_genai as genai
from msgspec.structs import asdict

from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import DECODER_ONLY, VISION_LANGUAGE, read_object
from tensorgate.backends.huggingface.image_processors import PREPROCESSOR
from tensorgate.backends.text_generation.settings import Decoding, graph_in
from tensorgate.config.generative import Scheduling, TextOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import ConfigError, InvalidArgument

_READ_BY_GENAI = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("processor_config.json", "video_preprocessor_config.json"),
)
_PLAIN_TEMPLATE = "{{ messages[0]['content'] }}"
_SAME_NAMES = (
    *("do_sample", "temperature", "top_p", "min_p", "num_beams", "length_penalty"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_STOP_CRITERIA = {True: "EARLY", False: "HEURISTIC", "never": "NEVER"}


def open_pipeline(spec: ModelSpec, options: TextOptions, path: Path, threads: int, lifted: bool) -> Any:
    """With `lifted`, the model's logits are made positive, as `_lift_logits` explains."""
    if options.draft and options.prompt_lookup:
        raise ConfigError("a draft model and prompt lookup cannot be used together; choose one")
    try:
        with ExitStack() as folders:
            given = own_properties(spec, threads)
            if options.prompt_lookup:
                given["prompt_lookup"] = True
            if draft := options.draft:
                device, path_of_draft = draft.device or spec.device, graph_in(Path(draft.path)).parent
                own = _properties(spec, device, threads)
                if draft.scheduling:
                    own["scheduler_config"] = _scheduler(draft.scheduling)
                folder = folders.enter_context(as_genai_reads(path_of_draft, lifted))
                given["draft_model"] = genai.draft_model(folder, device, **own)
            folder = folders.enter_context(as_genai_reads(path, lifted))
            for_pictures = given if (folder / VISION_LANGUAGE).exists() else {}
            return genai.ContinuousBatchingPipeline(
                folder, _scheduler(options.scheduling), spec.device, given, {}, for_pictures
            )
    except (RuntimeError, TypeError, OSError, ElementTree.ParseError) as error:
        raise ConfigError(f"OpenVINO GenAI cannot load {str(path)!r}: {one_line(error)}") from error


def open_stateful(path: Path, spec: ModelSpec, properties: Json) -> Any:
    """A vision-language model with no batch."""
    with as_genai_reads(path) as folder:
        return genai.VLMPipeline(folder, spec.device, ATTENTION_BACKEND="SDPA", **properties)


@contextmanager
def as_genai_reads(path: Path, lifted: bool = False) -> Iterator[Path]:
    """A folder of links to a model's graphs, with its JSON in UTF-8 and no settings for generation.

    GenAI tokenizes a vision-language model's prompts itself, and leaves out the special tokens only when it
    applies a chat template. So that model's tokenizer gets a template which changes nothing.
    """
    sees = (path / VISION_LANGUAGE).exists()
    with TemporaryDirectory() as name:
        folder = Path(name)
        for file in path.iterdir():
            if file.name in _READ_BY_GENAI:
                (folder / file.name).write_text(json.dumps(read_object(file)))
            elif file.name in (DECODER_ONLY, VISION_LANGUAGE) and lifted:
                _lift_logits(ElementTree.parse(file)).write(folder / file.name)
            elif file.name in ("openvino_tokenizer.xml", "openvino_detokenizer.xml") and sees:
                _with_plain_template(ElementTree.parse(file)).write(folder / file.name)
            elif file.suffix in (".xml", ".bin"):
                (folder / file.name).symlink_to(file.absolute())
        if sees:
            (folder / PREPROCESSOR).write_text(json.dumps(preprocessor_of(path)))
        yield folder


def preprocessor_of(folder: Path) -> Json:
    """The settings of a model's pictures. Transformers 5 keeps them among those of the processor."""
    nested = read_object(folder / "processor_config.json").get("image_processor")
    settings: Json = nested or read_object(folder / PREPROCESSOR)
    return {key: value for key, value in settings.items() if value is not None}


def _with_plain_template(
    ir: "ElementTree.ElementTree[ElementTree.Element]",
) -> "ElementTree.ElementTree[Any]":
    for info in ir.findall("rt_info"):
        for template in [each for each in info if each.tag.endswith("chat_template")]:
            info.remove(template)
        ElementTree.SubElement(info, "chat_template", value=_PLAIN_TEMPLATE)
    return ir


def _lift_logits(ir: "ElementTree.ElementTree[ElementTree.Element]") -> "ElementTree.ElementTree[Any]":
    """Add to each row of logits what makes its lowest 3, which changes no probability.

    GenAI subtracts the presence and frequency penalties from a positive logit, but adds them to a negative
    one. With 3 to spare, a logit is still positive between the two. The graph is edited as XML so that the
    weights need no copy, and so each number is made from a shape: a constant would have to be among them.
    """
    layers, edges = ir.findall("layers")[0], ir.findall("edges")[0]
    last = next(layer for layer in layers if layer.get("type") == "Result").get("id")
    edge = next(each for each in edges if each.get("to-layer") == last)
    logits = {key: edge.attrib[key] for key in ("from-layer", "from-port")}
    named = layers.findall(f"layer[@id='{logits['from-layer']}']/output/port[@id='{logits['from-port']}']")[0]

    def add(kind: str, *inputs: dict[str, str], names: str = "", **data: str) -> dict[str, str]:
        number, output = str(max(int(each.attrib["id"]) for each in layers) + 1), str(len(inputs))
        layer = ElementTree.SubElement(layers, "layer", id=number, name=f"lift{number}", type=kind)
        layer.set("version", "opset1")
        ElementTree.SubElement(layer, "data", data)
        ports = ElementTree.SubElement(layer, "input")
        for port, source in enumerate(inputs):
            ElementTree.SubElement(ports, "port", id=str(port))
            ElementTree.SubElement(edges, "edge", source | {"to-layer": number, "to-port": str(port)})
        ports = ElementTree.SubElement(layer, "output")
        ElementTree.SubElement(ports, "port", {"names": names} if names else {}, id=output, precision="FP32")
        return {"from-layer": number, "from-port": output}

    three = add("ShapeOf", add("ShapeOf", logits))
    lowest = add("ReduceMin", logits, add("Negative", add("ShapeOf", three)), keep_dims="true")
    lift = add("Subtract", add("ConvertLike", three, lowest), lowest)
    # GenAI computes only the last token's logits if the graph ends in a MatMul, or in that and an Add.
    edge.attrib.update(add("Add", logits, lift, names=named.attrib.pop("names", "")))
    return ir


def warm_up(pipeline: Any, config: Any, takes_text: bool) -> None:
    """A model that compiles and yet cannot run should fail its load, and not its first request."""
    try:
        prompt = "a" if takes_text else ov.Tensor(np.ones((1, 2), np.int64))
        handle = pipeline.add_request(0, prompt, config)
        while pipeline.has_non_finished_requests():
            pipeline.step()
        handle.stop()
    except RuntimeError as error:
        raise ConfigError(f"the model loads, but cannot generate: {one_line(error)}") from error


def generation_config(decoding: Decoding, options: TextOptions, choices: int, logprobs: bool) -> Any:
    config = genai.GenerationConfig(apply_chat_template=False, num_return_sequences=choices)
    for name in _SAME_NAMES:
        setattr(config, name, getattr(decoding, name))
    config.max_new_tokens, config.logprobs = decoding.max_new_tokens or 1, int(logprobs)
    config.rng_seed = decoding.seed % 2**32
    config.stop_criteria = genai.StopCriteria.__members__[_STOP_CRITERIA[decoding.early_stopping]]
    config.stop_token_ids, config.ignore_eos = decoding.end_tokens, not decoding.end_tokens
    config.eos_token_id = min(decoding.end_tokens, default=-1)  # or GenAI adds the tokenizer's
    if decoding.top_k > 0:
        config.top_k = decoding.top_k
    if decoding.no_repeat_ngram_size:
        config.no_repeat_ngram_size = decoding.no_repeat_ngram_size
    if options.draft and decoding.assistant_confidence_threshold:
        config.assistant_confidence_threshold = decoding.assistant_confidence_threshold
    elif options.draft or options.prompt_lookup:
        config.num_assistant_tokens = decoding.num_assistant_tokens
    if options.prompt_lookup:
        config.max_ngram_size = decoding.max_ngram_size
    try:
        config.validate()
    except RuntimeError as error:
        raise InvalidArgument(f"these sampling options cannot be used together: {one_line(error)}") from None
    return config


def own_properties(spec: ModelSpec, threads: int) -> Json:
    """OpenVINO's properties for the model that `spec` serves."""
    return _properties(spec, spec.device, threads) | spec.openvino.properties()


def _properties(spec: ModelSpec, device: str, threads: int) -> Json:
    """OpenVINO's own KV cache has 8 bits, whose rounding depends on the other requests in a step."""
    given: Json = {"INFERENCE_NUM_THREADS": threads} if device == "CPU" else {}
    if given and spec.full_precision and "INFERENCE_PRECISION_HINT" not in spec.openvino.properties():
        given["INFERENCE_PRECISION_HINT"] = given["KV_CACHE_PRECISION"] = "f32"
    return given


def _scheduler(scheduling: Scheduling) -> Any:
    config, given = genai.SchedulerConfig(), asdict(scheduling)
    if eviction := given.pop("cache_eviction_config"):
        eviction = _with_enum(eviction, "aggregation_mode", genai.AggregationMode)
        if crush := eviction.pop("kv_crush_config", None):
            crush = _with_enum(crush, "anchor_point_mode", genai.KVCrushAnchorPointMode)
            eviction["kvcrush_config"] = genai.KVCrushConfig(**crush)
        config.cache_eviction_config, config.use_cache_eviction = genai.CacheEvictionConfig(**eviction), True
    if sparse := given.pop("sparse_attention_config"):
        sparse = _with_enum(sparse, "mode", genai.SparseAttentionMode)
        config.sparse_attention_config = genai.SparseAttentionConfig(**sparse)
        config.use_sparse_attention = True
    for name, value in given.items():
        setattr(config, name, value)
    return config


def _with_enum(fields: Json, key: str, kind: Any) -> Json:
    return {name: kind.__members__[value] if name == key else value for name, value in fields.items()}
