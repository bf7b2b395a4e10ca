"""Sends a picture file to the served ResNet as it is, and prints the three likeliest classes."""

import argparse
from pathlib import Path

import numpy as np
import tritonclient.http as triton

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", type=Path, help="a JPEG or PNG file with three channels")
parser.add_argument("--server", default="127.0.0.1:8000", metavar="HOST:PORT")
arguments = parser.parse_args()

image = triton.InferInput("image", [1], "BYTES")
image.set_data_from_numpy(np.array([arguments.picture.read_bytes()], object))
with triton.InferenceServerClient(arguments.server) as client:
    labels = client.get_model_metadata("resnet")["rt_info"]["model_info"]["labels"].split()
    [probabilities] = client.infer("resnet", [image]).as_numpy("probabilities")
for index in np.argsort(-probabilities)[:3]:
    print(f"{probabilities[index]:6.1%}  {labels[index]}")
