"""OVMS's flags for generative models: pull one, and write the graph that says how to serve it."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from tensorgate.backends import huggingface as tasks
from tensorgate.cli.flags import between
from tensorgate.config.generative import Task
from tensorgate.config.graphs import GRAPH_FILE, GraphSpec
from tensorgate.config.ovms.document import Document
from tensorgate.config.specs import Spec
from tensorgate.core.scheduling.settings import HANG_S
from tensorgate.errors import ConfigError

_COUNT: dict[str, Any] = {"type": between(0, 2**31 - 1), "metavar": "N"}
_SWITCH: dict[str, Any] = {"type": str.lower, "choices": ("true", "false"), "nargs": "?", "const": "true"}
_TEXT: dict[str, Any] = {"metavar": "NAME"}
"""Of the options in a graph, only these are quoted."""
_STREAMS = {"num_streams": _COUNT}


class Node(NamedTuple):
    calculator: str
    options: str
    resources: str
    flags: dict[str, dict[str, Any]]
    payload: str = "HTTP_"
    device: str = "target_device"


NODES = {
    "text_generation": Node(
        "HttpLLMCalculator",
        "LLMCalculatorOptions",
        "LLM_NODE_RESOURCES:llm",
        dict.fromkeys(("max_num_seqs", "max_num_batched_tokens", "cache_size", "max_prompt_len"), _COUNT)
        | dict.fromkeys(("enable_prefix_caching", "dynamic_split_fuse"), _SWITCH)
        | dict.fromkeys(("tool_parser", "reasoning_parser", "draft_source_model"), _TEXT)
        | dict.fromkeys(("kv_cache_precision", "model_distribution_policy"), _TEXT)
        | {
            "cache_interval_multiplier": _COUNT,
            "enable_tool_guided_generation": _SWITCH,
            "pipeline_type": {"choices": ("AUTO", "LM", "LM_CB", "VLM", "VLM_CB", "OMNI")},
        },
        device="device",
    ),
    "embeddings": Node(
        "EmbeddingsCalculatorOV",
        "EmbeddingsCalculatorOVOptions",
        "EMBEDDINGS_NODE_RESOURCES:embeddings_servable",
        {"normalize": _SWITCH, "truncate": _SWITCH, "pooling": {"choices": ("CLS", "LAST", "MEAN")}}
        | _STREAMS,
        payload="",
    ),
    "rerank": Node(
        "RerankCalculatorOV",
        "RerankCalculatorOVOptions",
        "RERANK_NODE_RESOURCES:rerank_servable",
        {"max_allowed_chunks": _COUNT} | _STREAMS,
        payload="",
    ),
    "speech2text": Node("S2tCalculator", "S2tCalculatorOptions", "STT_NODE_RESOURCES:s2t_servable", _STREAMS),
}
_TASK_FLAGS = {name: options for node in NODES.values() for name, options in node.flags.items()}
_PROPERTIES = (
    "num_streams",
    "kv_cache_precision",
    "max_prompt_len",
    "model_distribution_policy",
    "cache_dir",
)
"""Flags that go into `plugin_config`, in upper case."""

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
    [type.googleapis.com/mediapipe.{node.options}] {{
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


class GraphInMemory(NamedTuple):
    """A source of the one graph that `--model_path` with `--task` describes."""

    name: str
    folder: str
    text: bytes
    hang_s: float = HANG_S

    def specs(self) -> Sequence[Spec]:
        return [
            GraphSpec(
                name=self.name,
                folder=self.folder,
                file="--task",
                text=self.text,
                ovms=True,
                hang_s=self.hang_s,
            )
        ]


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generative models").add_argument
    add("--source_model", metavar="ORG/NAME", help="pull it into --model_repository_path, then serve it")
    add("--pull", action="store_true", help="only pull it")
    add("--configure", action="store_true", help="only write the graph.pbtxt of --model_path")
    add("--task", choices=get_args(Task), metavar="TASK", help=f"{', '.join(NODES)} (default: recognised)")
    add("--overwrite_models", **_SWITCH, help="pull it again")
    add("--weight-format", metavar="FORMAT", help="convert to this (default: int8, and only if needed)")
    add("--extra_quantization_params", metavar="TEXT", help="more arguments for optimum-cli")
    for name, options in _TASK_FLAGS.items():
        add(f"--{name}", **options, help=", ".join(task for task in NODES if name in NODES[task].flags))


def settle_flags(flags: Namespace) -> str | None:
    """Fills in what --source_model implies. Returns a complaint if the flags do not go together."""
    pulling = flags.pull or flags.weight_format or flags.extra_quantization_params or flags.overwrite_models
    if flags.config_path and (flags.source_model or _describes_a_graph(flags)):
        return "--config_path excludes --source_model, --task and the flags of a task"
    if flags.configure and (flags.source_model or not flags.model_path):
        return "--configure needs --model_path, and no --source_model"
    if not flags.source_model:
        return "--pull and the flags for pulling need --source_model" if pulling else None
    if flags.model_path or not flags.model_repository_path:
        return "--source_model needs --model_repository_path, and no --model_path"
    flags.model_name = flags.model_name or flags.source_model
    flags.model_path = str(Path(flags.model_repository_path).resolve() / flags.source_model)
    return None


def prepare(flags: Namespace) -> GraphInMemory | None:
    """Pulls and writes what the flags ask for. None if the folder itself then says how to serve it."""
    if not (flags.source_model or flags.configure or _describes_a_graph(flags)):
        return None
    if flags.task and flags.task not in NODES:
        raise ConfigError(f"the task {flags.task} is not supported; the tasks are {', '.join(NODES)}")
    folder = Path(flags.model_path).absolute()
    task = _pull(flags, flags.source_model, folder, flags.task) if flags.source_model else None
    if not folder.is_dir():
        raise ConfigError(f"--model_path {str(folder)!r} is not a local folder")
    described = _describes_a_graph(flags) or flags.target_device or flags.plugin_config
    if flags.source_model and not described and (folder / GRAPH_FILE).exists():
        return None  # it may have been edited
    task = flags.task or task or tasks.folder_task(folder)
    if task not in NODES:
        raise ConfigError(f"cannot tell the task of {str(folder)!r}; give --task, one of {', '.join(NODES)}")
    text = _graph(flags, task, folder)
    if not (flags.source_model or flags.configure):
        return GraphInMemory(flags.model_name, str(folder), text.encode(), flags.hang_seconds)
    try:
        (draft := folder / f".{GRAPH_FILE}").write_text(text, encoding="utf-8")
        draft.replace(folder / GRAPH_FILE)
    except OSError as error:
        raise ConfigError(f"cannot write {str(folder / GRAPH_FILE)!r}: {error.strerror}") from None
    return None


def _describes_a_graph(flags: Namespace) -> bool:
    return any(getattr(flags, name) is not None for name in ("task", *_TASK_FLAGS))


def _pull(flags: Namespace, name: str, folder: Path, task: Task | None) -> Task | None:
    from tensorgate.repository import hub, pulling

    if hub.parse(f"hf://{name}").name != name:
        raise ConfigError(f"{name!r} is not ORG/NAME")
    try:
        more = tuple(shlex.split(flags.extra_quantization_params or ""))
    except ValueError as error:
        raise ConfigError(f"--extra_quantization_params: {error}") from None
    options = pulling.PullOptions(task, flags.weight_format, more, "int8", to_serve=not flags.pull)
    return pulling.pull(f"hf://{name}", options, folder, flags.overwrite_models == "true").task


def _graph(flags: Namespace, task: str, folder: Path) -> str:
    node = NODES[task]
    given = {name: value for name in _TASK_FLAGS if (value := getattr(flags, name)) is not None}
    if strays := sorted(given.keys() - node.flags.keys()):
        raise ConfigError(f"--{strays[0]} does not apply to the task {task}")
    properties = Document(flags.plugin_config or "{}", "--plugin_config").value
    if not isinstance(properties, dict):
        raise ConfigError("--plugin_config must be a JSON object")
    properties |= {name.upper(): value for name in _PROPERTIES if (value := getattr(flags, name))}
    texts = {"models_path": "./", node.device: flags.target_device}
    texts["plugin_config"] = properties and json.dumps(properties)
    if draft := given.pop("draft_source_model", None):
        texts["draft_models_path"] = place = draft.replace("/", "-")
        _pull(flags, draft, folder / place, "text_generation")
    if task == "text_generation":
        given.setdefault("enable_prefix_caching", "true")
    options = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items() if text}
    for name in sorted(given.keys() - set(_PROPERTIES)):
        value = json.dumps(given[name], ensure_ascii=False) if node.flags[name] is _TEXT else given[name]
        options["normalize_embeddings" if name == "normalize" else name] = value
    lines = "\n".join(f"      {name}: {value}" for name, value in options.items())
    return _GRAPH.format(
        node=node, task=task, options=lines, loopback=_LOOPBACK * (task == "text_generation")
    )
