"""Pipelines as a config file describes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tensorgate.config.cluster import Placement
from tensorgate.config.specs import Invalid, ModelSpec, Spec

MAX_SHARDS = 10_000

SplitCount = Annotated[int, Meta(ge=-1, le=MAX_SHARDS)]
"""-1 and 0 both take the count from the tensor."""


class SourceEntry(Struct, frozen=True, kw_only=True):
    node_name: str
    data_item: str
    """An alias of that node, or an input of the pipeline when the node is `request`."""


LinkEntry = Annotated[dict[str, SourceEntry], Meta(min_length=1)]
"""By the name of the input, or of the pipeline's output, that is fed."""


class AliasEntry(Struct, frozen=True, kw_only=True):
    data_item: str
    alias: str


class NodeEntry(Struct, frozen=True, kw_only=True):
    name: str
    type: Literal["DL model", "custom", "python"]
    inputs: tuple[LinkEntry, ...]
    outputs: tuple[AliasEntry, ...]
    model_name: str | None = None
    version: Annotated[int, Meta(ge=1)] | None = None
    library_name: str | None = None
    file: str | None = None
    """A Python node's source, absolute or relative to the config file."""
    function: str | None = None
    """The function or class in that file."""
    params: dict[str, str] = {}
    demultiply_count: SplitCount | None = None
    gather_from_node: str | None = None


class PipelineEntry(Struct, frozen=True, kw_only=True):
    """An item of `pipeline_config_list`."""

    name: str
    inputs: tuple[str, ...]
    nodes: tuple[NodeEntry, ...]
    outputs: tuple[LinkEntry, ...]
    demultiply_count: SplitCount | None = None
    isolation: Literal["auto", "none", "process"] | None = None
    hang_seconds: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    ray: Placement = Placement()
    """Runs its Python and custom nodes in replicas."""


class LibraryEntry(Struct, frozen=True, kw_only=True):
    """An item of `custom_node_library_config_list`."""

    name: str
    base_path: str


class PipelineSpec(Spec, frozen=True, kw_only=True):
    """A pipeline or a Triton ensemble. It is built again when one of its models or files changes."""

    entry: PipelineEntry
    code: dict[str, str] = {}
    """By node, the absolute path of its Python file, or of its library if that is declared."""
    class_labels: dict[str, tuple[str, ...]] = {}
    """An ensemble's own. Its other outputs have those of the models that give them."""

    @property
    def is_ensemble(self) -> bool:
        return self.triton.config is not None

    @property
    def uses(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.model_name for node in self.entry.nodes if node.model_name))

    @property
    def watches(self) -> tuple[str, ...]:
        return tuple(self.code.values())


_KEY_BY_TYPE = {"DL model": "model_name", "custom": "library_name", "python": "file"}


def pipeline_spec(
    entry: PipelineEntry, libraries: Sequence[LibraryEntry], base_dir: Path, usual: Spec
) -> Spec:
    """Never raises: an entry that cannot be used becomes `Invalid`, and the rest of its file is served."""
    paths = {library.name: library.base_path for library in reversed(libraries)}  # the first of a name wins
    code = {}
    for node in entry.nodes:
        if mistake := _mistake(node, paths):
            return Invalid(name=entry.name, reason=f"pipeline {entry.name!r}, node {node.name!r}: {mistake}")
        if (path := node.file if node.library_name is None else paths.get(node.library_name)) is not None:
            code[node.name] = str((base_dir / path).absolute())
    return PipelineSpec(
        name=entry.name,
        entry=entry,
        code=code,
        ovms=usual.ovms,
        isolation=entry.isolation or (usual.isolation if code else "none"),  # its models are contained anyway
        hang_s=entry.hang_seconds or usual.hang_s,
        ray=entry.ray,
    )


def _mistake(node: NodeEntry, paths: dict[str, str]) -> str | None:
    for kind, key in _KEY_BY_TYPE.items():
        if (getattr(node, key) is not None) != (kind == node.type):
            return f"a node of type {node.type!r} {'needs' if kind == node.type else 'takes no'} {key!r}"
    if "://" in (path := node.file or paths.get(node.library_name or "", "")):
        return f"its code is at {path!r}; it must be a local file"
    return None


def protect_nodes(specs: Sequence[Spec], previous: Sequence[Spec]) -> list[Spec]:
    """Refuse an edit that makes a pipeline's model stateful or `auto`, unless it also ends that use.

    `previous` is this function's last result. A refused model keeps serving with its old settings.
    """
    protected = _users(previous).keys() - {spec.name for spec in previous if _cannot_be_node(spec)}
    protected &= {spec.name for spec in previous}
    users = _users(specs)
    return [
        Invalid(
            name=spec.name,
            reason=f"pipeline {users[spec.name]!r} uses this model, so it cannot become stateful or 'auto'",
        )
        if spec.name in protected and spec.name in users and _cannot_be_node(spec)
        else spec
        for spec in specs
    ]


def _users(specs: Sequence[Spec]) -> dict[str, str]:
    return {model: spec.name for spec in specs if isinstance(spec, PipelineSpec) for model in spec.uses}


def _cannot_be_node(spec: Spec) -> bool:
    return isinstance(spec, ModelSpec) and (spec.sequences is not None or spec.openvino.adapts)
