"""What ten times the input costs in each codec, and how soon a request past a limit is refused."""

import ctypes
import gc
import gzip
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import BenchmarkError
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.process import HOST
from benchmarks.servers import tensorgate
from fuzz import oversized
from tensorgate.backends.text_generation.parsing import Parser
from tensorgate.backends.text_generation.tools import FORMATS
from tensorgate.core.decoding import decode_bytes
from tensorgate.core.servable import Signature, run_blocking
from tensorgate.core.tasks.generation import ToolCall
from tensorgate.core.tensors import ANY, DTYPE_NAMES, Array, TensorSpec, from_strings
from tensorgate.protocols.compression import decompress
from tensorgate.protocols.kserve import grpc_codec, json_codec
from tensorgate.protocols.kserve.raw import encode_raw
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.protocols.tfserving import grpc_codec as predict_codec
from tensorgate.protocols.tfserving import json_replies, json_requests
from tensorgate.server.inbox import PREFIX, Budget, Inbox, Messages

TIME, PEAK, PER_BYTE = "ms", "peak MB", "peak bytes per input byte"
SLACK = 15
"""Ten times the input no longer fits the same cache. Quadratic work would show as 100."""
NO_LIMIT = 2**31
PR_SET_THP_DISABLE = 41
"""Huge pages would round each buffer of the larger input up to 2 MiB, and none of the smaller one."""
REGIONS = Regions(False, 0)

Job = tuple[int, Callable[[], Any], Any]
"""The size of an input, the work, and what that must return."""


def floats(count: int) -> Array:
    return np.random.default_rng(0).random(count, np.float32)


def integers(count: int) -> Array:
    return np.arange(count) % 30_000


def strings(count: int) -> Array:
    return from_strings([b"word %d" % number for number in range(count)], [count])


def with_nan(count: int) -> Array:
    return np.append(floats(count - 1), np.float32("nan"))


def listed(array: Array) -> list[Any]:
    return [each.decode() for each in array] if array.dtype.hasobject else array.tolist()


def header(array: Array) -> dict[str, Any]:
    return {"name": "x", "datatype": DTYPE_NAMES[array.dtype], "shape": array.shape}


def kserve_json(array: Array, binary: bool = False) -> Job:
    tail = bytes(encode_raw(array)) if binary else b""
    values = {"parameters": {"binary_data_size": len(tail)}} if binary else {"data": listed(array)}
    text = json.dumps({"inputs": [header(array) | values], "parameters": {"binary_data_output": binary}})
    body = received(text.encode() + tail)

    def work() -> Array:
        request, inputs = json_codec.decode_request(body, b"%d" % len(text), REGIONS)
        json_codec.encode_response("m", 1, request, inputs, {}, REGIONS)
        return inputs["x"]

    return len(body), work, array


def received(body: bytes) -> bytes | memoryview:
    """Aligned, as the server hands it on."""
    inbox = Inbox(Budget(NO_LIMIT), lambda: None, len(body))
    inbox.feed(body)
    inbox.end()
    return run_blocking(inbox.read(NO_LIMIT))


def kserve_grpc(array: Array, field: str | None = None) -> Job:
    tensor = header(array) | ({"contents": {field: array.tolist()}} if field else {})
    raw = [] if field else [bytes(encode_raw(array))]
    message = grpc_codec.pb.ModelInferRequest(inputs=[tensor], raw_input_contents=raw).SerializeToString()
    body = PREFIX.pack(0, len(message)) + message
    chunks = [body[start : start + 16384] for start in range(0, len(body), 16384)]

    def work() -> Array:
        inbox = Messages(Budget(NO_LIMIT), lambda: None)
        for chunk in chunks:
            inbox.feed(chunk)
        found = run_blocking(inbox.next(NO_LIMIT))
        inputs = grpc_codec.decode_inputs(*grpc_codec.parse_request(found[1]), REGIONS)
        grpc_codec.encode_response("m", 1, "", inputs, {}, REGIONS)
        return inputs["x"]

    return len(body), work, array


def predict(array: Array, as_content: bool) -> Job:
    reply = b"".join(predict_codec.encode_outputs({"x": array}, as_content, as_content))
    tensors = predict_codec.pb.PredictResponse.FromString(reply).outputs
    sent = predict_codec.pb.PredictRequest(inputs=tensors).SerializeToString()
    message = received(sent)

    def work() -> Array:
        inputs = predict_codec.decode_inputs(*predict_codec.parse_request(message), NO_LIMIT)
        predict_codec.encode_outputs(inputs, as_content, as_content)
        return inputs["x"]

    return len(message), work, array


def predict_json(array: Array, named: bool) -> Job:
    rows = array.reshape(-1, 10)
    body = json.dumps({"instances": [{"x": row} if named else row for row in map(listed, rows)]}).encode()
    signature = Signature({"x": TensorSpec(array.dtype, None)}, {})

    def work() -> Array:
        inputs = json_requests.decode_inputs(json_requests.parse(body), signature, False, False)
        json_replies.encode_outputs(inputs, in_rows=True)
        return inputs["x"]

    return len(body), work, rows


def examples(count: int) -> Job:
    body = json.dumps({"examples": [{"n": number, "s": "word"} for number in range(count)]}).encode()

    def work() -> list[int]:
        parsed = map(
            json_requests.Example.FromString, json_requests.decode_examples(json_requests.parse(body), 0)
        )
        return [example.features.feature["n"].int64_list.value[0] for example in parsed]

    return len(body), work, range(count)


def compressed(count: int) -> Job:
    body = gzip.compress((array := integers(count)).tobytes(), 1)
    return array.nbytes, lambda: np.frombuffer(decompress(body, b"gzip", NO_LIMIT), array.dtype), array


def pictures(count: int, height: int) -> Job:
    pixels = np.random.default_rng(0).integers(0, 256, (height, 224, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    files, spec = (
        from_strings([file.getvalue()] * count, [count]),
        TensorSpec(pixels.dtype, (ANY, ANY, ANY, 3)),
    )
    return count * file.tell(), partial(decode_bytes, "x", files, spec), np.stack([pixels[..., ::-1]] * count)


def tool_calls(count: int, length: int, piece: int) -> Job:
    arguments = f'{{"text":"{"a" * length}"}}'
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>' * count
    pieces = [text[start : start + piece] for start in range(0, len(text), piece)]

    def work() -> bool:
        parser = Parser("maybe", FORMATS["hermes3"])
        parts = [part for each in pieces for part in parser.feed(each)] + parser.feed("", last=True)
        return parts == [ToolCall("f", arguments)] * count

    return len(text), work, True


JOBS: dict[str, Callable[[int], Job]] = {
    "kserve-json-floats": lambda times: kserve_json(floats(20_000 * times)),
    "kserve-json-nan": lambda times: kserve_json(with_nan(20_000 * times)),
    # Fewer strings would partly fit in the pools that Python already holds, and seem to cost less.
    "kserve-json-strings": lambda times: kserve_json(strings(50_000 * times)),
    "kserve-binary": lambda times: kserve_json(floats(300_000 * times), binary=True),
    "kserve-raw-floats": lambda times: kserve_grpc(floats(300_000 * times)),
    "kserve-raw-strings": lambda times: kserve_grpc(strings(5000 * times)),
    "kserve-typed": lambda times: kserve_grpc(integers(30_000 * times), "int64_contents"),
    "predict-content": lambda times: predict(floats(300_000 * times), as_content=True),
    "predict-typed": lambda times: predict(integers(20_000 * times), as_content=False),
    "predict-strings": lambda times: predict(strings(3000 * times), as_content=True),
    "predict-json-rows": lambda times: predict_json(floats(20_000 * times), named=False),
    "predict-json-named": lambda times: predict_json(floats(20_000 * times), named=True),
    "predict-json-strings": lambda times: predict_json(strings(50_000 * times), named=False),
    "examples-json": lambda times: examples(300 * times),
    "gzip": lambda times: compressed(100_000 * times),
    "more-pictures": lambda times: pictures(4 * times, 224),
    "larger-picture": lambda times: pictures(1, 896 * times),
    "more-tool-calls": lambda times: tool_calls(200 * times, 10_000, piece=NO_LIMIT),
    "longer-tool-call": lambda times: tool_calls(1, 20_000 * times, piece=8),
}

REFUSED = [
    *("body", "decompressed body", "elements", "raw strings", "fields", "padded numbers"),
    *("examples", "repeated context", "JSON depth", "JSON strings", "pixels, together"),
    *("resized pictures", "rows of text", "shards", "OpenAI body"),
]
"""One of each kind, and the slowest. The tests send them all."""


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_process(name: str, times: int) -> Contender:
    job = cache(partial(JOBS[name], times))

    def measure(_seconds: float) -> Sample:
        size, work, expected = job()
        # Both sizes begin with no freed memory to reuse, and with the peak reset.
        gc.collect()
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, began = kilobytes("VmRSS"), time.thread_time()
        found = work()
        seconds, peak = time.thread_time() - began, max(kilobytes("VmHWM") - before, 4) * 1024
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)  # or other suites' servers would inherit it
        if not np.array_equal(found, expected, equal_nan=np.asarray(expected).dtype.kind == "f"):
            raise BenchmarkError(f"{name} gave a wrong answer")
        return {TIME: seconds * 1000, PEAK: peak / 1e6, PER_BYTE: peak / size}

    return Contender(f"{name}-{times}x", measure, job.cache_clear)


def refusals() -> Iterator[Contender]:
    server = tensorgate.server(oversized.arguments)

    def refused(request: oversized.Oversized, body: Callable[[], bytes], _seconds: float) -> Sample:
        content = body()
        with server.turn() as launch:
            began = time.perf_counter()
            request.send(f"{HOST}:{launch.rest_port}", content)
            return {TIME: (time.perf_counter() - began) * 1000, "request MB": len(content) / 1e6}

    for name in REFUSED:
        request = oversized.REQUESTS[name]
        yield Contender(name, partial(refused, request, cache(request.body)), server.stop)


def cases() -> Iterator[Case]:
    yield Case(
        "codecs",
        "Ten times the input, decoded and encoded in process",
        [in_process(name, times) for name in JOBS for times in (1, 10)],
        [
            Target(f"{name}-1x", at_most=SLACK, metric=metric, subject=f"{name}-10x")
            for name in JOBS
            for metric in (TIME, PEAK)
        ],
    )
    yield Case("refusals", "The time to send a request past a limit and be refused", list(refusals()))
