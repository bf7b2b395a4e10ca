"""Converts the model of a Transformers pipeline, in a child process that imports nothing of Tensorgate.

optimum-intel has no recipe for DETR, DINOv2, timm and many more, so the model is traced. A trace keeps the
branches that its example took, so it is compared with PyTorch on inputs of other shapes before it is saved.
"""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

torch, transformers, openvino = map(import_module, ("torch", "transformers", "openvino"))

Inputs = Mapping[str, Any]

_HEADS = {
    "text_classification": ("AutoModelForSequenceClassification", ["logits"]),
    "zero_shot_classification": ("AutoModelForSequenceClassification", ["logits"]),
    "token_classification": ("AutoModelForTokenClassification", ["logits"]),
    "question_answering": ("AutoModelForQuestionAnswering", ["start_logits", "end_logits"]),
    "image_classification": ("AutoModelForImageClassification", ["logits"]),
    "object_detection": ("AutoModelForObjectDetection", ["logits", "pred_boxes"]),
    "image_embeddings": ("AutoModel", ["last_hidden_state", "pooler_output"]),
}
"""By task: the class that its pipeline loads, and the outputs that it reads."""
_TEXT = "Seventeen ships left the harbour before dawn, and not one came back. "
_TOLERANCE = 2e-3
"""As a share of an output's largest value. A wrong trace is off by far more, and rounding by far less."""


class _Positional(torch.nn.Module):  # type: ignore[misc,name-defined]
    """A tracer passes and takes only tuples."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *arrays: Any) -> tuple[Any, ...]:
        result = self.model(**dict(zip(self.inputs, arrays, strict=True)))
        return tuple(result[name] for name in self.outputs)


def convert(source: str, result: str, task: str, weight_format: str) -> None:
    model, wanted = _load(source, task)
    if model.main_input_name == "pixel_values":
        example, *checks = _pictures(_image_processor(Path(source), Path(result)))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.save_pretrained(result)  # which makes tokenizer.json from a vocabulary
        example, *checks = _texts(tokenizer, model.config)
    with torch.no_grad():
        given = model(**example)
        module = _Positional(model, list(example), [name for name in wanted if name in given]).eval()
        graph = _trace(module, example, checks)
        _compare(graph, module, checks)
    if weight_format == "int8":
        graph = import_module("nncf").compress_weights(graph)
    model.config.save_pretrained(result)  # with the names of ImageNet's classes, which timm keeps to itself
    openvino.save_model(graph, Path(result, "openvino_model.xml"), compress_to_fp16=weight_format == "fp16")


def _load(source: str, task: str) -> tuple[Any, list[str]]:
    kind, outputs = _HEADS[task]
    model, report = getattr(transformers, kind).from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if task == "image_embeddings" and missing and all(key.startswith("pooler.") for key in missing):
        return model, outputs[:1]  # a classifier's backbone, which was saved without its pooler
    if missing:
        raise SystemExit(f"it has no weights for {missing[0]}, so it was not trained for {task}")
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    return model, outputs


def _texts(tokenizer: Any, config: Any) -> list[Inputs]:
    """A padded batch to trace, then a short text, a long one and a batch of pairs."""
    pads = tokenizer.pad_token_id is not None and getattr(config, "pad_token_id", None) is not None
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512) - 2, 400)
    batches = ([_TEXT, "No."], ["Yes."], [_TEXT * 40], [("Who?", _TEXT * 2), ("Why?", "No."), (_TEXT, "So.")])
    settings = {"padding": pads, "padding_side": "right", "truncation": True, "max_length": longest}
    return [tokenizer(batch if pads else batch[:1], return_tensors="pt", **settings) for batch in batches]


def _image_processor(source: Path, result: Path) -> Any:
    """Transformers resizes with torchvision if it has that, and with Pillow if not. The result says which."""
    auto = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
    processor, name = auto.from_pretrained(source, trust_remote_code=False), "preprocessor_config.json"
    if (source / name).is_file():
        kind = type(processor).__name__.removesuffix("Pil")
        kind += "Fast" * (getattr(processor, "backend", None) == "torchvision")
        settings = json.loads((source / name).read_bytes()) | {"image_processor_type": kind}
        result.mkdir(exist_ok=True)
        (result / name).write_text(json.dumps(settings, indent=2))
    return processor


def _pictures(processor: Any) -> list[Inputs]:
    """Two wide pictures to trace, then a tall one."""
    noise = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    first, second = map(import_module("PIL.Image").fromarray, noise)
    batches = [first.resize((900, 300)), second.resize((900, 300))], [first.resize((330, 470))]
    return [processor(images=batch, return_tensors="pt") for batch in batches]


def _trace(module: _Positional, example: Inputs, checks: list[Inputs]) -> Any:
    """Only the sizes that differ between the inputs are left open, since fixed ones run faster."""
    shapes = []
    for name, array in example.items():
        varies = any(other[name].shape[1:] != array.shape[1:] for other in checks)
        sizes = [-1, *array.shape[1:]]
        shapes.append(
            [size if not varies or axis < array.ndim - 2 else -1 for axis, size in enumerate(sizes)]
        )
    arrays = tuple(example.values())
    traced = torch.jit.trace(module, arrays, check_trace=False)
    graph = openvino.convert_model(
        traced, example_input=arrays, input=list(map(openvino.PartialShape, shapes))
    )
    for port, name in zip([*graph.inputs, *graph.outputs], [*module.inputs, *module.outputs], strict=True):
        port.get_tensor().set_names({name})
    return graph


def _compare(graph: Any, module: _Positional, checks: list[Inputs]) -> None:
    compiled = openvino.Core().compile_model(graph, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    for inputs in checks:
        found = compiled({name: array.numpy() for name, array in inputs.items()})
        for name, tensor in zip(module.outputs, module(*inputs.values()), strict=True):
            ours, theirs = found[name], tensor.numpy()
            if ours.shape != theirs.shape or not abs(ours - theirs).max() <= _TOLERANCE * abs(theirs).max():
                raise SystemExit(
                    f"a trace of this model gives other {name} than PyTorch does; use an ONNX export of it"
                )
