"""ResNet-50 as ONNX. microsoft/resnet-50 publishes only weights, so the network is written around them."""

import json
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from benchmarks import CACHE
from benchmarks.models import Model, Tensors

REPOSITORY = "microsoft/resnet-50"
SIDE = 224


def network(weights: Tensors, depths: list[int]) -> onnx.ModelProto:
    nodes, constants = [], []

    def node(kind: str, *operands: str | np.ndarray, output: str = "", **attributes: object) -> str:
        names = []
        for operand in operands:
            if isinstance(operand, np.ndarray):
                constants.append(numpy_helper.from_array(operand, f"weight{len(constants)}"))
            names.append(operand if isinstance(operand, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [output or f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolution(x: str, name: str, stride: int = 1) -> str:
        """With its batch normalization folded in, as exporters leave it."""
        kernel, norm = weights[f"{name}.convolution.weight"], f"{name}.normalization"
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        geometry = {"strides": [stride] * 2, "pads": [kernel.shape[-1] // 2] * 4}
        return node("Conv", x, kernel * scale[:, None, None, None], bias, **geometry)

    def bottleneck(x: str, name: str, stride: int) -> str:
        y = node("Relu", convolution(x, f"{name}.layer.0"))
        y = node("Relu", convolution(y, f"{name}.layer.1", stride))
        if f"{name}.shortcut.convolution.weight" in weights:
            x = convolution(x, f"{name}.shortcut", stride)
        return node("Relu", node("Add", convolution(y, f"{name}.layer.2"), x))

    x = node("Relu", convolution("pixel_values", "resnet.embedder.embedder", stride=2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            x = bottleneck(
                x, f"resnet.encoder.stages.{stage}.layers.{layer}", 2 if stage and not layer else 1
            )
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, weights["classifier.1.weight"], weights["classifier.1.bias"], output="logits", transB=1)

    pixels = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "resnet50", [pixels], [logits], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def _write() -> Path:
    path = CACHE / "models/resnet50.onnx"
    if not path.exists():
        config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
        model = network(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config["depths"])
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")  # An interrupted run must not leave half a model.
        draft.write_bytes(model.SerializeToString())
        draft.replace(path)
    return path


RESNET = Model("resnet", _write)


def picture() -> Tensors:
    """An input for RESNET: noise, on the scale of normalized pixels."""
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, SIDE, SIDE), np.float32)}
