"""A damaged model must fail at once. These parse as protobuf, one tiny field after another."""

import pytest

from soak.models import adder
from tensorgate.core.protos.onnx_outline import outline


@pytest.mark.parametrize("filler", [b"\0", b" "])
def test_filler_is_not_read_to_its_end(tmp_path, filler):
    file = tmp_path / "model.onnx"
    file.write_bytes(adder("plain", 1))
    assert outline(file) is not None
    file.write_bytes(adder("plain", 1) + filler * 4096)
    assert outline(file) is None
