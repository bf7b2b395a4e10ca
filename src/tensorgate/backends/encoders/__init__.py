"""Embedding and reranking models, which answer as sentence-transformers does on the same folder.

`folder` reads the settings, `tokenizer` makes rows of tokens from texts, `batching` chooses the rows of
each run, `encoder` runs them, and `modules` makes one vector from each row's output.
"""
