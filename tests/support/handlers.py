"""Python models for tests, and a client for their streams."""

import queue
import textwrap
from contextlib import contextmanager

import numpy as np

from tests.support.models import write
from tests.support.server import PATIENCE_S, triton_inputs

IMPORTS = """\
import ctypes, dataclasses, logging, os, sys, threading, time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypedDict
import numpy as np
from numpy.typing import NDArray
from tensorgate.errors import InvalidArgument
Floats = NDArray[np.float32]
"""


def handler(path, body):
    return write(path, IMPORTS + textwrap.dedent(body))


def text(*values):
    return np.array([value.encode() for value in values], object)


def ints(*values):
    return np.array(values, np.int64)


@contextmanager
def streamed(server, model, arrays):
    """A function that gives the next answer or error to one request. Leaving the block cancels the call."""
    answers = queue.SimpleQueue()
    with server.client() as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer(model, triton_inputs(client, arrays))
        try:
            yield lambda: answers.get(timeout=PATIENCE_S)
        finally:
            client.stop_stream(cancel_requests=True)


def declare_backend(site, *records):
    """What installing a package of backends leaves in the folder `site`."""
    write(site / "own-1.dist-info/METADATA", "Name: own\nVersion: 1\n")
    lines = [f"own{number} = {record}" for number, record in enumerate(records)]
    write(site / "own-1.dist-info/entry_points.txt", "\n".join(["[tensorgate.backends]", *lines]))
