"""Hugging Face's tasks, which answer as `transformers.pipeline` does on the same model.

`predictor` reads a request from `predict` or from KServe, `texts` adds a tokenizer to that, and each other
module has tasks: `classification`, `entities`, `answers` and `images`.
"""
