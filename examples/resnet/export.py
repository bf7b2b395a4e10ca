"""Downloads the weights of microsoft/resnet-50 and writes the network as OpenVINO IR, without PyTorch."""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports home

import openvino as ov  # noqa: E402
import openvino.opset13 as op  # noqa: E402

REPOSITORY = "microsoft/resnet-50"


def resnet(weights, depths):
    def convolution(x, name, stride=1):
        kernel = weights[f"{name}.convolution.weight"]
        padding = [kernel.shape[-1] // 2] * 2
        x = op.convolution(x, kernel, [stride] * 2, padding, padding, [1, 1])
        parts = ("weight", "bias", "running_mean", "running_var")
        return op.batch_norm_inference(x, *(weights[f"{name}.normalization.{part}"] for part in parts), 1e-5)

    def bottleneck(x, name, stride):
        y = op.relu(convolution(x, f"{name}.layer.0"))
        y = op.relu(convolution(y, f"{name}.layer.1", stride))
        if f"{name}.shortcut.convolution.weight" in weights:
            x = convolution(x, f"{name}.shortcut", stride)
        return op.relu(x + convolution(y, f"{name}.layer.2"))

    image = op.parameter([-1, 3, 224, 224], np.float32, name="image")
    x = op.relu(convolution(image, "resnet.embedder.embedder", stride=2))
    x = op.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            stride = 2 if stage and not layer else 1
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{layer}", stride)
    x = op.matmul(op.reduce_mean(x, [2, 3]), weights["classifier.1.weight"], False, True)
    probabilities = op.softmax(x + op.constant(weights["classifier.1.bias"]), 1).output(0)
    probabilities.set_names({"probabilities"})
    return ov.Model([probabilities], [image])


def main(folder):
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text(encoding="utf-8"))
    model = resnet(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config["depths"])
    names = [config["id2label"][str(index)].split(",")[0] for index in range(len(config["id2label"]))]
    model.set_rt_info(" ".join(name.replace(" ", "_") for name in names), ["model_info", "labels"])
    file = folder / "model/1/resnet.xml"
    ov.save_model(model, file, compress_to_fp16=False)
    print(f"Wrote {file}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent))
