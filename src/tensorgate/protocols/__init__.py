"""Wire formats: codecs without I/O, and thin handlers that call the engine."""
