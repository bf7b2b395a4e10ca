"""Embedding and reranking models, which answer as sentence-transformers does on the same folder.

`folder` reads the settings, `embeddings` and `rerank` make rows of tokens from a request, `batching` chooses
the rows of each run, `network` runs them, and `encoder` has `modules` make one vector from each row's output.
"""
