"""TensorFlow Serving's configuration: its list of models, and its batching, monitoring and SSL files."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from tensorgate.config import pbtxt
from tensorgate.config.files import MAX_PBTXT_BYTES, prefixed, read_bytes
from tensorgate.config.server import MetricsSettings, Tls
from tensorgate.config.specs import ModelSpec, Spec, VersionPolicy
from tensorgate.core.protos import schema
from tensorgate.core.scheduling.settings import Batching
from tensorgate.errors import ConfigError, FailedPrecondition, InvalidArgument, brief

VERSION_FILE = "batching_params.pbtxt"
MAX_THREADS = 4096
MAX_MODELS = 10_000
_TENSORFLOW = 1
METRICS_PATH = "/monitoring/prometheus/metrics"

_UNSUPPORTED = {
    "custom_model_config": "list the models in model_config_list",
    "log_collector_config": "requests are not logged, so remove logging_config",
    "sampling_config": "requests are not logged, so remove logging_config",
}


def read_message(kind: str, file: Path) -> Any:
    data = read_bytes(file, MAX_PBTXT_BYTES)
    return pbtxt.parse(getattr(schema("tfserving"), kind), data, str(file), _UNSUPPORTED)


def read_monitoring(file: Path) -> MetricsSettings:
    prometheus = read_message("MonitoringConfig", file).prometheus_config
    path = prometheus.path or METRICS_PATH
    if not path.startswith("/"):
        raise ConfigError(f"{str(file)!r}: the path {brief(path)} must begin with a slash")
    return MetricsSettings(path if prometheus.enable else None, tfserving=True)


def read_ssl(file: Path) -> Tls:
    config = read_message("SSLConfig", file)
    for field in ("server_key", "server_cert", *(["custom_ca"] if config.client_verify else [])):
        if "-----BEGIN" not in getattr(config, field):
            raise ConfigError(f"{str(file)!r}: {field} must hold the text of a PEM file, not its path")
    client_ca = config.custom_ca.encode() if config.client_verify else None
    return Tls(config.server_cert.encode(), config.server_key.encode(), client_ca)


class ModelList:
    """The source of `tensorgate tfserving`: a list that the config file and the reload call both replace."""

    def __init__(self, defaults: ModelSpec, roots: Iterable[str] = (), free_labels: bool = False) -> None:
        """`free_labels` lets a new label name a version that is not available."""
        self.defaults = defaults
        self.current: Sequence[Spec] = ()
        self.roots = set(roots)
        """The folders under which a reload call may name paths."""
        self.free_labels = free_labels
        self._roots_are_given = bool(self.roots)

    def specs(self) -> Sequence[Spec]:
        return self.current

    def trust(self, specs: Iterable[Spec]) -> None:
        """Unless the roots were given, the folders that hold the operator's own models are the roots.

        Not one that every user may write to, as /tmp, since a model can be code.
        """
        if self._roots_are_given:
            return
        for location in (spec.location.rstrip("/") for spec in specs if spec.location):
            parent = location.rpartition("/")[0]
            is_root = parent and not parent.endswith("/") and not _is_public(parent)
            self.roots |= {location, parent} if is_root else {location}

    def may_name(self, location: str) -> bool:
        if any(spec.location == location for spec in self.current):
            return True
        path = _real(location)
        return ".." not in path.parts and any(path.is_relative_to(_real(root)) for root in tuple(self.roots))

    def check_labels(self, specs: Iterable[Spec], available: Callable[[str], Collection[int]]) -> None:
        """A label that moved to a version which is not ready would cut off its clients."""
        before = {spec.name: spec.labels for spec in self.current}
        for spec in specs:
            for label, version in spec.labels.items():
                old = before.get(spec.name, {}).get(label)
                if version in available(spec.name) or old == version or (old is None and self.free_labels):
                    continue
                raise FailedPrecondition(unavailable_label(spec.name, label, version))


def _is_public(folder: str) -> bool:
    try:
        return bool(Path(folder).stat().st_mode & stat.S_IWOTH)
    except OSError:  # it is in a bucket, or yet to be made
        return False


def unavailable_label(name: str, label: str, version: int) -> str:
    return (
        f"label {brief(label)} names version {version} of model {brief(name)}, which is not available; "
        "load the version first, and then give it the label"
    )


def specs_of(config: Any, defaults: ModelSpec, served: Mapping[str, Spec] | None = None) -> list[Spec]:
    """A model that is `served` from the same place keeps the settings that this format cannot express."""
    if not config.HasField("model_config_list"):
        raise InvalidArgument("the configuration has no model_config_list")
    entries = config.model_config_list.config
    if len(entries) > MAX_MODELS:
        raise InvalidArgument(f"the configuration has {len(entries)} models; the limit is {MAX_MODELS}")
    specs: dict[str, Spec] = {}
    for entry in entries:
        if problem := "it is listed twice" if entry.name in specs else _problem(entry):
            raise InvalidArgument(f"model {brief(entry.name)}: {problem}")
        location = entry.base_path.rstrip("/") or "/"
        old = served.get(entry.name) if served else None
        specs[entry.name] = replace(
            old if old and old.location == location else defaults,
            name=entry.name,
            location=location,
            policy=_policy(entry.model_version_policy),
            labels=dict(entry.version_labels),
        )
    return list(specs.values())


def _problem(entry: Any) -> str | None:
    if not entry.name:
        return "it has no name"
    if not (entry.base_path.startswith("/") or "://" in entry.base_path) or "\0" in entry.base_path:
        return f"base_path is {brief(entry.base_path)}; expected an absolute path or a bucket's URL"
    if entry.HasField("logging_config"):
        return "requests are not logged, so remove logging_config"
    if (entry.model_platform, entry.model_type) not in (("tensorflow", 0), ("", _TENSORFLOW)):
        found = brief(entry.model_platform) + (" beside a model_type" if entry.model_type else "")
        return f'model_platform is {found}; expected just "tensorflow", which stands for every format'
    return None


def _policy(policy: Any) -> VersionPolicy:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return VersionPolicy(latest=None)
        case "specific":
            return VersionPolicy(specific=tuple(policy.specific.versions))
    return VersionPolicy(latest=policy.latest.num_versions or 1)


def _real(location: str) -> PurePosixPath:
    return PurePosixPath(location if "://" in location else os.path.realpath(location))


def with_batching(spec: ModelSpec, file: Path | None) -> ModelSpec:
    """Without a file, TensorFlow Serving's defaults apply."""
    given = read_message("BatchingParameters", file) if file else schema("tfserving").BatchingParameters()
    with prefixed(repr(str(file))):
        return _batched(given, spec)


def with_version_batching(spec: ModelSpec, version: Path) -> ModelSpec:
    """The limits in the folder of a version. One that has none is not batched."""
    for file in (version / VERSION_FILE, version / "assets.extra" / VERSION_FILE):
        if file.is_file():
            return with_batching(spec, file)
    return replace(spec, batching="off")


def _batched(given: Any, spec: ModelSpec) -> ModelSpec:
    def number(field: str, default: int, least: int = 1) -> int:
        if not given.HasField(field):
            return default
        if (value := int(getattr(given, field).value)) < least:
            raise ConfigError(f"{field} is {value}; expected {least} or more")
        return value

    request_rows = run_rows = number("max_batch_size", 1000)
    if given.enable_large_batch_splitting.value:
        run_rows = number("max_execution_batch_size", request_rows)
    allowed = list(given.allowed_batch_sizes)
    if allowed and (allowed != sorted(set(allowed)) or allowed[0] < 1 or allowed[-1] != run_rows):
        raise ConfigError(f"allowed_batch_sizes is {allowed}; it must rise, and end at {run_rows}")
    batching = Batching(
        max_size=run_rows,
        max_wait_s=number("batch_timeout_micros", 0, least=0) / 1e6,
        allowed_sizes=tuple(allowed),
        pad_lengths=given.pad_variable_length_inputs,
        max_request_size=request_rows,
    )
    # Our queue counts requests, and the fullest of theirs holds one for each row.
    queue = replace(spec.queue, requests=number("max_enqueued_batches", 10) * run_rows)
    slots = min(number("num_batch_threads", 0), MAX_THREADS) or None
    return replace(spec, batching=batching, queue=queue, slots=slots)
