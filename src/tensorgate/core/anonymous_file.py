"""Files without a path, for memory that processes share."""

import ctypes
import os
import tempfile
from typing import BinaryIO

_MFD_CLOEXEC = 1
# Conda's builds of Python have no `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def anonymous_file(label: str = "tensorgate") -> BinaryIO:
    """On Linux it takes no disk, and /proc shows it by `label`."""
    if not _memfd_create:
        return tempfile.TemporaryFile()
    if (descriptor := _memfd_create(os.fsencode(label), _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return os.fdopen(descriptor, "wb")
