"""The calls about servables, as opposed to those to them. Answers are plain documents for both transports."""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from operator import attrgetter, itemgetter
from typing import Any

from msgspec.structs import replace

from tensorgate import __version__
from tensorgate.config.server import Dialect, ServerSettings
from tensorgate.config.triton.completion import reported
from tensorgate.config.triton.model_config import NATIVE, Config, as_json, signature_of
from tensorgate.core.metrics.stats import CACHE_HITS, CACHE_MISSES, Stats, merged
from tensorgate.core.servable import Call, Description, StillLoading
from tensorgate.core.tensors import DTYPE_NAMES, TensorSpec
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import Code, InvalidArgument, NotFound, Unavailable, brief, encodable
from tensorgate.protocols.admin import AdminCalls
from tensorgate.protocols.kserve.parameters import option, parse_version
from tensorgate.repository.catalog import Entry, State, Status

Document = dict[str, Any]

NO_UPLOADS = (
    "a model's files can be code, so no request may upload them; "
    "write them to the model's folder in the repository, and then load it by name"
)

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "trace",
]
_INDEX_STATES = {
    State.LOADING: "LOADING",
    State.AVAILABLE: "READY",
    State.UNLOADING: "UNLOADING",
    State.END: "UNAVAILABLE",
}


class Management:
    """Metadata, readiness, statistics and the repository calls, for REST and gRPC alike."""

    def __init__(self, engine: ServerCore, settings: ServerSettings) -> None:
        self._engine = engine
        self._catalog = engine.catalog
        self._settings = settings
        self._admin = AdminCalls()
        self.as_triton = settings.dialect is Dialect.TRITON

    def server_metadata(self) -> Document:
        extensions = _EXTENSIONS + ["system_shared_memory"] * self._settings.shared_memory
        return {"name": self._settings.name, "version": __version__, "extensions": extensions}

    def is_ready(self, name: str, version_text: str, call: Call) -> bool:
        """False for a version that is not serving. An unknown one is an error where the status says it.

        That is over REST, where a client takes any failure for False, and under `ovms`.
        """
        version = parse_version(version_text)
        try:
            with self._engine.lease(name, version, call) as model:
                return not self._engine.health.outage(model.servable)
        except Unavailable:
            return False
        except NotFound:
            if self.as_triton or (
                call.via.interface == "gRPC" and self._settings.dialect is not Dialect.OVMS
            ):
                return False
            # A probe needs no key, so it is told neither other models' names nor why a load failed.
            if name not in self._catalog.entries:
                raise NotFound(f"there is no model named {brief(name)}") from None
            if any(status.version == version for status in self._catalog.statuses(name)):
                return False
            what = f"version {version}" if version else "available version"
            raise NotFound(f"model {name!r} has no {what}") from None

    async def metadata(self, name: str, version_text: str, call: Call) -> Document:
        with await self._described(name, version_text, call) as model:
            description = model.description
            configured = model.spec.triton.config is not None or NATIVE in description.native
            declared = _declared_metadata(self._config(name, model), description) if configured else {}
        signature = description.main_signature
        document: Document = {
            "name": name,
            "versions": [str(version) for version in sorted(self._catalog.entry(name).serving)],
            "platform": "OpenVINO" if self._settings.dialect is Dialect.OVMS else description.platform,
            "inputs": _tensor_metadata(sorted(signature.inputs.items())),
            "outputs": _tensor_metadata(sorted(signature.outputs.items())),
        }
        if self._settings.dialect is not Dialect.OVMS:
            document |= declared
        if properties := _properties(description):
            document["properties"] = properties
        if description.info:
            document["rt_info"] = {"model_info": description.info}
        return document

    async def config(self, name: str, version_text: str) -> Document:
        """As Triton would complete it. A model that is not held to its config also shows our decisions."""
        with await self._described(name, version_text, None) as model:
            config, description = self._config(name, model), model.description
            if NATIVE not in description.native:
                for topic, note in {**model.servable.notes(), **_properties(description)}.items():
                    config.parameters[topic].string_value = note
        return as_json(config)

    def _config(self, name: str, model: Lease) -> Config:
        """A version keeps the config that it was loaded with, but for the policy, which needs no load."""
        return reported(replace(model.spec, policy=self._catalog.entry(name).spec.policy), model.description)

    async def _described(self, name: str, version_text: str, call: Call | None) -> Lease:
        return await self._engine.lease_when_loaded(name, parse_version(version_text), call, patient=False)

    async def statistics(self, name: str, version_text: str) -> Document:
        version = parse_version(version_text)
        if name:
            try:
                with self._engine.lease(name, version) as model:
                    version = version and model.version
            except NotFound as error:
                if self.as_triton:
                    raise InvalidArgument(
                        f"requested model {brief(name)} is not available: {error}"
                    ) from None
                raise
        snapshots = await asyncio.to_thread(self._engine.stats, name or None)
        return {
            "model_stats": [
                _statistics(stats)
                for stats in sorted(snapshots, key=attrgetter("name", "version"))
                if stats.available and (not version or version == stats.version)
            ]
        }

    def models(self) -> Document:
        """Every name, with what its default version does. It takes no lease, so it loads nothing."""
        return {
            "models": [self._listed(name, entry) for name, entry in sorted(self._catalog.entries.items())]
        }

    def _listed(self, name: str, entry: Entry) -> Document:
        state, reason, description = "UNAVAILABLE", "", None
        if latest := entry.latest:
            description = latest.servable.description
            reason = self._engine.health.outage(latest.servable) or ""
            state = state if reason else "READY"
        elif isinstance(error := entry.why_not(None, Future()), StillLoading):
            state = "LOADING"
        else:
            reason = str(error)
        return {
            "name": name,
            "versions": [str(version) for version in sorted(entry.serving)],
            "default_version": str(latest.copy.version) if latest else None,
            "state": state,
            "reason": encodable(reason),
            "platform": description.platform if description else "",
            "routes": description.url_paths(name) if description else [],
        }

    async def index(self, only_ready: bool) -> list[Document]:
        rows = [row for row in self._index() if row["state"] == "READY" or not only_ready]
        if not self.as_triton:
            return rows
        if not only_ready:
            unasked = await self._admin.run(None, self._engine.repository.unasked)
            rows = [row for row in rows if row["version"] or row["name"] not in unasked]
            rows += [{"name": name} for name in set(unasked).difference(row["name"] for row in rows)]
        return [
            {key: text for key, text in row.items() if text} for row in sorted(rows, key=itemgetter("name"))
        ]

    def _index(self) -> list[Document]:
        rows = []
        for name, entry in sorted(self._catalog.entries.items()):
            problem = str(entry.problem or "")
            statuses = self._engine.health.statuses(name)
            dormant = {version: "dormant" for version, each in entry.serving.items() if each.servable.dormant}
            rows += [_index_row(name, each, problem, dormant.get(each.version, "")) for each in statuses]
            if not statuses:
                state, reason = (
                    ("UNAVAILABLE", problem or "no version found") if entry.scanned else ("LOADING", "")
                )
                rows.append({"name": name, "version": "", "state": state, "reason": reason})
        return rows

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        if files := sorted(key for key in parameters if key.startswith("file:")):
            raise InvalidArgument(f"failed to load {brief(name)} with {brief(files)}: {NO_UPLOADS}")
        if unknown := sorted(parameters.keys() - {"config"}):
            raise InvalidArgument(f"load takes only 'config', and {brief(unknown)} came with it")
        await self._admin.run(
            name, self._engine.repository.load, name, option(parameters, "config", "") or None
        )

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        if unknown := sorted(parameters.keys() - {"unload_dependents"}):
            raise InvalidArgument(f"unload takes only 'unload_dependents', and {brief(unknown)} came with it")
        dependents = option(parameters, "unload_dependents", False)
        await self._admin.run(name, self._engine.repository.unload, name, dependents)


def _properties(description: Description) -> dict[str, str]:
    """What the protocol has no field for, as lists in JSON."""
    lists: Document = {f"{name}.classes": labels for name, labels in description.class_labels.items()}
    lists |= {f"{side}_schema": schema for side, schema in description.schemas.items()}
    if extra := description.main_signature.extra_inputs:
        lists["optional_inputs"] = _tensor_metadata(sorted(extra.items()))
    if (table := description.main_signature.table) and table.named:
        lists["columns"] = list(table.names)
    return {key: json.dumps(value, ensure_ascii=False) for key, value in lists.items()}


def _tensor_metadata(specs: Iterable[tuple[str, TensorSpec]]) -> list[Document]:
    return [
        {"name": name, "datatype": DTYPE_NAMES.get(spec.dtype, "INVALID"), "shape": spec.dims}
        for name, spec in specs
    ]


def _declared_metadata(config: Config, description: Description) -> Document:
    """Nothing for a model that takes its own shapes where Triton would have made up a `reshape`."""
    tensors = (*config.input, *config.output)
    if NATIVE not in description.native and any(each.HasField("reshape") for each in tensors):
        return {}
    signature = signature_of(config)
    return {
        "platform": config.platform or config.backend,
        "inputs": _tensor_metadata(signature.inputs.items()),
        "outputs": _tensor_metadata(signature.outputs.items()),
    }


def _index_row(name: str, status: Status, problem: str, remark: str) -> Document:
    failed = status.state is State.LOADING and status.error
    reason = problem or str(status.error or "") or ("unloaded" if status.state is State.END else remark)
    state = "UNAVAILABLE" if failed else _INDEX_STATES[status.state]
    return {"name": name, "version": str(status.version), "state": state, "reason": reason}


def _statistics(stats: Stats) -> Document:
    """Every success counts as queued, even an ensemble's: perf_analyzer finds a version by that count."""

    def duration(count: int, seconds: float = 0.0) -> Document:
        return {"count": count, "ns": round(seconds * 1e9)}

    total, inference = merged(stats.total.values()), merged(stats.inference.values())
    hits, misses = stats.histograms[CACHE_HITS], stats.histograms[CACHE_MISSES]
    computed = max(0, total.count - hits.count)
    failures = sum(n for (via, code), n in stats.outcomes.items() if via.infers and code is not Code.OK)
    last = stats.last_inference and time.time() - (time.monotonic() - stats.last_inference)
    return {
        "name": stats.name,
        "version": str(stats.version),
        "last_inference": round(last * 1000),
        "inference_count": stats.inferences(),
        "execution_count": stats.executions(),
        "inference_stats": {
            "success": duration(total.count, total.sum),
            "fail": duration(failures, stats.failed_s),
            "queue": duration(total.count, stats.queue.sum),
            "compute_input": duration(computed),
            "compute_infer": duration(computed, inference.sum),
            "compute_output": duration(computed),
            "cache_hit": duration(hits.count, hits.sum),
            "cache_miss": duration(misses.count, misses.sum),
        },
        "batch_stats": [],
    }
