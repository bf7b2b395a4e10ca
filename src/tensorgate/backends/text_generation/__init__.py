"""Language models, on OpenVINO GenAI's continuous batching.

Its steps hold the interpreter's lock, so each model is loaded in a process of its own. `model` takes a
request, `batching` runs it, and `choice` makes the answer from its tokens.
"""
