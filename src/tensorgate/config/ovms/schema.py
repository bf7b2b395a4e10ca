"""The JSON Schema of config.json. Running this module prints it."""

import json
from typing import Any

import msgspec

from tensorgate.config.ovms.entries import Config


def json_schema() -> dict[str, Any]:
    """Unlike the server, which only warns, it refuses unknown keys, so that an editor marks them."""
    schema = msgspec.json.schema(Config)
    for definition in schema["$defs"].values():
        definition["additionalProperties"] = False
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
