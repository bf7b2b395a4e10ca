"""Prints the sentiment of each text. Usage: python client.py HOST:PORT TEXT..."""

import sys

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput

address, *texts = sys.argv[1:]
tensor = InferInput("text", [len(texts)], "BYTES")
tensor.set_data_from_numpy(np.array(texts, object))
with InferenceServerClient(address) as client:
    result = client.infer("sentiment", [tensor])
for text, [label], [score] in zip(texts, result.as_numpy("label"), result.as_numpy("score"), strict=True):
    print(f"{score:6.1%}  {label.decode():8}  {text}")
