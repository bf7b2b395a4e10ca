"""From a model's entry to its spec."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from msgspec.structs import asdict, replace

from tensorgate.config import overlaid
from tensorgate.config.files import BadValue
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.ovms.entries import BatchingEntry, ModelEntry, PerChannel, PolicyEntry
from tensorgate.config.rollouts import rollout_settings
from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.core.scheduling.settings import Batching, SequenceLimits

_ANSWER_KEYS = [
    "mean",
    "scale",
    "color_format",
    "layout",
    "precision",
    "shape",
    "batch_size",
    "stateful",
    "model_version_policy",
]
_STATEFUL_KEYS = ("low_latency_transformation", "idle_sequence_cleanup", "max_sequence_number")


def locate(base_path: str, folder: Path) -> str:
    """A URL as it is, and a path made absolute. Links stay unresolved, so that a swap is noticed."""
    if base_path.lower().startswith("azfs://"):
        raise BadValue("azfs:// is not supported; mount the share, or use blobs with az://", "base_path")
    if "://" in base_path:
        return base_path.rstrip("/")
    if ".." in PurePosixPath(base_path).parts or "\0" in base_path:
        raise BadValue("a path may not contain '..' or NUL; use an absolute path", "base_path")
    return os.path.abspath(folder / base_path)  # noqa: PTH100


def model_spec(entry: ModelEntry, location: str, defaults: ModelSpec) -> ModelSpec:
    """`defaults` is what the command line says. Its `sequences` apply only if the entry is stateful."""
    if entry.custom_loader_options is not None:
        raise BadValue(
            "C++ custom loaders are not supported; serve the model's files", "custom_loader_options"
        )
    spec = overlaid(
        defaults,
        name=entry.name,
        location=location,
        policy=entry.model_version_policy and _policy(entry.model_version_policy),
        labels=entry.version_labels,
        isolation=entry.isolation,
        hang_s=entry.hang_seconds,
        ray=entry.ray,
        pinned=entry.pinned,
        device=(entry.target_device or "").replace(" ", "").upper() or None,
        batching=_batching(entry.batching) if isinstance(entry.batching, BatchingEntry) else entry.batching,
        queue=entry.queue and overlaid(defaults.queue, **asdict(entry.queue)),
        slots=entry.nireq or None,
        threads=entry.threads,
        task=entry.task,
        options=entry.options,
        full_precision=entry.full_precision,
        allow_remote_code=entry.allow_remote_code,
        openvino=_openvino(entry, defaults.openvino),
    )
    runtime = (entry.runtime or "").strip().lower()
    return replace(
        spec,
        runtime=None if runtime == "auto" else runtime or defaults.runtime,
        sequences=_sequences(entry, defaults.sequences or SequenceLimits()),
        rollout=rollout_settings(entry.rollout, defaults.rollout),
    )


def refuse_misspellings(keys: Collection[str]) -> None:
    """Most unknown keys only get a warning, but without one of these a model gives other answers."""
    for key in filter(lambda key: key[:1].isalpha() and key not in ModelEntry.__struct_fields__, keys):
        word = key[:100].lower()
        for meant in _ANSWER_KEYS:
            if meant not in keys and (
                sorted(word) == sorted(meant) or get_close_matches(word, [meant], cutoff=0.8)
            ):
                raise BadValue(f"this key is unknown; write {meant!r}, or remove it", key)


def _policy(entry: PolicyEntry) -> VersionPolicy:
    if [entry.latest, entry.specific, entry.all].count(None) != 2:
        raise BadValue('expected exactly one of "latest", "specific" and "all"', "model_version_policy")
    if entry.specific:
        return VersionPolicy(specific=tuple(entry.specific.versions))
    return VersionPolicy(latest=entry.latest.num_versions if entry.latest else None)


def _batching(entry: BatchingEntry) -> Batching:
    sizes = tuple(sorted(set(entry.allowed_sizes or ())))
    if sizes and entry.max_size not in (None, sizes[-1]):
        raise BadValue(f"the largest of allowed_sizes must equal max_size, {entry.max_size}", "batching")
    limits = overlaid(Batching(), **asdict(entry))
    return replace(limits, allowed_sizes=sizes, max_size=sizes[-1]) if sizes else limits


def _sequences(entry: ModelEntry, usual: SequenceLimits) -> SequenceLimits | None:
    if not entry.stateful:
        for key in _STATEFUL_KEYS:
            if getattr(entry, key) is not None:
                raise BadValue("only a stateful model takes this; set stateful to true", key)
        return None
    limits = overlaid(usual, max_open=entry.max_sequence_number)
    return replace(limits, idle_s=None) if entry.idle_sequence_cleanup is False else limits


def _openvino(entry: ModelEntry, usual: OpenVINOOptions) -> OpenVINOOptions:
    options = overlaid(
        usual,
        shape=entry.shape or None,
        batch_size=None if entry.batch_size in (None, "") else str(entry.batch_size),
        layout=entry.layout or None,
        mean=_per_channel(entry.mean),
        scale=_per_channel(entry.scale),
        color_format=entry.color_format or None,
        precision=entry.precision or None,
        plugin_config={key: str(value) for key, value in entry.plugin_config.items()} or None,
        low_latency_transformation=entry.low_latency_transformation,
        allow_cache=entry.allow_cache,
    )
    options.check()
    return options


def _per_channel(value: PerChannel | None) -> str | None:
    return None if value in (None, "") else str(value).replace(" ", "")
