"""`mapping_config.json`, which gives a model's inputs and outputs the names that clients use."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from tensorgate.config.formats import MAPPING_FILE
from tensorgate.core.servable import Call, Runner, Signature
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

T = TypeVar("T")
Name = Annotated[str, msgspec.Meta(min_length=1)]


class NameMapping(msgspec.Struct, frozen=True):
    """From the model's own names to the served ones."""

    inputs: dict[str, Name] = {}
    outputs: dict[str, Name] = {}


def read_mapping(model_file: Path) -> NameMapping:
    """A file that is not valid is passed over with a warning, since OVMS serves such a model too."""
    file = model_file.with_name(MAPPING_FILE)
    try:
        content = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=dict)
        if unknown := sorted(content.keys() - NameMapping.__struct_fields__):
            log.warning("%r: the keys %r are ignored; expected 'inputs' and 'outputs'", str(file), unknown)
        return msgspec.convert(content, NameMapping)
    except FileNotFoundError:
        pass
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        log.warning(
            '%r is ignored: %s; expected UTF-8 JSON such as {"inputs": {"MODEL NAME": "SERVED NAME"}}',
            str(file),
            error,
        )
    return NameMapping()


def served_names(side: str, ports: Sequence[Collection[str]], wanted: Mapping[str, str]) -> list[str]:
    """One name for each port. A port may have several in the model, and the mapping may use any of them."""
    own = {name for port in ports for name in port}
    if unknown := sorted(wanted.keys() - own):
        log.warning(
            "%s names %s %r, which the model lacks; it has %r", MAPPING_FILE, side, unknown, sorted(own)
        )
    names = [next((wanted[name] for name in sorted(port) if name in wanted), min(port)) for port in ports]
    owners: dict[str, str] = {}
    for name, port in zip(names, ports, strict=True):
        if owners.setdefault(name, min(port)) != min(port):
            raise ConfigError(
                f"{MAPPING_FILE} leaves {side} {owners[name]!r} and {min(port)!r} both named {name!r}"
            )
    return names


class Renamed(Runner):
    """A runner under its served names."""

    def __init__(self, runner: Runner, mapping: NameMapping) -> None:
        signatures = runner.description.signatures
        inputs = _table("inputs", [s.inputs for s in signatures.values()], mapping.inputs)
        outputs = _table("outputs", [s.outputs for s in signatures.values()], mapping.outputs)
        renamed = {
            key: Signature(
                _renamed(signature.inputs, inputs), _renamed(signature.outputs, outputs), signature.strict
            )
            for key, signature in signatures.items()
        }
        # The format's own description would still show the old names.
        self.description = replace(runner.description, signatures=renamed, native={})
        self.traits, self.tolerance = runner.traits, runner.tolerance
        self.slots, self.threads = runner.slots, runner.threads
        self._runner = runner
        self._served_outputs = outputs
        self._own_inputs = {served: own for own, served in inputs.items()}
        self._own_outputs = {served: own for own, served in outputs.items()}

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        own = self._own_outputs
        if call.outputs or call.out:
            call = replace(
                call,
                outputs=call.outputs and tuple(own[name] for name in call.outputs),
                out=call.out and _renamed(call.out, own),
            )
        return _renamed(self._runner.run(_renamed(inputs, self._own_inputs), call), self._served_outputs)

    def close(self) -> None:
        self._runner.close()


def _table(side: str, groups: list[Mapping[str, object]], wanted: Mapping[str, str]) -> dict[str, str]:
    own = sorted({name for group in groups for name in group})
    return dict(zip(own, served_names(side, [[name] for name in own], wanted), strict=True))


def _renamed(items: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return dict(sorted((names[name], item) for name, item in items.items() if name in names))
