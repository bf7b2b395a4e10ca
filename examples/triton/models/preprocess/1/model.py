"""Turns picture files of dark digits on white into what the classifier takes."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image


def ink(file):
    """8 x 8 pixels, from 0 for white to 16 for black."""
    grey = Image.open(io.BytesIO(file)).convert("L").resize((8, 8), Image.Resampling.BOX)
    return (255 - np.asarray(grey, np.float32)) * (16 / 255)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "file").as_numpy()
        try:
            images = np.stack([ink(file) for file in files.flat])
        except OSError:
            error = pb_utils.TritonError("a file is not a picture", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("ink", images)])
