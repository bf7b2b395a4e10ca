"""Sends picture files to the ensemble as one batch, and prints the digit in each."""

import argparse
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures", nargs="+", type=Path)
parser.add_argument("--url", default="127.0.0.1:8000")
flags = parser.parse_args()

files = np.array([[picture.read_bytes()] for picture in flags.pictures], object)
inputs = [triton.InferInput("file", files.shape, "BYTES").set_data_from_numpy(files)]
outputs = [triton.InferRequestedOutput("digit"), triton.InferRequestedOutput("probabilities", class_count=1)]
with triton.InferenceServerClient(flags.url) as client:
    result = client.infer("read_digit", inputs, outputs=outputs)

for digit, best in zip(result.as_numpy("digit").flat, result.as_numpy("probabilities").flat, strict=True):
    score, _, label = best.decode().split(":")
    print(f"{digit} ({label}, {float(score):.0%})")
