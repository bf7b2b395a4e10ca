"""One set of measurements, and its spellings for Prometheus."""
