"""A request that is recognised from an earlier one means just what it would if it were parsed in full."""

from typing import Any

from fuzz.oracles import assert_same, unless_refused
from fuzz.targets import kserve_grpc
from tensorgate.core.tensors import Buffer, Tensors
from tensorgate.protocols.kserve import grpc_codec
from tensorgate.protocols.kserve.grpc_layouts import LayoutCache
from tensorgate.protocols.kserve.parameters import parse_version

_MORE = grpc_codec.pb.ModelInferRequest(model_version="2", outputs=[{"name": "y"}]).SerializeToString()
SEEDS = [b"\x10\1" + seed + _MORE for seed in kserve_grpc.SEEDS]
WORDS = kserve_grpc.WORDS


def check(data: bytes) -> None:
    """The first two bytes say where, from the end, the later message differs, and in which bits."""
    if not (earlier := data[2:]) or not (parsed := unless_refused(in_full, earlier)):
        return
    (layouts := LayoutCache()).learn(earlier, parsed[0], parsed[2])
    later = bytearray(earlier)
    later[~(data[0] % len(later))] ^= data[1]
    if layout := layouts.find(message := memoryview(bytes(later))):
        request, version, inputs = in_full(message)
        assert (layout.model, layout.version) == (request.model_name, version)
        assert list(layout.outputs or ()) == [output.name for output in request.outputs]
        assert not any([request.id, request.parameters, *(each.parameters for each in request.outputs)])
        assert_same(layout.inputs(message), inputs)


def in_full(message: Buffer) -> tuple[Any, int | None, Tensors]:
    request, raw = grpc_codec.parse_request(message)
    inputs = grpc_codec.decode_inputs(request, raw, kserve_grpc.REGIONS)
    return request, parse_version(request.model_version), inputs
