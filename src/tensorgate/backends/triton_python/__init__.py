"""Triton's Python backend: serves a `model.py` with a `TritonPythonModel`, in a process of its own.

`utils` is the module that such a model imports, and `instance` runs its code. The responses to each request
come back through one of the `exchanges`. `serving` has the runner, and the servable for a decoupled model.
"""
