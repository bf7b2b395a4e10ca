"""The calculators by name. Each is imported when a graph first uses it."""

from difflib import get_close_matches
from importlib.metadata import entry_points
from pkgutil import resolve_name

from tensorgate.errors import ConfigError, brief
from tensorgate.graphs.calculator import Calculator

ENTRY_POINTS = "tensorgate.calculators"

_BUILT_IN = {
    "PythonExecutorCalculator": "python:PythonExecutor",
    "PyTensorOvTensorConverterCalculator": "forwarding:TensorConverter",
    "PassThroughCalculator": "forwarding:PassThrough",
    "OpenVINOModelServerSessionCalculator": "inference:ModelSession",
    "OpenVINOInferenceCalculator": "inference:Inference",
    "ImageTransformationCalculator": "images:Transformation",
    "OpenVINOConverterCalculator": "images:ImageToTensor",
    "SsdAnchorsCalculator": "detection:SsdAnchors",
    "OpenVINOTensorsToDetectionsCalculator": "detection:TensorsToDetections",
    "NonMaxSuppressionCalculator": "detection:NonMaxSuppression",
    "DetectionLabelIdToTextCalculator": "detection:LabelIdToText",
    "DetectionsToRenderDataCalculator": "drawing:DetectionsToRenderData",
    "AnnotationOverlayCalculator": "drawing:AnnotationOverlay",
}


def find(name: str) -> type[Calculator]:
    if name in _BUILT_IN:
        found = resolve_name(f"{__name__}.{_BUILT_IN[name]}")
    elif name in (added := entry_points(group=ENTRY_POINTS)).names:
        found = added[name].load()
    else:
        known = sorted({*_BUILT_IN, *added.names})
        close = get_close_matches(name[:100], known, n=1, cutoff=0.9)
        hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(known)}"
        raise ConfigError(f"there is no calculator {brief(name)}; {hint}")
    if not (isinstance(found, type) and issubclass(found, Calculator)):
        raise ConfigError(f"the entry point of calculator {name!r} is {found!r}; expected a Calculator class")
    return found
