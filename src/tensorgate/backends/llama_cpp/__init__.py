"""GGUF files, on llama.cpp: language models, with or without a projector for pictures, and embedding models.

`library` declares the C functions, which `model`, `vocabulary`, `context` and `projector` wrap. `generator`
takes a request and makes each choice a `sequence`, which `scheduler` runs in a continuous batch.
"""
