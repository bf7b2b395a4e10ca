"""The configuration files of TensorFlow Serving."""
