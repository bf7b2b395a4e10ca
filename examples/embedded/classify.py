"""Classifies a handwritten digit inside this process, with no server."""

import json
from pathlib import Path

import numpy as np

import tensorgate

DIGITS = Path(__file__).parent.parent / "digits"

[tensor] = json.loads((DIGITS / "request.json").read_text())["inputs"]
pixels = np.array(tensor["data"], np.float32).reshape(tensor["shape"])

with tensorgate.Engine(DIGITS / "digits.onnx") as engine:
    scores = np.empty((1, 10), np.float32)
    engine.infer("digits", {tensor["name"]: pixels}, out={"probabilities": scores})

print(f"This is a {scores.argmax()}, with probability {scores.max():.3f}.")
