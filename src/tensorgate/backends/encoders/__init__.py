"""What embedding and reranking models share: each turns one row of tokens into one vector."""
