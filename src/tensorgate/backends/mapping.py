"""`mapping_config.json`, which gives a model's inputs and outputs the names that clients use."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from tensorgate.config.files import parse_json
from tensorgate.core.servable import Call, Runner, RunnerWrapper, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import ConfigError

MAPPING_FILE = "mapping_config.json"

T = TypeVar("T")
Name = Annotated[str, msgspec.Meta(min_length=1)]


class NameMapping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """From the model's own names to the served ones."""

    inputs: dict[str, Name] = {}
    outputs: dict[str, Name] = {}


def read_mapping(model_file: Path) -> NameMapping:
    """An empty mapping if there is no such file. One that cannot be read fails the load."""
    file = model_file.with_name(MAPPING_FILE)
    if not os.path.lexists(file):
        return NameMapping()
    try:
        return parse_json(file.read_bytes(), NameMapping, MAPPING_FILE)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise ConfigError(f"{MAPPING_FILE!r} cannot be read: {error.strerror}") from None


def check_mapping(mapping: NameMapping, inputs: Collection[str], outputs: Collection[str]) -> None:
    for side, wanted, own in (("inputs", mapping.inputs, inputs), ("outputs", mapping.outputs, outputs)):
        if unknown := sorted(wanted.keys() - own):
            raise ConfigError(
                f"{MAPPING_FILE} names {side} {unknown}, which the model lacks; it has {sorted(own)}"
            )


def with_served_names(loaded: Runner | Servable, model_file: Path) -> Runner | Servable:
    if not isinstance(loaded, Runner) or loaded.renames_itself:
        return loaded
    with ExitStack() as on_failure:
        on_failure.callback(loaded.close)
        mapping = read_mapping(model_file)
        renamed = loaded if mapping == NameMapping() else Renamed(loaded, mapping)
        on_failure.pop_all()
    return renamed


def served_names(side: str, ports: Sequence[Collection[str]], wanted: Mapping[str, str]) -> list[str]:
    """One name for each port. A port may have several in the model, and the mapping may use any of them."""
    names = [next((wanted[name] for name in sorted(port) if name in wanted), min(port)) for port in ports]
    owners: dict[str, str] = {}
    for name, port in zip(names, ports, strict=True):
        if owners.setdefault(name, min(port)) != min(port):
            raise ConfigError(
                f"{MAPPING_FILE} leaves {side} {owners[name]!r} and {min(port)!r} both named {name!r}"
            )
    return names


class Renamed(RunnerWrapper):
    """Another runner, with its inputs and outputs under their served names."""

    def __init__(self, runner: Runner, mapping: NameMapping) -> None:
        super().__init__(runner)
        signatures = runner.description.signatures
        takes = [tensors for s in signatures.values() for tensors in (s.inputs, s.extra_inputs)]
        inputs = _table("inputs", takes, mapping.inputs)
        outputs = _table("outputs", [s.outputs for s in signatures.values()], mapping.outputs)
        check_mapping(mapping, inputs, outputs)
        renamed = {
            key: replace(
                signature,
                inputs=_renamed(signature.inputs, inputs),
                outputs=_renamed(signature.outputs, outputs),
                extra_inputs=_renamed(signature.extra_inputs, inputs),
                table=signature.table and signature.table.renamed(inputs),
            )
            for key, signature in signatures.items()
        }
        labels = _renamed(runner.description.class_labels, outputs)
        # The format's own description would still show the old names.
        self.description = replace(runner.description, signatures=renamed, class_labels=labels, native={})
        if (prediction := runner.description.prediction) and prediction.output in outputs:
            served = prediction._replace(output=outputs[prediction.output])
            self.description = replace(self.description, prediction=served)
        self.traits = runner.traits
        self._own_calls: dict[int, Call] = {}
        """What the runner was given in place of each call in progress."""
        self._served_outputs = outputs
        self._own_inputs = {served: own for own, served in inputs.items()}
        self._own_outputs = {served: own for own, served in outputs.items()}

    def run(self, inputs: Any, call: Call) -> Any:
        if call.task is not TENSORS:
            return self._runner.run(inputs, call)
        own = self._own_outputs
        if call.outputs or call.out:
            self._own_calls[id(call)] = replace(
                call,
                outputs=call.outputs and tuple(own[name] for name in call.outputs),
                out=call.out and _renamed(call.out, own),
            )
        try:
            named = {self._own_inputs.get(name, name): array for name, array in inputs.items()}
            result = self._runner.run(named, self._own_calls.get(id(call), call))
        finally:
            self._own_calls.pop(id(call), None)
        if self.description.streams:
            return (_renamed(each, self._served_outputs) for each in result)
        return _renamed(result, self._served_outputs)

    def interrupt(self, call: Call) -> None:
        own = self._own_calls.get(id(call), call)
        own.abandoned = True
        self._runner.interrupt(own)


def _table(side: str, groups: Sequence[Mapping[str, object]], wanted: Mapping[str, str]) -> dict[str, str]:
    own = sorted({name for group in groups for name in group})
    return dict(zip(own, served_names(side, [[name] for name in own], wanted), strict=True))


def _renamed(items: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return dict(sorted((names[name], item) for name, item in items.items() if name in names))
