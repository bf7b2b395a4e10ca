"""Shape, layout and other settings ignore case and spaces, and what they parse to can be written back."""

from typing import Any

from fuzz.oracles import repeated, unless_refused
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.core.tensors import MAX_ELEMENTS, MAX_RANK, format_shape

SETTINGS = {
    "shape": (OpenVINOOptions.shapes, lambda found: format_shape(found[None])),
    "batch_size": (OpenVINOOptions.batch, str),
    "layout": (OpenVINOOptions.layouts, lambda found: ":".join(found[None])),
    "mean": (OpenVINOOptions.means, str),
    "scale": (OpenVINOOptions.scales, str),
    "color_format": (OpenVINOOptions.colors, lambda found: f"{found.model}:{found.client}"),
    "precision": (OpenVINOOptions.types, ":".join),
}
"""How to read each, and how to write the result."""
WORDS = [b"auto", b"...", b"-1", b"2147483648", b"nan", b"1e999", b"<32:1,>"]
SEEDS = [b"(1,3,-1,100:500)", b"1:16", b"NHWC:N?...C", b"[123.7,1e2]", b"RGB:NV12_2", b"uint8:fp32"]


def check(data: bytes) -> None:
    text = repeated(data).decode(errors="replace")
    for setting, (_, write) in SETTINGS.items():
        found = read(setting, text)
        if text and text.isascii():
            assert read(setting, f" {text.swapcase()}\r\n") == found
        if found and found != {None: "auto"}:
            assert read(setting, write(found)) == found
    if (shape := (read("shape", text) or {}).get(None, "auto")) != "auto":
        assert len(shape) <= MAX_RANK
        assert all(0 <= (dim if isinstance(dim, int) else dim.low) <= MAX_ELEMENTS for dim in shape)


def read(setting: str, text: str) -> Any:
    return unless_refused(SETTINGS[setting][0], OpenVINOOptions(**{setting: text}))
