"""OVMS's flags for generative models: pull one, and write the graph that says how to serve it."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, get_args

from tensorgate.backends import huggingface as tasks
from tensorgate.backends.llama_cpp.files import is_gguf
from tensorgate.cli.flags import SWITCH, between
from tensorgate.cli.ovms.loras import lora_options
from tensorgate.config.files import prefixed
from tensorgate.config.generative import Task
from tensorgate.config.graphs import GRAPH_FILE, GraphSpec
from tensorgate.config.ovms.document import Document
from tensorgate.errors import ConfigError
from tensorgate.graphs.ovms_generative import NODES, PipelineType, Pooling, graph_text

_COUNT = {"type": between(0, 2**31 - 1), "metavar": "N"}
_SIZE = {"metavar": "WxH"}
_TEXT = {"metavar": "NAME"}
_TASK_FLAGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("max_num_seqs", "max_num_batched_tokens", "cache_size", "cache_interval_multiplier"), _COUNT
    ),
    **dict.fromkeys(("max_prompt_len", "max_allowed_chunks", "num_streams"), _COUNT),
    **dict.fromkeys(("enable_prefix_caching", "dynamic_split_fuse", "enable_tool_guided_generation"), SWITCH),
    **dict.fromkeys(("normalize", "truncate"), SWITCH),
    **dict.fromkeys(("tool_parser", "reasoning_parser", "draft_source_model"), _TEXT),
    **dict.fromkeys(("kv_cache_precision", "model_distribution_policy"), _TEXT),
    **dict.fromkeys(("resolution", "max_resolution", "default_resolution"), _SIZE),
    **dict.fromkeys(("num_images_per_prompt", "max_num_images_per_prompt"), _COUNT),
    **dict.fromkeys(("default_num_inference_steps", "max_num_inference_steps"), _COUNT),
    "guidance_scale": {"type": between(0.0, 1000), "metavar": "X"},
    "source_loras": {"metavar": "ALIAS=SOURCE,..."},
    "pipeline_type": {"choices": PipelineType.__members__},
    "pooling": {"choices": Pooling.__members__},
}
"""Each sets an option of the graph's node, or an OpenVINO property of the same name in upper case."""

_OPTION_BY_FLAG = {
    "normalize": "normalize_embeddings",
    "draft_source_model": "draft_models_path",
    "source_loras": "lora_adapters",
}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generative models").add_argument
    add("--source_model", metavar="ORG/NAME", help="pull it into --model_repository_path, then serve it")
    add("--gguf_filename", metavar="FILE", help="the GGUF file to serve, of --source_model or --model_path")
    add("--pull", action="store_true", help="only pull it")
    add("--configure", action="store_true", help="only write the graph.pbtxt of --model_path")
    add("--task", choices=get_args(Task), metavar="TASK", help=f"{', '.join(NODES)} (default: recognised)")
    add("--overwrite_models", **SWITCH, help="pull it again")
    add("--weight-format", metavar="FORMAT", help="convert to this (default: int8, and only if needed)")
    add("--extra_quantization_params", metavar="TEXT", help="more arguments for optimum-cli")
    for name, options in _TASK_FLAGS.items():
        add(f"--{name}", **options, help=", ".join(task for task in NODES if _applies(name, task)))


def settle_flags(flags: Namespace) -> str | None:
    """Fills in what --source_model implies. Returns a complaint if the flags do not go together."""
    pulling = flags.pull or flags.weight_format or flags.extra_quantization_params or flags.overwrite_models
    if flags.config_path and (flags.source_model or flags.gguf_filename or _describes_a_graph(flags)):
        return "--config_path excludes --source_model, --task and the flags of a task"
    if flags.configure and (flags.source_model or not flags.model_path):
        return "--configure needs --model_path, and no --source_model"
    if flags.gguf_filename and not is_gguf(flags.gguf_filename):
        return "--gguf_filename must end in .gguf"
    if not flags.source_model:
        return "--pull and the flags for pulling need --source_model" if pulling else None
    if flags.model_path or not flags.model_repository_path:
        return "--source_model needs --model_repository_path, and no --model_path"
    flags.model_name = flags.model_name or flags.source_model
    flags.model_path = str(Path(flags.model_repository_path).resolve() / flags.source_model)
    return None


def prepare(flags: Namespace) -> GraphSpec | None:
    """Pulls and writes what the flags ask for. Returns their graph, unless the folder now holds it."""
    if not (flags.source_model or flags.gguf_filename or flags.configure or _describes_a_graph(flags)):
        return None
    if flags.task and flags.task not in NODES:
        raise ConfigError(f"the task {flags.task} is not supported; the tasks are {', '.join(NODES)}")
    folder = Path(flags.model_path).absolute()
    source, file = flags.source_model, flags.gguf_filename
    task = _pull(flags, source, folder, None if file else flags.task, file) if source else None
    if is_gguf(folder.name) and folder.is_file():
        folder, file = folder.parent, folder.name
    if not folder.is_dir():
        raise ConfigError(f"--model_path {str(folder)!r} is not a local folder")
    if file and not (folder / file).is_file():
        file = Path(file).name  # a pull keeps no subfolder
        if not (folder / file).is_file():
            raise ConfigError(f"{str(folder)!r} has no {file!r}; to pull it there, add --overwrite_models")
    described = _describes_a_graph(flags) or flags.target_device or flags.plugin_config
    if flags.source_model and not described and (folder / GRAPH_FILE).exists():
        return None  # it may have been edited
    task = flags.task or ("text_generation" if file else task or tasks.folder_task(folder))
    if task not in NODES:
        raise ConfigError(f"cannot tell the task of {str(folder)!r}; give --task, one of {', '.join(NODES)}")
    text = _graph(flags, task, folder, file or "")
    if not (flags.source_model or flags.configure):
        return GraphSpec(name=flags.model_name, folder=str(folder), file="--task", text=text.encode())
    with prefixed(f"cannot write {str(folder / GRAPH_FILE)!r}", OSError):
        (draft := folder / f".{GRAPH_FILE}").write_text(text, encoding="utf-8")
        draft.replace(folder / GRAPH_FILE)
    return None


def _describes_a_graph(flags: Namespace) -> bool:
    return any(getattr(flags, name) is not None for name in ("task", *_TASK_FLAGS))


def _pull(
    flags: Namespace, name: str, folder: Path, task: Task | None, file: str | None = None
) -> Task | None:
    from tensorgate.repository import hub, pulling

    if hub.parse(f"hf://{name}").name != name:
        raise ConfigError(f"{name!r} is not ORG/NAME")
    with prefixed("--extra_quantization_params", ValueError):
        more = tuple(shlex.split(flags.extra_quantization_params or ""))
    options = pulling.PullOptions(task, flags.weight_format, more, "int8", to_serve=not flags.pull)
    url = f"hf://{name}/{file}" if file else f"hf://{name}"
    return pulling.pull(url, options, folder, bool(flags.overwrite_models)).task


def _applies(flag: str, task: str) -> bool:
    node = NODES[task]
    return (
        flag.upper() in node.properties or _OPTION_BY_FLAG.get(flag, flag) in node.options.__struct_fields__
    )


def _graph(flags: Namespace, task: str, folder: Path, file: str) -> str:
    given = {name: value for name in sorted(_TASK_FLAGS) if (value := getattr(flags, name)) is not None}
    if strays := [name for name in given if not _applies(name, task)]:
        raise ConfigError(f"--{strays[0]} does not apply to the task {task}")
    properties = Document(flags.plugin_config or "{}", "--plugin_config").value
    if not isinstance(properties, dict):
        raise ConfigError("--plugin_config must be a JSON object")
    for name in (*NODES[task].properties, "CACHE_DIR"):
        given.pop(name.lower(), None)
        if value := getattr(flags, name.lower()):
            properties[name] = value
    if draft := given.get("draft_source_model"):
        given["draft_source_model"] = place = draft.replace("/", "-")
        _pull(flags, draft, folder / place, "text_generation")
    if loras := given.pop("source_loras", None):
        given |= lora_options(loras, folder)
    if _applies("enable_prefix_caching", task):
        given.setdefault("enable_prefix_caching", True)
    options = {
        "models_path": f"./{file}",
        "device" if _applies("device", task) else "target_device": flags.target_device or None,
        "plugin_config": json.dumps(properties) if properties else None,
    }
    return graph_text(task, options | {_OPTION_BY_FLAG.get(name, name): each for name, each in given.items()})
