"""The settings of a model that only OpenVINO can apply, and the small languages they are written in."""

import math
import re
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tensorgate.config.files import BadValue
from tensorgate.core.tensors import ANY, MAX_ELEMENTS, MAX_RANK, Dim, Span
from tensorgate.errors import brief

Auto = Literal["auto"]
Shape = tuple[Dim, ...]

COLORS = ("RGB", "BGR", "GRAY", "NV12", "NV12_2", "I420", "I420_3")
PRECISIONS = (
    *("FP64", "FP32", "FP16", "BF16"),
    *("INT64", "INT32", "INT16", "INT8", "INT4"),
    *("UINT64", "UINT32", "UINT16", "UINT8", "UINT4", "UINT1"),
)

_DIM = re.compile(r"([0-9]{1,10})(?::([0-9]{1,10}))?")
_LAYOUT = re.compile(r"[NCHWD?]*(\.\.\.)?[NCHWD?]*")
_OLD_PROPERTIES = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
}
_BOOLEANS = {"true": "YES", "false": "NO"}


class Conversion(NamedTuple):
    """What clients send or receive, and what the model works with."""

    client: str
    model: str


class OpenVINOOptions(Struct, frozen=True, kw_only=True):
    """OpenVINO's settings for a model, spelled as in OVMS's config.json, but with only text in objects.

    The methods parse them. In what they return, the key None stands for a setting that names no tensor.
    """

    shape: str | dict[str, str] | None = None
    batch_size: str | None = None
    layout: str | dict[str, str] | None = None
    mean: str | None = None
    scale: str | None = None
    color_format: str | None = None
    precision: str | None = None
    plugin_config: dict[str, Any] = {}
    low_latency_transformation: bool = False
    allow_cache: bool = False
    cache_dir: str | None = None
    cpu_extension: str | None = None

    def check(self) -> None:
        """Raise `BadValue` for a value that is malformed whatever the model."""
        for parse in (
            self.shapes,
            self.batch,
            self.layouts,
            self.means,
            self.scales,
            self.colors,
            self.types,
        ):
            parse()

    @property
    def needed(self) -> bool:
        """Whether any setting would be lost on another runtime."""
        return self != OpenVINOOptions(
            allow_cache=self.allow_cache, cache_dir=self.cache_dir, cpu_extension=self.cpu_extension
        )

    @property
    def edits(self) -> bool:
        """Whether preprocessing or a change of layout is added to the graph."""
        return bool(self.layout or self.color_format or self.precision or self.mean or self.scale)

    @property
    def adapts(self) -> bool:
        """Whether the model is compiled again to fit a request."""
        return self.batch() == "auto" or "auto" in self.shapes().values()

    def shapes(self) -> dict[str | None, Shape | Auto]:
        return {name: _shape(text) for name, text in _by_tensor(self.shape).items()}

    def batch(self) -> Dim | Auto | None:
        """None beside a `shape`, which wins."""
        if not self.batch_size or self.shape:
            return None
        text = _squeezed(self.batch_size)
        if text == "AUTO":
            return "auto"
        if (dim := _dim(text)) is None:
            raise _malformed("batch_size", self.batch_size, "a number, -1, a range such as 1:16, or auto")
        return dim

    def layouts(self) -> dict[str | None, Conversion]:
        return {name: _layout(text) for name, text in _by_tensor(self.layout).items()}

    def means(self) -> list[float]:
        return _numbers("mean", self.mean)

    def scales(self) -> list[float]:
        scales = _numbers("scale", self.scale)
        if 0 in scales:
            raise _malformed("scale", self.scale, "no zero, since the input is divided by it")
        return scales

    def colors(self) -> Conversion | None:
        pair = _pair("color_format", self.color_format, "MODEL:REQUEST", COLORS)
        return Conversion(client=pair[1], model=pair[0]) if pair else None

    def types(self) -> Conversion | None:
        pair = _pair("precision", self.precision, "REQUEST:MODEL", PRECISIONS)
        return Conversion(*pair) if pair else None

    def properties(self) -> dict[str, Any]:
        """`plugin_config` in the words of today's OpenVINO."""
        properties = {}
        for key, value in self.plugin_config.items():
            if key in _OLD_PROPERTIES and str(value).endswith("_THROUGHPUT_AUTO"):
                key, value = "PERFORMANCE_HINT", "THROUGHPUT"
            properties[_OLD_PROPERTIES.get(key, key)] = (
                _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
            )
        return properties


def _by_tensor(setting: str | dict[str, str] | None) -> dict[str | None, str]:
    if not setting:
        return {}
    return {None: setting} if isinstance(setting, str) else dict(setting.items())


def _squeezed(text: str) -> str:
    return "".join(text.split()).upper()


def _bracketed(text: str) -> list[str] | None:
    if text[:1] + text[-1:] not in ("()", "[]"):
        return None
    return text[1:-1].split(",") if text[1:-1] else []


def _dim(text: str) -> Dim | None:
    if text == "-1":
        return ANY
    if not (found := _DIM.fullmatch(text)):
        return None
    low, high = int(found[1]), int(found[2] or found[1])
    if not low <= high <= MAX_ELEMENTS:
        return None
    return low if low == high else Span(low, high)


def _shape(text: str) -> Shape | Auto:
    squeezed = _squeezed(text)
    if squeezed == "AUTO":
        return "auto"
    parts = _bracketed(squeezed)
    dims = tuple(dim for dim in map(_dim, parts or ()) if dim is not None)
    if parts is None or len(dims) != len(parts) or len(dims) > MAX_RANK:
        raise _malformed("shape", text, "auto, or sizes, -1 and ranges in brackets, such as (1,3,-1,100:500)")
    return dims


def _layout(text: str) -> Conversion:
    sides = _squeezed(text).split(":")
    if len(sides) > 2 or not all(
        side and _LAYOUT.fullmatch(side) and max(map(side.count, "NCHWD")) <= 1 for side in sides
    ):
        raise _malformed(
            "layout",
            text,
            "one layout, or REQUEST:MODEL as in NHWC:NCHW, made of N, C, H, W and D (once each), ? and ...",
        )
    return Conversion(sides[0], sides[-1])


def _numbers(setting: str, text: str | None) -> list[float]:
    if not text:
        return []
    squeezed = _squeezed(text)
    try:
        numbers = [float(part) for part in _bracketed(squeezed) or [squeezed]]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise _malformed(setting, text, "a number, or one for each channel, such as [123.7,116.3,103.5]")
    return numbers


def _pair(setting: str, text: str | None, form: str, choices: tuple[str, ...]) -> list[str]:
    if not text:
        return []
    sides = _squeezed(text).split(":")
    if len(sides) != 2 or not set(sides) <= set(choices):
        raise _malformed(setting, text, f"{form}, each one of {', '.join(choices)}")
    return sides


def _malformed(setting: str, text: str | None, expected: str) -> BadValue:
    return BadValue(f"{setting} {brief(text)} is malformed; expected {expected}", setting)
