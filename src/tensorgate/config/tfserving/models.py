"""A ModelServerConfig, from a file or from the reload call, as the specs to serve."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from tensorgate.config.specs import ModelSpec, Spec, VersionPolicy
from tensorgate.errors import FailedPrecondition, InvalidArgument, brief

MAX_MODELS = 10_000
_TENSORFLOW = 1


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
        """Unless the roots were given, the folders that hold the operator's own models are the roots."""
        if self._roots_are_given:
            return
        for location in (spec.location.rstrip("/") for spec in specs if spec.location):
            parent = location.rpartition("/")[0]
            self.roots |= {location, parent} if parent and not parent.endswith("/") else {location}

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
