"""OVMS's --source_loras: fetches the adapters that it names, and spells them as a graph's options."""

import re
from pathlib import Path
from typing import Any

from tensorgate.errors import ConfigError

_WEIGHTED = re.compile(r"(.+?)(?::([-+]?[0-9]*\.?[0-9]+))?")
_FORM = "ALIAS=ORG/NAME[@FILE][:ALPHA], ALIAS=./FILE[:ALPHA] or ALIAS=@ALIAS[:ALPHA]+@ALIAS[:ALPHA]"


def lora_options(text: str, folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Adapters from the Hub are kept under the model's `folder`."""
    single, composite = list[dict[str, Any]](), list[dict[str, Any]]()
    for entry in text.split(","):
        alias, _, source = (part.strip() for part in entry.partition("="))
        if not (alias and source):
            raise ConfigError(f"--source_loras has {entry!r}; expected {_FORM}")
        if source.startswith("@"):
            parts = map(_weighted, source[1:].split("+@"))
            components = [{"adapter_alias": name, "alpha": alpha} for name, alpha in parts]
            composite.append({"alias": alias, "components": components})
        else:
            source, alpha = _weighted(source)
            single.append({"alias": alias, "path": _file(source, folder), "alpha": alpha})
    return {"lora_adapters": single, "composite_lora_adapters": composite}


def _weighted(text: str) -> tuple[str, float | None]:
    if not (match := _WEIGHTED.fullmatch(text)):
        raise ConfigError(f"--source_loras has {text!r} for an adapter; expected {_FORM}")
    return match[1], float(match[2]) if match[2] else None


def _file(source: str, folder: Path) -> str:
    from tensorgate.repository import hub
    from tensorgate.repository.pulling.origins import HubCommit

    if source.startswith(("/", "./", "../")):
        return str(Path(source).absolute())
    if "://" in source:
        raise ConfigError(f"--source_loras takes no web address; download {source!r}, and name the file")
    name, _, file = source.partition("@")
    ref = hub.parse(f"hf://{name}/{file}")
    place = Path("loras", ref.name)
    if ref.path and (folder / place / ref.path).is_file():
        return str(place / ref.path)
    origin = HubCommit(ref)
    found = [each for each in origin.files if each.endswith(".safetensors")]
    if len(chosen := [each for each in found if ref.path in ("", each)]) != 1:
        raise ConfigError(f"{source!r} is not one adapter; after an @, name one of {found[:20]}")
    origin.fetch(chosen[0], folder / place)
    return str(place / chosen[0])
