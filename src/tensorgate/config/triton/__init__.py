"""Turns a Triton `config.pbtxt` into a spec.

A setting is honoured, or refused if its neglect would change answers, or else named in one warning. What
needs the loaded model is left to `engine.triton`, which finds the whole config on the spec.
"""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath

from google.protobuf import json_format, text_format
from msgspec.structs import replace

from tensorgate.config import pbtxt
from tensorgate.config.files import MAX_PBTXT_BYTES, parse_labels, prefixed
from tensorgate.config.pipelines import AliasEntry, NodeEntry, PipelineEntry, PipelineSpec, SourceEntry
from tensorgate.config.specs import ModelSpec, Spec, VersionPolicy
from tensorgate.config.triton import backends, checks
from tensorgate.config.triton.model_config import (
    IDLE_MICROSECONDS,
    Config,
    ModelConfig,
    default_count,
    name_backend,
    slots_per_instance,
)
from tensorgate.core.scheduling.settings import Batching, LevelPolicy, Priorities, QueueLimits, SequenceLimits
from tensorgate.errors import ConfigError, InvalidArgument, brief

log = logging.getLogger(__name__)

FILE_NAME = "config.pbtxt"
MAX_INSTANCES = 256

Read = Callable[[str], bytes]


def apply_config(spec: ModelSpec, read: Read, model_file: Callable[[], str] = str) -> Spec:
    """`read` gives a file in the model's folder. Its own errors pass through: the file may yet arrive.

    `model_file` gives the name of the newest version's model, and is asked only if the config has no backend.
    """
    config = pbtxt.parse(ModelConfig, read(FILE_NAME), FILE_NAME)
    with prefixed(repr(FILE_NAME)):
        if refusals := list(checks.refusals(config)):
            raise ConfigError(". ".join(refusals))
        labels = {
            each.name: parse_labels(read(_inside("label_filename", each.label_filename)), each.label_filename)
            for each in config.output
            if each.label_filename
        }
        spec = replace(
            spec,
            policy=_policy(config.version_policy) or spec.policy,
            class_labels=spec.class_labels | labels,
            triton=replace(spec.triton, config=_kept(config), data={f: read(f) for f in _data_files(config)}),
        )
        named_file = config.default_model_filename
        if not (named_file or config.backend or config.platform or config.HasField("ensemble_scheduling")):
            config.default_model_filename = file if (file := model_file()) in backends.TELLING_FILES else ""
        name_backend(config)
        result = (
            _ensemble(spec, config)
            if config.HasField("ensemble_scheduling")
            else _model(replace(spec, file=spec.file or named_file or None), config)
        )
    if ignored := dict.fromkeys(checks.ignored(config, spec)):
        log.warning("%s of model %r: these have no effect here: %s", FILE_NAME, spec.name, ", ".join(ignored))
    return result


def from_json(name: str, text: str) -> bytes:
    """The config.pbtxt that a load call's config stands for."""
    if len(text) > MAX_PBTXT_BYTES:
        raise InvalidArgument(f"the config has {len(text)} characters; the limit is {MAX_PBTXT_BYTES}")
    try:
        config = json_format.Parse(text, ModelConfig())
    except (json_format.ParseError, RecursionError) as error:
        detail = brief(str(error).partition("\n")[0], 200)
        raise InvalidArgument(f"the config is not a ModelConfig in JSON: {detail}") from None
    if config.name not in ("", name):
        raise InvalidArgument(f"the config is for model {brief(config.name)}; leave its name out")
    return text_format.MessageToString(config).encode()


def _kept(config: Config) -> bytes:
    """Without what can change while a loaded version stays as it is."""
    kept = ModelConfig()
    kept.CopyFrom(config)
    kept.ClearField("name")
    kept.ClearField("version_policy")
    return bytes(kept.SerializeToString(deterministic=True))


def _policy(policy: Config) -> VersionPolicy | None:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return VersionPolicy(latest=None)
        case "latest":
            if not policy.latest.num_versions:
                raise ConfigError("version_policy.latest would serve nothing; set num_versions to 1 or more")
            return VersionPolicy(latest=policy.latest.num_versions)
        case "specific":
            versions = tuple(sorted(set(policy.specific.versions)))
            if not versions or versions[0] < 0:
                raise ConfigError(
                    f"version_policy.specific has versions {brief(list(versions))}; "
                    "expected the numbers of one or more version folders"
                )
            return VersionPolicy(specific=versions)
    return None


def _inside(field: str, name: str) -> str:
    path = PureWindowsPath(name)  # it splits at either kind of slash
    if path.anchor or ".." in path.parts or not name.isprintable():
        raise ConfigError(f"{field} {brief(name)} must name a file inside the model's folder")
    return name.replace("\\", "/")


def _data_files(config: Config) -> Iterator[str]:
    for sample in config.model_warmup:
        names = (each.input_data_file for each in sample.inputs.values())
        yield from (f"warmup/{_inside('input_data_file', name)}" for name in names if name)
    for state in config.sequence_batching.state:
        names = (each.data_file for each in state.initial_state)
        yield from (f"initial_state/{_inside('data_file', name)}" for name in names if name)


def _model(spec: ModelSpec, config: Config) -> ModelSpec:
    counts = backends.instance_counts(config, spec.device)
    instances = sum(count or default_count(config) for count in counts or [0])
    if instances > MAX_INSTANCES:
        raise ConfigError(f"instance_group has a count of {instances}; the limit is {MAX_INSTANCES}")
    spec = replace(
        _with_batching(spec, config),
        slots=spec.slots or (instances if any(counts) else None),
        output_ranks={output.name: len(output.dims) for output in config.output if output.dims},
    )
    if config.HasField("sequence_batching"):
        idle_s = (config.sequence_batching.max_sequence_idle_microseconds or IDLE_MICROSECONDS) / 1e6
        limits = SequenceLimits(max_open=instances * slots_per_instance(config), idle_s=idle_s)
        processes = instances if config.backend in backends.KEEP_STATE else spec.processes
        spec = replace(spec, processes=processes, triton=replace(spec.triton, sequences=limits))
    return backends.configure(spec, config)


def _with_batching(spec: ModelSpec, config: Config) -> ModelSpec:
    most, sequences = config.max_batch_size, config.sequence_batching
    if config.HasField("dynamic_batching"):
        scheduler = config.dynamic_batching
        preferred, wait_us = scheduler.preferred_batch_size, scheduler.max_queue_delay_microseconds
        spec = replace(spec, queue=_with_priorities(spec.queue, scheduler))
        if not config.HasField("max_batch_size"):
            return spec
    elif sequences.HasField("oldest"):
        preferred, wait_us = (
            sequences.oldest.preferred_batch_size,
            sequences.oldest.max_queue_delay_microseconds,
        )
    elif config.HasField("sequence_batching"):
        enough = math.ceil(round(sequences.direct.minimum_slot_utilization * most, 3))
        wait_us = sequences.direct.max_queue_delay_microseconds if enough else 0
        preferred = range(enough, most) if wait_us else ()
    else:
        return replace(spec, batching="off") if config.HasField("max_batch_size") else spec
    if not most:
        return replace(spec, batching="off")
    ragged = tuple(each.name for each in config.input if each.allow_ragged_batch)
    return replace(
        spec,
        batching=Batching(max_size=most, max_wait_s=wait_us / 1e6, ragged=ragged),
        queue=replace(spec.queue, preferred_rows=frozenset(preferred)),
    )


def _with_priorities(queue: QueueLimits, batching: Config) -> QueueLimits:
    def level(policy: Config) -> LevelPolicy:
        return LevelPolicy(
            requests=policy.max_queue_size,
            timeout_s=policy.default_timeout_microseconds / 1e6,
            overridable=policy.allow_timeout_override,
            delays=policy.timeout_action == policy.DELAY,
        )

    priorities = Priorities(
        levels=batching.priority_levels,
        default=batching.default_priority_level,
        policy=level(batching.default_queue_policy),
        policies={number: level(policy) for number, policy in batching.priority_queue_policy.items()},
    )
    if priorities == Priorities():
        return queue
    asked = sum(each.requests for each in (priorities.policy, *priorities.policies.values()))
    return replace(queue, requests=max(queue.requests, asked), priorities=priorities)


def _ensemble(spec: ModelSpec, config: Config) -> PipelineSpec:
    """Each step is a node, named for its model, whose aliases are the ensemble's names for tensors."""
    steps: dict[str, Config] = {}
    sources = {each.name: "request" for each in config.input}
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        taken = step.model_name in (*steps, "request", "response")
        steps[name := f"{step.model_name} (step {number})" if taken else step.model_name] = step
        for tensor in step.output_map.values():
            if tensor in sources:
                raise ConfigError(
                    f"ensemble tensor {brief(tensor)} comes from both {sources[tensor]!r} and {name!r}"
                )
            sources[tensor] = name

    def link(name: str, tensor: str) -> dict[str, SourceEntry]:
        if tensor not in sources:
            raise ConfigError(f"ensemble tensor {brief(tensor)} is neither an input nor in any output_map")
        return {name: SourceEntry(node_name=sources[tensor], data_item=tensor)}

    nodes = tuple(
        NodeEntry(
            name=name,
            type="DL model",
            model_name=step.model_name,
            version=step.model_version if step.model_version > 0 else None,
            inputs=tuple(link(*pair) for pair in sorted(step.input_map.items())),
            outputs=tuple(AliasEntry(data_item=own, alias=to) for own, to in sorted(step.output_map.items())),
        )
        for name, step in steps.items()
    )
    outputs = tuple(link(each.name, each.name) for each in config.output)
    entry = PipelineEntry(
        name=spec.name, inputs=tuple(each.name for each in config.input), nodes=nodes, outputs=outputs
    )
    return PipelineSpec(
        name=spec.name,
        location=spec.location,
        policy=spec.policy,
        isolation="none",  # its models are isolated themselves
        hang_s=spec.hang_s,
        triton=spec.triton,
        entry=entry,
        class_labels=spec.class_labels,
    )
