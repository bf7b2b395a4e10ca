"""Tiny ONNX models, and ways to put them on disk as a deployment would."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT


def onnx_model(nodes, inputs, outputs, constants=None, metadata=None):
    """`inputs` and `outputs` map a name to (ONNX type, shape), and `constants` a name to an array."""

    def ports(described):
        return [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in described.items()]

    initializers = [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", ports(inputs), ports(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    return model.SerializeToString()


def add(amount=1.0, shape=("rows", "columns")):
    """y = x + amount"""
    node = helper.make_node("Add", ["x", "amount"], ["y"])
    return onnx_model([node], {"x": (FLOAT, shape)}, {"y": (FLOAT, shape)}, {"amount": np.float32(amount)})


def add_with_external_data(file, location, amount):
    """Writes `add` to `file`, and its amount to `location` beside that."""
    (file.parent / location).parent.mkdir(parents=True, exist_ok=True)
    model = onnx.load_from_string(add(amount))
    onnx.save(model, file, save_as_external_data=True, location=location, size_threshold=0)
    return file


def identity(kind, shape=None):
    """y = x, of any rank unless a shape is given"""
    return onnx_model(
        [helper.make_node("Identity", ["x"], ["y"])], {"x": (kind, shape)}, {"y": (kind, shape)}
    )


def slow():
    """y = x, after `steps` turns of a loop, each about a millisecond long"""
    turn = helper.make_graph(
        [
            helper.make_node("Identity", ["going"], ["still"]),
            helper.make_node("MatMul", ["m", "m"], ["next"]),
        ],
        "turn",
        [
            helper.make_tensor_value_info("i", TensorProto.INT64, []),
            helper.make_tensor_value_info("going", TensorProto.BOOL, []),
            helper.make_tensor_value_info("m", FLOAT, [320, 320]),
        ],
        [
            helper.make_tensor_value_info("still", TensorProto.BOOL, []),
            helper.make_tensor_value_info("next", FLOAT, [320, 320]),
        ],
    )
    nodes = [
        helper.make_node("ConstantOfShape", ["size"], ["zeros"]),
        helper.make_node("Loop", ["steps", "yes", "zeros"], ["last"], body=turn),
        helper.make_node("ReduceSum", ["last"], ["zero"], keepdims=0),
        helper.make_node("Add", ["x", "zero"], ["y"]),
    ]
    inputs = {"x": (FLOAT, ["n"]), "steps": (TensorProto.INT64, [])}
    return onnx_model(nodes, inputs, {"y": (FLOAT, ["n"])}, {"size": np.array([320, 320]), "yes": True})


def write(path, content):
    """Replace a file in one step, so that a poll never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    return draft.replace(path)
