"""The schemas of request bodies, made from the very types that read them."""

from typing import Any

import msgspec

from tensorgate.protocols.openapi.parts import Json, content, ref, relocated

_FILE = {"type": "string", "format": "binary"}


class Bodies:
    """Gathers the components that its bodies refer to."""

    def __init__(self) -> None:
        self.schemas: Json = {}

    def json(self, kind: type[Any], name: str) -> Json:
        return content("The request.", self.schema(kind, name))

    def form(self, kind: type[Any], name: str, required: str, *optional: str) -> Json:
        """A multipart form: the fields of `kind`, and the files with these names."""
        schema = self.schema(kind, name)
        self.schemas[name]["properties"] |= dict.fromkeys((required, *optional), _FILE)
        self.schemas[name]["required"].append(required)
        return {"description": "The request.", "content": {"multipart/form-data": {"schema": schema}}}

    def schema(self, kind: type[Any], name: str) -> Json:
        whole = _for_clients(msgspec.json.schema(kind))
        own = whole["$defs"].pop(whole["$ref"].rpartition("/")[2])
        self.schemas[name] = relocated(own | ({"$defs": whole["$defs"]} if whole["$defs"] else {}), name)
        return ref(name)


def _for_clients(part: Any) -> Any:
    """Without the fields that exist only to be refused, and without what is Python's alone."""
    if isinstance(part, list):
        return [_for_clients(each) for each in part]
    if not isinstance(part, dict):
        return part
    kept = {key: _for_clients(value) for key, value in part.items() if not _is_refused(value)}
    if isinstance(pattern := kept.get("pattern"), str):
        kept["pattern"] = pattern.replace(r"\A", "^").replace(r"\Z", "$")
    if kept.get("type") == "object":
        kept.pop("description", None)  # a docstring, written for those who read the source
    return kept


def _is_refused(field: Any) -> bool:
    """See `openai.calls.unsupported`."""
    return (
        isinstance(field, dict) and isinstance(default := field.get("default"), dict) and "advice" in default
    )
