"""System shared memory, through which a client on the same host passes tensors.

Regions are read and written through their descriptors and never mapped: touching a mapping that a client
has shrunk would kill the process, while a short read is only an error.
"""

import os
import stat
import threading
from dataclasses import dataclass
from io import FileIO
from typing import Any

from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Parameter
from tensorgate.core.tensors import Buffer
from tensorgate.errors import (
    AlreadyExists,
    InvalidArgument,
    NotFound,
    Overloaded,
    TooLarge,
    Unimplemented,
    brief,
)
from tensorgate.protocols.kserve.parameters import REGION, REGION_OFFSET, REGION_SIZE, Parameters, option

MAX_REGIONS = 512
NO_CUDA = "CUDA shared memory is not supported; use system shared memory"
"""Its other calls succeed, since Triton's clients clear both kinds before they register a region."""


@dataclass(frozen=True, slots=True)
class Region:
    key: str
    offset: int
    size: int
    file: FileIO

    def __del__(self) -> None:
        self.file.close()  # only now, as a request on another thread may outlast the registration


class Regions:
    """The regions of shared memory that clients have registered. Any thread may use it."""

    def __init__(self, enabled: bool, max_tensor_bytes: int) -> None:
        self.enabled = enabled
        self._max_tensor_bytes = max_tensor_bytes
        self._regions: dict[str, Region] = {}
        self._lock = threading.Lock()

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_enabled()
        file_name = key.removeprefix("/")
        if not name or not file_name or "/" in file_name or "\0" in file_name:
            raise InvalidArgument(
                f"region {brief(name)} with key {brief(key)}: expected a name and a key like '/data'"
            )
        try:
            descriptor = os.open(f"/dev/shm/{file_name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise InvalidArgument(f"cannot open shared memory {brief(key)}: {error.strerror}") from None
        region = Region(key, offset, size, FileIO(descriptor, "r+"))
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode) or min(offset, size) < 0 or offset + size > found.st_size:
            raise InvalidArgument(
                f"shared memory {brief(key)} has {found.st_size} bytes; "
                f"the region asks for {size} at offset {offset}"
            )
        with self._lock:
            if name in self._regions:
                raise AlreadyExists(f"region {brief(name)} is already registered; unregister it first")
            if len(self._regions) >= MAX_REGIONS:
                raise Overloaded(f"{MAX_REGIONS} regions are registered, which is the limit; unregister some")
            self._regions = {**self._regions, name: region}

    def unregister(self, name: str) -> None:
        """An empty name means all."""
        with self._lock:
            self._regions = {
                other: region for other, region in self._regions.items() if name and other != name
            }

    def status(self, name: str) -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise NotFound(f"no region named {brief(name)} is registered")
        return [
            {"name": other, "key": region.key, "offset": region.offset, "byte_size": region.size}
            for other, region in self._regions.items()
            if name in ("", other)
        ]

    def read(self, tensor: str, parameters: Parameters) -> bytes:
        region, start, size = self._locate(tensor, parameters)
        if size > self._max_tensor_bytes:
            raise TooLarge(f"input {brief(tensor)} has {size} bytes; the limit is {self._max_tensor_bytes}")
        headroom.take(size)
        data = os.pread(region.file.fileno(), size, start)
        if len(data) != size:
            raise _shrunk(region)
        return data

    def write(self, tensor: str, parameters: Parameters, data: Buffer) -> dict[str, Parameter]:
        """Returns the parameters that tell the client where the output is."""
        region, start, size = self._locate(tensor, parameters)
        if len(data) > size:
            raise InvalidArgument(
                f"output {tensor!r} needs {len(data)} bytes of shared memory; it was given {size}"
            )
        if os.pwrite(region.file.fileno(), data, start) != len(data):
            raise _shrunk(region)
        return {REGION: parameters[REGION], REGION_OFFSET: start - region.offset, REGION_SIZE: len(data)}

    def _locate(self, tensor: str, parameters: Parameters) -> tuple[Region, int, int]:
        self._check_enabled()
        name = option(parameters, REGION, "")
        offset, size = option(parameters, REGION_OFFSET, 0), option(parameters, REGION_SIZE, 0)
        if (region := self._regions.get(name)) is None:
            raise InvalidArgument(
                f"tensor {brief(tensor)} names region {brief(name)}, which is not registered"
            )
        if offset + size > region.size:
            raise InvalidArgument(
                f"tensor {brief(tensor)} asks for {size} bytes at offset {offset} "
                f"of region {brief(name)}, which has {region.size}"
            )
        if os.fstat(region.file.fileno()).st_size < region.offset + offset + size:
            raise _shrunk(region)
        return region, region.offset + offset, size

    def _check_enabled(self) -> None:
        if not self.enabled:
            raise Unimplemented("shared memory is off; start the server with --shared-memory")


def _shrunk(region: Region) -> InvalidArgument:
    return InvalidArgument(f"shared memory {brief(region.key)} has shrunk since it was registered")
