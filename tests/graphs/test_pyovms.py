import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tensorgate.core.tensors import DTYPES, label_of, opaque
from tensorgate.graphs.pyovms import Tensor, as_tensor, for_client

NUMERIC = [name for name in DTYPES if name not in ("BYTES", "BF16")]


@given(st.sampled_from(NUMERIC), st.data())
def test_any_array_keeps_its_type_shape_and_values_whatever_its_strides(datatype, data):
    array = data.draw(arrays(DTYPES[datatype], array_shapes(min_dims=0, min_side=0))).T
    if array.ndim:
        array = array[::-2]
    tensor = Tensor("t", array)
    assert (tensor.datatype, tensor.shape, tensor.size) == (datatype, array.shape, array.nbytes)
    assert bytes(tensor) == tensor.data.tobytes() == io.BytesIO(tensor).read() == array.tobytes()
    assert memoryview(tensor).readonly
    for copy in (
        np.array(tensor),
        for_client(tensor.detached()),
        for_client(pickle.loads(pickle.dumps(tensor))),
    ):
        np.testing.assert_array_equal(copy, array, strict=True)


@pytest.mark.parametrize(
    ("buffer", "datatype", "shape"),
    [(b"abc", "UINT8", (3,)), (np.array(["hello"]), "5w", (1,)), (np.array([1], ">i8"), "INT64", (1,))],
)
def test_the_label_comes_from_the_buffer(buffer, datatype, shape):
    tensor = Tensor(name="t", buffer=buffer)
    assert (tensor.name, tensor.datatype, tensor.shape) == ("t", datatype, shape)


def test_a_label_changes_what_a_client_gets_and_not_the_buffer():
    tensor = Tensor("t", np.float32([1, 2]).tobytes(), [1, 2], "FP32")
    assert np.array(tensor).shape == (8,)
    assert np.concatenate([tensor, tensor]).shape == (16,)
    assert type(tensor + 1) is np.ndarray
    np.testing.assert_array_equal(for_client(tensor), np.float32([[1, 2]]), strict=True)
    assert label_of(for_client(Tensor("t", b"abc", [2], "FP32"))) == ("FP32", (2,))


def test_a_handler_sees_unusual_datatypes_as_flat_bytes():
    tensor = as_tensor("t", opaque(b"abc", "my_type", [7, 7]))
    assert (tensor.datatype, tensor.shape, tensor.data.format, tensor.data.shape) == (
        "my_type",
        (7, 7),
        "B",
        (3,),
    )
    assert label_of(np.array(tensor)) is None
    assert bytes(as_tensor("t", np.array([b"hi"], object))) == b"\2\0\0\0hi"
    halves = np.ones((2, 2), DTYPES["BF16"])
    assert as_tensor("t", halves).data.shape == (8,)
    np.testing.assert_array_equal(for_client(as_tensor("t", halves)), halves, strict=True)


def test_a_tensor_leaves_its_buffer_writable_and_compares_by_identity():
    tensor = Tensor("t", array := np.zeros(3))
    array[0] = 1
    assert np.array(tensor)[0] == 1
    assert tensor in [Tensor("t", array), tensor]
    assert {tensor: 1}[tensor]
