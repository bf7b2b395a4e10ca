"""Protobuf schemas, each in a descriptor pool of its own.

tritonclient, kserve and TensorFlow register the same message names in protobuf's default pool, so ours stay
out of it and any import order works. `make protos` compiles each `NAME.proto` here to `NAME.binpb`.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Schema:
    """One compiled `.proto` file with its imports. Its top-level messages are attributes."""

    def __init__(self, name: str) -> None:
        compiled = files(__name__).joinpath(f"{name}.binpb").read_bytes()
        self.files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
        self.pool = descriptor_pool.DescriptorPool()
        for file in self.files:
            self.pool.Add(file)
        self.package = self.files[-1].package

    def message(self, full_name: str) -> Any:
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(full_name))

    def __getattr__(self, name: str) -> Any:
        try:
            found = self.message(f"{self.package}.{name}")
        except KeyError:
            raise AttributeError(f"package {self.package} has no message {name}") from None
        setattr(self, name, found)
        return found


@cache
def schema(name: str) -> Schema:
    return Schema(name)
