"""Where a client's tensors become packets. The tag of a public stream says what it carries."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.graphs.calculator import TENSOR, Calculator
from tensorgate.graphs.pyovms import Tensor, as_array, as_tensor
from tensorgate.graphs.wiring import Wiring

Converter = Callable[[str, Array], Any]


def as_image(value: Any) -> Array:
    """A packet as pixels. A picture file is decoded to upright RGB, so do not call this on the event loop."""
    if _is_file(image := as_array(value)):
        from tensorgate.core.decoding.pictures import Picture, with_channels

        return with_channels(Picture(image.item()).decode(), 3)[..., ::-1]
    if image.ndim != 3 or not image.size or image.shape[2] > 4 or image.dtype.kind not in "iuf":
        raise InvalidArgument(
            f"an image is {TensorSpec(image.dtype, image.shape)}; "
            "expected numbers of shape [height, width, channels], with 1 to 4 channels"
        )
    return image


def _is_file(array: Array) -> bool:
    return array.dtype.hasobject and array.size == 1


def _image_or_file(name: str, value: Array) -> Array:
    return array if _is_file(array := as_array(value)) else as_image(array)


def http_request(name: str, value: Array) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidArgument("it takes an HTTP request, not a tensor; POST to a path under /v3/")
    return value


_INPUTS: dict[str, Converter] = {
    "OVMS_PY_TENSOR": as_tensor,
    "IMAGE": _image_or_file,
    "HTTP_REQUEST_PAYLOAD": http_request,
    "": lambda _, value: as_array(value),
}
"""By the start of the tag."""
_REFUSED = ("TFLITE_TENSOR", "REQUEST", "RESPONSE")


def converters(wiring: Wiring) -> dict[str, Converter]:
    for name, tag in (*wiring.inputs.items(), *wiring.outputs.items()):
        if tag.startswith(_REFUSED):
            raise ConfigError(
                f"the graph's stream {name!r} has the tag {tag}, which is not supported; "
                "use OVTENSOR, OVMS_PY_TENSOR, IMAGE or HTTP_REQUEST_PAYLOAD"
            )
    return {
        name: next(convert for prefix, convert in _INPUTS.items() if tag.startswith(prefix))
        for name, tag in wiring.inputs.items()
    }


def check_kinds(wiring: Wiring, calculators: Sequence[Calculator]) -> None:
    """Refuse a stream whose ends disagree about what it carries."""
    carried = dict.fromkeys(wiring.inputs, TENSOR)
    for calculator in calculators:
        carried |= {calculator.node.outputs[port]: kind for port, kind in calculator.gives.items()}
    wanted = [("a client", name, TENSOR) for name in wiring.outputs]
    for calculator in calculators:
        node = calculator.node
        wanted += [
            (f"node {node.name!r}", node.inputs[port], kind) for port, kind in calculator.takes.items()
        ]
    for reader, stream, kind in wanted:
        if carried.get(stream, kind) != kind:
            raise ConfigError(f"stream {stream!r} carries {carried[stream]}, and {reader} takes {kind}")
