"""Tiny OpenVINO models."""

import numpy as np
import openvino as ov
import openvino.opset13 as op

from tensorgate.backends import registry
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec


def model(outputs, inputs):
    """`outputs` maps a name to a node."""
    results = [op.result(node) for node in outputs.values()]
    for name, result in zip(outputs, results, strict=True):
        result.output(0).set_names({name})
    return ov.Model(results, inputs)


def save(folder, graph, name="model.xml"):
    ov.save_model(graph, folder / name, compress_to_fp16=False)
    return folder / name


def add(shape=(-1, -1), amount=1, dtype=np.float32):
    """y = x + amount"""
    x = op.parameter(list(shape), dtype, name="x")
    return model({"y": op.add(x, np.asarray(amount, dtype))}, [x])


def identity(kind, shape):
    """Its input and its output are both called x."""
    x = op.parameter(list(shape), kind, name="x")
    return model({"x": x}, [x])


def two_ways(first=(1, 2), second=(1, 3)):
    """twice = 2 * a, and negated = -b"""
    a, b = op.parameter(list(first), np.float32, name="a"), op.parameter(list(second), np.float32, name="b")
    return model({"twice": op.add(a, a), "negated": op.negative(b)}, [a, b])


def horner(shape=(1,)):
    """y = 2 * (the last y) + x, so that an answer depends on all earlier inputs and on their order"""
    x = op.parameter(list(shape), np.float32, name="x")
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape(list(shape)), ov.Type.f32, "last"
    last = ov.op.util.Variable(info)
    y = op.add(op.multiply(op.read_value(op.constant(np.zeros(shape, np.float32)), last), np.float32(2)), x)
    y.output(0).set_names({"y"})
    return ov.Model([op.result(y)], [op.assign(y, last)], [x])


def load(file, budget=2, spec=None, **options):
    """`options` are OpenVINO's settings, and `spec` holds any others."""
    settings = {"runtime": "openvino", "openvino": OpenVINOOptions(**options), **(spec or {})}
    return registry.load_runner(file, ModelSpec(name="test", **settings), budget)
