"""SavedModels on TensorFlow, loaded and run as TensorFlow Serving does it: as a graph in a session."""

import os

# Otherwise each bad request is also written to standard error. Failures reach us as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from tensorgate.backends.tensorflow.saved_model import load

__all__ = ["load"]
