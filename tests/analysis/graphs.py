"""Builds small ONNX graphs, asks both front ends about them, and runs them merged and alone."""

import numpy as np
import onnx
import onnxruntime
import openvino
from onnx import helper, numpy_helper

from tensorgate.backends.analysis import onnx_graph, openvino_graph
from tensorgate.core.protos.onnx_outline import outline

CORE = openvino.Core()
END = 2**63 - 1
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
REQUEST_ROWS = (1, 3, 2)
FREE_SIZE = 4


class Builder:
    """`g.Relu(g.x)` adds a node and returns its output. Operands that are not names become constants."""

    def __init__(self, shape=("n", 4, 6), opset=18):
        self.x, self.shape, self.opset = "x", shape, opset
        self.nodes, self.constants = [], []

    def __getattr__(self, op):
        def add(*operands, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
            inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
            self.nodes.append(helper.make_node(op, inputs, names, name=f"n{len(self.nodes)}", **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(np.random.default_rng(len(self.constants)).uniform(-1, 1, shape))

    def dim(self, x, axis):
        return self.Gather(self.Shape(x), [axis])

    def rows(self):
        return self.dim(self.x, 0)

    def row_numbers(self):
        return self.Range(0, self.Squeeze(self.rows(), [0]), 1)

    def dims(self, *dims):
        return self.Concat(*(dim if isinstance(dim, str) else np.ravel(dim) for dim in dims), axis=0)

    def view(self, x, *dims):
        return self.Reshape(x, self.dims(*dims))

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "graph",
            [helper.make_tensor_value_info("x", FLOAT, self.shape)],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            self.constants,
        )
        opsets = {"": self.opset, "com.microsoft": 1, "ai.onnx.ml": 1}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def requests(self):
        random = np.random.default_rng(0)
        rest = [FREE_SIZE if isinstance(dim, str) else dim for dim in self.shape[1:]]
        return [{"x": random.normal(size=(rows, *rest)).astype(np.float32)} for rows in REQUEST_ROWS]


def through_onnx(path):
    return onnx_graph.traits(outline(path))


def through_openvino(path):
    return openvino_graph.traits(CORE.read_model(path))


def on_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def on_openvino(model):
    compiled = CORE.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: list(compiled(list(inputs.values())).values())


def merging_keeps_answers(run, requests):
    alone = [run(request) for request in requests]
    merged = run({name: np.concatenate([request[name] for request in requests]) for name in requests[0]})
    ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
    return all(
        part.shape == solo.shape and np.allclose(part, solo, rtol=1e-3, atol=1e-4, equal_nan=True)
        for whole, *solos in zip(merged, *alone, strict=True)
        for part, solo in zip(np.split(np.atleast_1d(whole), ends[:-1]), solos, strict=True)
    )
